"""Prepared tokens -> micro-batches. Every rank derives the same plan, and the loader's whole state is its position."""

from dataclasses import dataclass, replace
from functools import lru_cache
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

    A packed batch is one sequence, a prefix tree in depth-first order. Query q sees key k when k <= q < end[k].
    """

    tokens: np.ndarray  # (B, T)
    positions: np.ndarray  # (B, T)
    rows: np.ndarray  # (labels,), into the flattened tokens
    targets: np.ndarray  # (labels,)
    end: np.ndarray | None = None  # packed: (T,), just past each token's last descendant
    paths: list[np.ndarray] | None = None  # packed: each example's rows

    def filled(self, tokens: int, labels: int) -> "Batch":
        """A packed batch grown to a fixed size, by tokens that see only themselves and by void labels."""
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
    all_rows, targets = np.concatenate(rows), np.concatenate([example.targets for example in examples], dtype=np.int64)
    keep = targets != NO_LABEL
    keep[0] |= not keep.any()  # a filler keeps one row, so that no tensor is empty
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


def similar_lengths(lengths: list[int], budget: int, worth_a_cut: int) -> list[range]:
    """Cuts falling lengths into runs that fit the budget when padded, and wherever a cut saves enough padding."""
    starts = [0]
    for index, length in enumerate(lengths[1:], start=1):
        width, count = lengths[starts[-1]], index - starts[-1]
        if width * (count + 1) > budget or (width - length) * min(len(lengths) - index, 2 * count + 2) > worth_a_cut:
            starts.append(index)
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(lengths)], strict=True)]


@dataclass
class Layout:
    """How examples become micro-batches. It changes speed and memory, never the result."""

    packed: bool
    budget: int  # most tokens in a micro-batch; one example always fits
    rank: int = 0
    world_size: int = 1
    share_prefixes: bool = True  # off under dropout, where each example needs draws of its own
    worth_a_cut: int = 64  # the padding that costs as much as one more micro-batch

    def micro_batches(self, examples: list[Example]) -> list[Batch]:
        """This rank's part. All ranks get equally many, by unlabelled filler, since FSDP communicates in each."""
        plans = self.plan_packed(examples) if self.packed else self.plan_padded(examples)
        filler = [(Example(np.zeros(1, np.int64), np.full(1, NO_LABEL)), 0)]
        groups = plans[self.rank] + [filler] * (max(map(len, plans)) - len(plans[self.rank]))
        unzipped = [([example for example, _ in group], [common for _, common in group]) for group in groups]
        return [pack(members, shared) if self.packed else pad(members) for members, shared in unzipped]

    def plan_packed(self, examples: list[Example]) -> list[list[list[tuple[Example, int]]]]:
        """For each rank, its micro-batches of (example, tokens shared with the one before)."""
        examples = sorted(examples, key=lambda example: example.inputs.tobytes())  # equal prefixes become neighbours
        pairs = zip(examples, examples[1:], strict=False)
        shared = [0] + [common_prefix(a.inputs, b.inputs) if self.share_prefixes else 0 for a, b in pairs]
        costs = np.array([len(example.inputs) for example in examples]) - shared
        middles = np.cumsum(costs) - costs / 2
        ranks = np.minimum(middles * self.world_size // costs.sum(), self.world_size - 1).astype(int)  # equal shares
        plans: list[list[list[tuple[Example, int]]]] = [[] for _ in range(self.world_size)]
        used = 0
        for example, common, cost, rank in zip(examples, shared, costs.tolist(), ranks.tolist(), strict=True):
            if plans[rank] and used + cost <= self.budget:
                plans[rank][-1].append((example, common))
                used += cost
            else:
                plans[rank].append([(example, 0)])
                used = len(example.inputs)
        return plans

    def plan_padded(self, examples: list[Example]) -> list[list[list[tuple[Example, int]]]]:
        examples = sorted(examples, key=lambda example: -len(example.inputs))
        plans = []
        for share in (examples[rank :: self.world_size] for rank in range(self.world_size)):
            runs = similar_lengths([len(example.inputs) for example in share], self.budget, self.worth_a_cut)
            plans.append([[(share[index], 0) for index in run] for run in runs if run])
        return plans


@dataclass
class Update:
    """This rank's micro-batches, and the counts over all ranks."""

    batches: list[Batch]
    examples: int
    tokens: int
    labels: int


def make_update(split: Split, indices: list[int], layout: Layout) -> Update:
    examples = [Example(ids[:-1], labels[1:]) for ids, labels in map(split.__getitem__, indices)]
    targets = np.concatenate([example.targets for example in examples])
    labels = int(np.count_nonzero(targets != NO_LABEL))
    return Update(layout.micro_batches(examples), len(examples), len(targets) + len(examples), labels)


@lru_cache(maxsize=2)
def epoch_order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def indices_of_update(size: int, batch_size: int, seed: int, position: int) -> list[int]:
    """The examples of the update after `position` others. An epoch's last update takes what is left."""
    epoch, within = divmod(position, -(-size // batch_size))
    return epoch_order(size, seed, epoch)[within * batch_size : (within + 1) * batch_size].tolist()
