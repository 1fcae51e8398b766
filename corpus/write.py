"""The steps that make a prepared folder: read the rows, label them, hold out the validation split, and write Arrow."""

import hashlib
import json
import pickle
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from config import DataOptions
from corpus.all_cores import on_all_cores
from corpus.chunks import SCHEMA, Chunk, from_buffers, in_chunks, make_chunk
from corpus.custom import custom_rows
from corpus.examples import rows_in, to_example
from corpus.labels import RUN_TOGETHER, Labeller
from corpus.sources import Source
from corpus.tables import Rows
from data import column
from pretrained.template import Template, own_template, template_of_options
from pretrained.tokenizer import Tokenizer
from util import NO_LABEL, UserError, atomic_folder

DEFAULT_VAL_SIZE = 1000

Chunks = Iterator[tuple[str, Chunk]]  # each with its split: train or val


def template_for(source: Source, options: DataOptions, tokenizer: Tokenizer) -> Template:
    """The model's own. If it has none, or only `plain`, completions and documents get plain and all else alpaca."""
    name = options.template or own_template(tokenizer)
    if options.template is None and name in (None, "plain"):
        first_rows = (row for path in source.train for row in islice(rows_in([path], options.columns), 1))
        examples = (to_example(place, row, options.columns) for place, row in first_rows)
        is_bare = source.train and all(example.is_completion or example.document is not None for example in examples)
        name = "plain" if is_bare else "alpaca"
    return template_of_options(tokenizer, replace(options, template=name))


def read_splits(source: Source, template: Template, options: DataOptions, context_length: int) -> dict[str, Rows]:
    """The rows to train on, and those to validate on if the source has its own."""
    if source.train:
        splits = {name: rows_in(files, options.columns) for name, files in source.splits().items() if files}
    else:
        keys = {"train": "train_split", "val": "test_split"}
        splits = {name: custom_rows(key, template, options, context_length) for name, key in keys.items()}
    return {"train": splits["train"]} if options.val_size == 0 else splits


def label_splits(splits: dict[str, Rows], template: Template, options: DataOptions, context_length: int) -> Chunks:
    """Each row becomes a conversation, and each conversation tokens and labels, a chunk of rows at a time."""

    def label_rows(rows: list) -> Chunk:
        labeller = Labeller(template, options, context_length)
        examples = [to_example(place, row, options.columns) for place, row in rows]
        return make_chunk([item for example in examples for item in labeller.label(example)], len(rows), labeller)

    for split, rows in splits.items():
        for chunk in on_all_cores(label_rows, in_chunks(rows)):
            yield split, chunk


class Spool:
    """The split is known only once every row is seen, so the batches wait in a temporary file."""

    def __init__(self, draft: Path) -> None:
        self.draft = draft
        self.file = tempfile.TemporaryFile(dir=draft)  # noqa: SIM115
        self.bar = tqdm(desc="preparing", unit=" rows", delay=0.5, leave=False, disable=None)
        self.keys: list[np.ndarray] = []  # these three have an entry for each chunk
        self.digests: list[np.ndarray] = []
        self.too_long: list[np.ndarray] = []
        self.examples: Counter[str] = Counter()  # by split
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)
        self.tokens = self.trained = 0

    def __enter__(self) -> "Spool":
        return self

    def __exit__(self, *error: object) -> None:
        self.bar.close()
        self.file.close()

    def add(self, split: str, chunk: Chunk) -> None:
        pickle.dump(chunk.batch, self.file)
        self.keys.append(chunk.keys)
        self.digests.append(chunk.digests)
        self.too_long.append(chunk.too_long)
        self.examples[split] += len(chunk.batch)
        for kind, counts in chunk.counts.items():
            self.counts[kind] += counts
        labels = column(chunk.batch, "labels", np.int32, 3)
        self.tokens += len(labels)
        self.trained += int(np.count_nonzero(labels != NO_LABEL))
        self.bar.update(chunk.rows)

    def batches(self) -> Iterator[pa.RecordBatch]:
        self.file.seek(0)
        return (pickle.load(self.file) for _ in self.keys)


