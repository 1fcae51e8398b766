"""Prepared tokens -> micro-batches, padded or packed. The loader's whole state is its position."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from util import NO_LABEL


def column(batch: pa.RecordBatch, name: str, kind: Any, buffer: int = 1) -> np.ndarray:
    """A view of one of a column's buffers. Of a list column, buffer 1 holds the offsets and buffer 3 the values."""
    return np.frombuffer(batch.column(name).buffers()[buffer] or b"", kind)


class Split:
    """Examples in Arrow batches. `places` has a row for each: its batch, its row there, its first token and its end."""

    def __init__(self, batches: list[pa.RecordBatch], places: np.ndarray) -> None:
        self.batches, self.places = batches, places
        self.tokens = [[column(batch, name, np.int32, 3) for name in ("input_ids", "labels")] for batch in batches]
        self.lengths: np.ndarray = (places[:, 3] - places[:, 2]).astype(np.int64)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        batch, _, start, end = self.places[index].tolist()
        input_ids, labels = self.tokens[batch]
        return input_ids[start:end], labels[start:end]


class Example(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray  # the token after each input, or NO_LABEL


@dataclass
class Batch:
    """Labels are (row, target) pairs: only those rows need the head, and a shared row can have several.

    A padded batch has one example a row. A packed batch is one sequence, in which a prefix that examples share is
    written once: a prefix tree in depth-first order. Token k belongs to the examples of tokens k to end[k] - 1.
    """

    tokens: np.ndarray  # (B, T)
    positions: np.ndarray  # (B, T)
    rows: np.ndarray  # (labels,), into the flattened tokens
    targets: np.ndarray  # (labels,)
    end: np.ndarray | None = None  # packed: (T,), just past each token's last descendant
    paths: list[np.ndarray] | None = None  # packed: each example's rows

    def arrays(self) -> list[np.ndarray]:
        """What goes to the device."""
        return [x for x in (self.tokens, self.positions, self.rows, self.targets, self.end) if x is not None]

    def filled(self, tokens: int, labels: int) -> "Batch":
        """A packed batch grown to a fixed size, by tokens that see only themselves and by -100 labels."""
        assert self.end is not None
        spare, spare_labels = np.zeros((1, tokens - len(self.end)), np.int64), np.arange(labels - len(self.rows))
        return replace(
            self,
            tokens=np.hstack([self.tokens, spare]),
            positions=np.hstack([self.positions, spare]),
            rows=np.hstack([self.rows, spare_labels % tokens]),
            targets=np.hstack([self.targets, np.full_like(spare_labels, NO_LABEL)]),
            end=np.hstack([self.end, np.arange(len(self.end), tokens) + 1]),
        )


def labelled(rows: list[np.ndarray], examples: list[Example]) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have a label, and their targets."""
    all_rows, targets = np.concatenate(rows), np.concatenate([example.targets for example in examples], dtype=np.int64)
    keep = targets != NO_LABEL
    keep[0] |= not keep.any()  # a filler batch keeps one row, so that no tensor is empty
    return all_rows[keep], targets[keep]


def pad(examples: list[Example]) -> Batch:
    """One example a row. The padding is on the right, where causal attention never looks."""
    width = max(len(example.inputs) for example in examples)
    tokens = np.zeros((len(examples), width), np.int64)
    for row, example in zip(tokens, examples, strict=True):
        row[: len(example.inputs)] = example.inputs
    rows = [index * width + np.arange(len(example.inputs)) for index, example in enumerate(examples)]
    return Batch(tokens, np.tile(np.arange(width), (len(examples), 1)), *labelled(rows, examples))


def pack(examples: list[Example], shared: list[int]) -> Batch:
    """Writes each example but for the first `shared` tokens, which the one before it has already written."""
    size = sum(len(example.inputs) for example in examples) - sum(shared)
    tokens, positions, end = np.empty((3, size), np.int64)
    paths, path, written = [], np.empty(0, np.int64), 0
    for (inputs, _), common in zip(examples, shared, strict=True):
        start, written = written, written + len(inputs) - common
        tokens[start:written], positions[start:written] = inputs[common:], np.arange(common, len(inputs))
        path = np.concatenate([path[:common], np.arange(start, written)])
        end[path] = written
        paths.append(path)
    return Batch(tokens[None], positions[None], *labelled(paths, examples), end, paths)


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    differs = a[: len(b)] != b[: len(a)]
    first = int(differs.argmax())
    return first if differs[first] else len(differs)


@dataclass
class Update:
    """One optimizer step's examples: this rank's micro-batches, and the counts over all ranks."""

    batches: list[Batch]
    examples: int
    tokens: int
    labels: int


@dataclass
class Layout:
    """How examples become micro-batches. It changes speed and memory, never the result."""

    packed: bool
    budget: int  # most tokens in a micro-batch; one example always fits
    rank: int = 0  # among the data ranks, which each work out the same plan and take their part of it
    ranks: int = 1
    share_prefixes: bool = True  # off under dropout, where each example needs draws of its own
    worth_a_cut: int = 64  # the padding that costs as much as one more micro-batch
    short_context: int | None = None  # LongRoPE rotates longer examples otherwise, so they get micro-batches apart
    stages: int = 1  # of a pipeline, which needs several micro-batches for each to be full

    def make_update(self, split: Split, indices: Iterable[int]) -> Update:
        examples = [Example(ids[:-1], labels[1:]) for ids, labels in (split[index] for index in indices)]
        targets = np.concatenate([example.targets for example in examples])
        labels = int(np.count_nonzero(targets != NO_LABEL))
        return Update(self.micro_batches(examples), len(examples), len(targets) + len(examples), labels)

    def micro_batches(self, examples: list[Example]) -> list[Batch]:
        """This rank's part. All ranks get equally many, by unlabelled filler, since they may communicate in each."""
        long = [example for example in examples if len(example.inputs) > (self.short_context or math.inf)]
        if 0 < len(long) < len(examples):
            short = [example for example in examples if len(example.inputs) <= (self.short_context or math.inf)]
            return self.micro_batches(long) + self.micro_batches(short)
        plans = self.plan_packed(examples) if self.packed else self.plan_padded(examples)
        filler = [Example(np.zeros(1, np.int64), np.full(1, NO_LABEL))]
        groups = plans[self.rank] + [filler] * (max(self.stages, *map(len, plans)) - len(plans[self.rank]))
        return [pack(group, self.shared_lengths(group)) if self.packed else pad(group) for group in groups]

    def budget_for(self, tokens: int) -> int:
        """For an update of this size. Four micro-batches a stage leave a pipeline idle under a fifth of the time."""
        return min(self.budget, math.ceil(tokens / (4 * self.stages * self.ranks))) if self.stages > 1 else self.budget

    def shared_lengths(self, examples: list[Example]) -> list[int]:
        """How many tokens each example shares with the one before it."""
        return [0] + [common_prefix(a.inputs, b.inputs) if self.share_prefixes else 0 for a, b in pairwise(examples)]

    def plan_packed(self, examples: list[Example]) -> list[list[list[Example]]]:
        """For each rank, the examples of each of its micro-batches. The ranks get equally many tokens."""
        examples = sorted(examples, key=lambda example: example.inputs.tobytes())  # equal prefixes become neighbours
        costs = np.array([len(example.inputs) for example in examples]) - self.shared_lengths(examples)
        middles = np.cumsum(costs) - costs / 2
        ranks = np.minimum(middles * self.ranks // costs.sum(), self.ranks - 1).astype(int)
        plans: list[list[list[Example]]] = [[] for _ in range(self.ranks)]
        used, budget = 0, self.budget_for(int(costs.sum()))
        for example, cost, rank in zip(examples, costs.tolist(), ranks.tolist(), strict=True):
            if plans[rank] and used + cost <= budget:
                plans[rank][-1].append(example)
                used += cost
            else:
                plans[rank].append([example])
                used = len(example.inputs)
        return plans

    def plan_padded(self, examples: list[Example]) -> list[list[list[Example]]]:
        """The same, with examples of similar length together, so that there is little padding."""
        examples = sorted(examples, key=lambda example: -len(example.inputs))
        budget = self.budget_for(sum(len(example.inputs) for example in examples))
        return [self.cut_by_length(examples[rank :: self.ranks], budget) for rank in range(self.ranks)]

    def cut_by_length(self, longest_first: list[Example], budget: int) -> list[list[Example]]:
        groups = [[example] for example in longest_first[:1]]
        for index, example in enumerate(longest_first[1:], start=1):
            width, count = len(groups[-1][0].inputs), len(groups[-1])
            followers = min(len(longest_first) - index, 2 * count + 2)  # roughly those that a cut here would narrow
            if width * (count + 1) > budget or (width - len(example.inputs)) * followers > self.worth_a_cut:
                groups.append([])
            groups[-1].append(example)
        return groups


@lru_cache(maxsize=1)
def epoch_order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


class Loader:
    """Shuffled updates, epoch after epoch. `position` counts those already given, so setting it resumes a run."""

    def __init__(self, split: Split, batch_size: int, seed: int, layout: Layout, position: int = 0) -> None:
        self.split, self.batch_size, self.seed, self.layout = split, batch_size, seed, layout
        self.position = position
        self.prefetched: dict[int, Update] = {}

    def indices(self) -> list[int]:
        """The examples at this position. An epoch's last update takes what is left."""
        epoch, within = divmod(self.position, math.ceil(len(self.split) / self.batch_size))
        start = within * self.batch_size
        return epoch_order(len(self.split), self.seed, epoch)[start : start + self.batch_size].tolist()

    def prefetch(self) -> None:
        """Lays out the next update now, while the device is still busy with this one."""
        self.prefetched = {self.position: self.layout.make_update(self.split, self.indices())}

    def next_batch(self) -> Update:
        if self.position not in self.prefetched:
            self.prefetch()
        update = self.prefetched.pop(self.position)
        self.position += 1
        return update
