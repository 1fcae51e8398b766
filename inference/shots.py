"""Few-shot prompts: worked examples become the first turns of each scored conversation."""

import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from config import DataOptions
from corpus.chunks import make_chunk
from corpus.examples import Example, rows_in, to_example
from corpus.folder import read_meta
from corpus.labels import Labelled, Labeller, last_user_text
from corpus.sources import find_source, is_prepared
from corpus.split import PreparedSplit
from util import UserError, say


def all_examples(dataset: str, options: DataOptions) -> list[Example]:
    """The training and validation rows alike. A prepared folder holds only tokens, so its source is read again."""
    if is_prepared(dataset):
        meta = read_meta(Path(dataset))
        files, columns = [*map(Path, meta["source"] + meta["val_source"])], tuple(meta["columns"])
    else:
        source = find_source(dataset)
        files, columns = source.train + source.val, options.columns
    if not files or not all(path.is_file() for path in files):
        raise UserError(f"--shots needs the file of examples that {dataset} was made from; give that as --dataset")
    return [to_example(place, row, columns) for place, row in rows_in(files, columns)]


def draw_shots(
    split: PreparedSplit, labeller: Labeller, options: DataOptions, count: int
) -> tuple[list[Example], list[Example]]:
    """The shots, and the rows of the split that are left to score. No shot has the prompt of a scored row."""
    wanted = Counter(tuple(split[index][0].tolist()) for index in range(len(split)))
    scored, usable = [], {}
    for example in (example for dataset in options.dataset for example in all_examples(dataset, options)):
        rows = [tuple(row.input_ids) for row in labeller.label(example)]
        if any(wanted[row] > 0 for row in rows):
            scored.append(example)
            wanted.subtract(rows)
        if rows and example.answers:
            usable[last_user_text(example.messages)] = example
    if len(usable) <= count:
        raise UserError(f"{len(usable)} rows have answers, too few for the shots and a row to score; lower --shots")
    asked = {last_user_text(example.messages) for example in scored}
    prompts = random.Random(options.seed).sample(list(usable), len(usable))
    chosen = sorted(prompts, key=lambda prompt: prompt in asked)[:count]  # first those that cost no row
    left = [example for example in scored if last_user_text(example.messages) not in chosen]
    if len(left) < len(scored):
        say(f"{len(scored) - len(left)} rows serve as shots, and are not scored")
    return [usable[prompt] for prompt in chosen], left


def with_shots(shots: list[Example], examples: list[Example], labeller: Labeller) -> PreparedSplit:
    turns = [message | {"weight": 0} for shot in shots for message in shot.messages if message["role"] != "system"]
    rows: list[Labelled] = []
    for example in examples:
        system = [message for message in example.messages[:1] if message["role"] == "system"]
        rows += labeller.label(replace(example, messages=system + turns + example.messages[len(system) :]))
    if not rows:
        raise UserError(f"no row fits the context of {labeller.context_length} tokens after the shots; lower --shots")
    if lost := labeller.left_out.total():
        say(f"left out {lost:,} rows that do not fit the context after the shots")
    ends = np.cumsum([0, *(len(row.input_ids) for row in rows)])
    places = np.stack([np.zeros(len(rows), int), np.arange(len(rows)), ends[:-1], ends[1:]], axis=1)
    return PreparedSplit([make_chunk(rows, len(rows), labeller).batch], places, fingerprint="")
