"""Writes a prepared folder: labels the rows on all cores, holds out the validation split, and stores both as Arrow."""

import hashlib
import json
import os
import pickle
import struct
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from config import DataOptions
from corpus.all_cores import on_all_cores
from corpus.custom import custom_rows
from corpus.examples import find_shape, rows_in, to_example
from corpus.labels import Labelled, Labeller
from corpus.sources import Source
from data import column
from pretrained.template import Template, template_for_instructions, template_of_options
from pretrained.tokenizer import Tokenizer
from util import NO_LABEL, UserError, atomic_folder, say

FORMAT_VERSION = 1
DEFAULT_VAL_SIZE = 1000
CHUNK_ROWS = 1024
TOKENS = pa.list_(pa.int32())
SCHEMA = pa.schema({"input_ids": TOKENS, "labels": TOKENS, "group": pa.uint64(), "question": pa.string()})


@dataclass
class Chunk:
    """Some rows' examples, and what the report needs to know of them."""

    batch: pa.RecordBatch
    digests: np.ndarray  # of each example's tokens and labels
    rows: int
    left_out: Counter[str]
    shortened: Counter[str]


def from_buffers(kind: pa.DataType, length: int, *buffers: Any, children: list | None = None) -> pa.Array:
    """In place of pa.array, which takes a third of a second to import pandas."""
    return pa.Array.from_buffers(kind, length, [None, *map(pa.py_buffer, buffers)], children=children)


def digests_of(values: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join([hashlib.sha256(value).digest()[:8] for value in values]), "<u8")


def make_chunk(examples: list[Labelled], rows: int, labeller: Labeller) -> Chunk:
    count = len(examples)
    ids = [struct.pack(f"{len(example.input_ids)}i", *example.input_ids) for example in examples]
    labels = [struct.pack(f"{len(example.labels)}i", *example.labels) for example in examples]
    questions = [json.dumps(example.question).encode() for example in examples]
    offsets = np.cumsum([0, *(len(example.labels) for example in examples)], dtype=np.int32)
    tokens = [from_buffers(pa.int32(), offsets[-1], b"".join(parts)) for parts in (ids, labels)]
    columns = [
        *(from_buffers(TOKENS, count, offsets, children=[values]) for values in tokens),
        from_buffers(pa.uint64(), count, digests_of(example.group.encode() for example in examples)),
        from_buffers(pa.string(), count, np.cumsum([0, *map(len, questions)], dtype=np.int32), b"".join(questions)),
    ]
    batch = pa.RecordBatch.from_arrays(columns, schema=SCHEMA)
    return Chunk(batch, digests_of(map(bytes.__add__, ids, labels)), rows, labeller.left_out, labeller.shortened)


def in_chunks(rows: Iterator[tuple[str, Any]]) -> Iterator[list]:
    """A chunk also ends at a few megabytes of text, so that a file of books does not fill the memory."""
    chunk, size = [], 0
    for place, row in rows:
        chunk.append((place, row))
        size += sum([len(value) for value in row.values() if isinstance(value, str)]) if isinstance(row, dict) else 0
        if len(chunk) == CHUNK_ROWS or size > 4_000_000:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def label_files(files: list[Path], template: Template, options: DataOptions, context_length: int) -> Iterator[Chunk]:
    def label_rows(rows: list) -> Chunk:
        labeller, examples = Labeller(template, options, context_length), []
        for place, row in rows:
            example = to_example(place, row, options.columns)
            try:
                examples += labeller.label(example)
            except UserError as error:
                raise UserError(f"{place}: {error}") from error
        return make_chunk(examples, len(rows), labeller)

    return on_all_cores(label_rows, in_chunks(rows_in(files, options.columns)))


def label_custom(split: str, template: Template, options: DataOptions, context_length: int) -> Iterator[Chunk]:
    rows = custom_rows(options.dataset_config, split, template, context_length)
    while some := list(islice(rows, CHUNK_ROWS)):
        labeller = Labeller(template, options, context_length)
        yield make_chunk([example for row in some for example in labeller.adopt(*row)], len(some), labeller)


def template_for(source: Source, options: DataOptions, tokenizer: Tokenizer) -> Template:
    """Prompts with completions bring their own formatting. Documents need none, and leave a chat model's as it is."""
    for place, row in islice(rows_in(source.train, options.columns), 1):
        first = to_example(place, row, options.columns)
        if unused := [key for key in row if key and key not in find_shape(tuple(row), options.columns, True).values()]:
            say(f"{source.name}: not using the columns {', '.join(unused)}")
        if first.is_completion or (first.document is not None and not tokenizer.chat_template):
            return template_of_options(tokenizer, replace(options, template=options.template or "plain"))
    name = options.template or template_for_instructions(tokenizer)
    return template_of_options(tokenizer, replace(options, template=name))