def check_usable(spool: Spool, source: Source, options: DataOptions, context_length: int) -> None:
    """Refuses what only shows once all the rows are seen."""
    counts, name = spool.counts, ", ".join(map(str, source.train)) or source.name
    if not spool.examples["train"]:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts["left_out"].items()) or "it has no rows"
        if "too long" in counts["left_out"]:
            reasons += f"; raise --context_length from {context_length}, or cut answers with --truncate"
        raise UserError(f"{name} has no usable example: {reasons}")
    for field in counts["answer_columns"].keys() & counts["unused"].keys():
        raise UserError(
            f"{name}: {counts['answer_columns'][field]:,} rows lack the answer that the others have, so {field} would "
            "take its place; add it, or choose as in --columns output=A"
        )
    if options.template is None and RUN_TOGETHER in counts["notes"]:
        raise UserError(f"{name} opens with completions or documents, but holds instructions too; give --template")


def choose_groups(groups: np.ndarray, order: np.ndarray, room: int) -> np.ndarray:
    """Takes whole groups, by the least `order` in each, until `room` examples are chosen. True for each of those."""
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    places = np.full(len(sizes), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(places, group_of, order)
    chosen = np.zeros(len(sizes), bool)
    for group in np.argsort(places, kind="stable"):
        if room == 0:
            break
        if sizes[group] <= room:
            chosen[group] = True
            room -= int(sizes[group])
    return chosen[group_of]


def hold_out(spool: Spool, source: Source, val_size: int | None) -> np.ndarray:
    """Which examples to validate on. Hashes choose them, so the data alone decides. No question is on both sides."""
    kept = sum(spool.examples.values())
    if source.val or not source.train:  # it brings its own, as a user's code does
        return np.arange(kept) >= spool.examples["train"]
    # A named set's long rows take part too, so that its other rows fall on the same side at any context length.
    ask, opening, detail = np.concatenate(spool.keys + (spool.too_long if source.is_named else [])).T
    room = min(DEFAULT_VAL_SIZE, len(ask) // 20) if val_size is None else val_size
    in_val = choose_groups(ask, opening, room)
    if not in_val.any():  # as when every chat opens with "Hi"
        in_val = choose_groups(detail, detail, room)
    if in_val[:kept].all():
        raise UserError(f"val_size {room} leaves none of the {kept} examples to train on; give a smaller one")
    return in_val


def write_files(spool: Spool, in_val: np.ndarray, meta: dict[str, Any], val_size: int | None) -> None:
    """train.arrow, val.arrow and meta.json, in the spool's folder."""
    digests, held_out = np.concatenate(spool.digests), int(in_val.sum())
    in_val = in_val[: len(digests)]
    sides = {"train": ~in_val, "val": in_val & (np.cumsum(in_val) <= (val_size or len(in_val)))}
    meta = meta | {"kept": len(digests), "held_out": held_out, "duplicates": len(digests) - len(np.unique(digests))}
    meta |= spool.counts | {"trained_share": spool.trained / spool.tokens}
    for name, side in sides.items():
        meta[name] = {"examples": int(side.sum()), "fingerprint": hashlib.sha256(digests[side]).hexdigest()[:16]}
    (spool.draft / "meta.json").write_text(json.dumps(meta, indent=2), encoding="utf-8")
    done, (train_path, val_path) = 0, (spool.draft / f"{name}.arrow" for name in sides)
    with pa.ipc.new_file(train_path, SCHEMA) as train, pa.ipc.new_file(val_path, SCHEMA) as val:
        for batch in spool.batches():
            for file, side in ((train, sides["train"]), (val, sides["val"])):
                mask = np.packbits(side[done : done + len(batch)], bitorder="little")
                if mask.any():
                    file.write_batch(batch.filter(from_buffers(pa.bool_(), len(batch), mask)))
            done += len(batch)


def write_folder(folder: Path, chunks: Chunks, source: Source, meta: dict[str, Any], options: DataOptions) -> None:
    """Holds out the validation split, and writes the folder whole or not at all. The caller holds its lock."""
    with atomic_folder(folder) as draft, Spool(draft) as spool:
        for split, chunk in chunks:
            spool.add(split, chunk)
        check_usable(spool, source, options, meta["context_length"])
        write_files(spool, hold_out(spool, source, options.val_size), meta, options.val_size)
