"""Rows are labelled a chunk at a time. A chunk's examples become one Arrow batch."""

import hashlib
import json
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from corpus.labels import Keys, Labelled, Labeller
from corpus.tables import Rows

CHUNK_ROWS = 1024
CHUNK_CHARACTERS = 4_000_000  # so that a file of books does not fill the memory
TOKENS = pa.list_(pa.int32())
SCHEMA = pa.schema({"input_ids": TOKENS, "labels": TOKENS, "group": pa.uint64(), "question": pa.string()})


@dataclass
class Chunk:
    batch: pa.RecordBatch
    digests: np.ndarray  # (examples,), of each one's tokens and labels
    keys: np.ndarray  # (examples, 3), the hashes of its Keys
    too_long: np.ndarray  # (rows, 3), the same for the rows that were left out for their length
    rows: int
    counts: dict[str, Counter[str]]


def in_chunks(rows: Rows) -> Iterator[list]:
    chunk, size = [], 0
    for place, row in rows:
        chunk.append((place, row))
        size += sum([len(value) for value in row.values() if isinstance(value, str)]) if isinstance(row, dict) else 0
        if len(chunk) == CHUNK_ROWS or size > CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def from_buffers(kind: pa.DataType, length: int, *buffers: Any, children: list | None = None) -> pa.Array:
    """In place of pa.array, which imports pandas, and so would add a tenth to the time that Alpaca takes."""
    return pa.Array.from_buffers(kind, length, [None, *map(pa.py_buffer, buffers)], children=children)


def digests_of(values: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join([hashlib.sha256(value).digest()[:8] for value in values]), "<u8")


def hashes_of(keys: list[Keys]) -> np.ndarray:
    texts = [text for three in keys for text in three]
    hashes = {text: hashlib.sha256(text.encode()).digest()[:8] for text in set(texts)}  # most rows have one text thrice
    return np.frombuffer(b"".join([hashes[text] for text in texts]), "<u8").reshape(-1, 3)


def make_chunk(examples: list[Labelled], rows: int, labeller: Labeller) -> Chunk:
    count, keys = len(examples), hashes_of([example.keys for example in examples])
    ids = [struct.pack(f"{len(example.input_ids)}i", *example.input_ids) for example in examples]
    labels = [struct.pack(f"{len(example.labels)}i", *example.labels) for example in examples]
    questions = [json.dumps(example.question).encode() for example in examples]
    offsets = np.cumsum([0, *(len(example.labels) for example in examples)], dtype=np.int32)
    tokens = [from_buffers(pa.int32(), int(offsets[-1]), b"".join(parts)) for parts in (ids, labels)]
    columns = [
        *(from_buffers(TOKENS, count, offsets, children=[values]) for values in tokens),
        from_buffers(pa.uint64(), count, keys[:, 0].copy()),
        from_buffers(pa.string(), count, np.cumsum([0, *map(len, questions)], dtype=np.int32), b"".join(questions)),
    ]
    batch = pa.RecordBatch.from_arrays(columns, schema=SCHEMA)
    digests = digests_of(map(bytes.__add__, ids, labels))
    return Chunk(batch, digests, keys, hashes_of(labeller.too_long), rows, labeller.counts)