def hold_out(groups: np.ndarray, val_size: int | None) -> np.ndarray:
    """Which examples to validate on: whole groups, in the order of their hashes, so the data alone decides."""
    room = min(DEFAULT_VAL_SIZE, len(groups) // 20) if val_size is None else val_size
    if room >= len(groups):
        raise UserError(f"val_size {room} leaves none of the {len(groups)} examples to train on; give a smaller one")
    chosen = []
    for group, size in zip(*np.unique(groups, return_counts=True), strict=True):
        if room == 0:
            break
        if size <= room:
            chosen.append(group)
            room -= int(size)
    return np.isin(groups, np.array(chosen, np.uint64))


def settings_of(options: DataOptions) -> dict[str, Any]:
    """The options that shape the tokens, beside the tokenizer, template and context length."""
    return {"columns": list(options.columns), "truncate": options.truncate, "train_on_prompt": options.train_on_prompt}


def stamps_of(files: list[Path]) -> list:
    """Any edit changes these, even one that keeps the size and sets the modification time back."""
    return [[stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for stat in map(os.stat, files)]


def spill_chunks(
    streams: list[Iterator[Chunk]], spill: IO[bytes], name: str
) -> tuple[list[np.ndarray], dict[str, Any]]:
    """The split is known only once every row is seen, so the batches wait on disk.

    Returns, for each batch, its examples' (groups, digests, stream numbers), and the counts for the report."""
    left_out: Counter[str] = Counter()
    shortened: Counter[str] = Counter()
    facts, tokens, trained = [], 0, 0
    with tqdm(desc=f"preparing {name}", unit=" rows", delay=0.5, leave=False, disable=None) as bar:
        for number, chunk in ((number, chunk) for number, stream in enumerate(streams) for chunk in stream):
            left_out, shortened = left_out + chunk.left_out, shortened + chunk.shortened
            bar.update(chunk.rows)
            if count := len(chunk.batch):
                pickle.dump(chunk.batch, spill)
                labels, groups = column(chunk.batch, "labels", np.int32, 3), column(chunk.batch, "group", np.uint64)
                tokens, trained = tokens + len(labels), trained + int(np.count_nonzero(labels != NO_LABEL))
                facts.append(np.stack([groups, chunk.digests, np.full(count, number, np.uint64)]))
    spill.seek(0)
    return facts, {"left_out": left_out, "shortened": shortened, "trained_share": trained / max(tokens, 1)}


def nothing_usable(source: Source, left_out: Counter[str], context_length: int) -> UserError:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in left_out.items()) or "it has no rows"
    if "too long" in left_out:
        reasons += f"; raise --context_length from {context_length}, or cut answers with --truncate"
    return UserError(f"{', '.join(map(str, source.train)) or source.name} has no usable example: {reasons}")


def write_folder(folder: Path, source: Source, template: Template, options: DataOptions, context_length: int) -> None:
    """The folder appears whole or not at all. The caller holds its lock."""
    meta: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "source": [str(path.absolute()) for path in source.train],
        "val_source": [str(path.absolute()) for path in source.val],
        "stamps": stamps_of(source.train + source.val),
        "tokenizer": template.tokenizer.name,
        "tokenizer_fingerprint": template.tokenizer.fingerprint,
        "template": template.name,
        "template_option": options.template,
        "template_source": template.source,
        "context_length": context_length,
        **settings_of(options),
    }
    job = template, options, context_length
    streams = [label_files(source.train, *job) if source.train else label_custom("train_split", *job)]
    if options.val_size != 0 and (source.val or not source.train):
        streams.append(label_files(source.val, *job) if source.val else label_custom("test_split", *job))
    with atomic_folder(folder) as draft, tempfile.TemporaryFile(dir=draft) as spill:
        facts, counts = spill_chunks(streams, spill, source.name)
        if not any(0 in stream for _, _, stream in facts):
            raise nothing_usable(source, counts["left_out"], context_length)
        groups, digests, stream = np.concatenate(facts, axis=1)
        in_val = stream == 1 if len(streams) > 1 else hold_out(groups, options.val_size)
        sides = {"train": ~in_val, "val": in_val & (np.cumsum(in_val) <= (options.val_size or len(in_val)))}
        write_splits(draft, (pickle.load(spill) for _ in facts), sides)
        meta |= {"kept": len(groups), "duplicates": len(digests) - len(np.unique(digests)), **counts}
        for name, side in sides.items():
            meta[name] = {"examples": int(side.sum()), "fingerprint": hashlib.sha256(digests[side]).hexdigest()[:16]}
        (draft / "meta.json").write_text(json.dumps(meta, indent=2), encoding="utf-8")


def write_splits(folder: Path, batches: Iterator[pa.RecordBatch], sides: dict[str, np.ndarray]) -> None:
    done = 0
    with pa.ipc.new_file(folder / "train.arrow", SCHEMA) as train, pa.ipc.new_file(folder / "val.arrow", SCHEMA) as val:
        for batch in batches:
            for file, side in ((train, sides["train"]), (val, sides["val"])):
                mask = np.packbits(side[done : done + len(batch)], bitorder="little")
                if mask.any():
                    file.write_batch(batch.filter(from_buffers(pa.bool_(), len(batch), mask)))
            done += len(batch)
