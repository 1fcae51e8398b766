"""A set of prepared examples, read in place from Arrow batches."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from data import Split, column


@dataclass
class Question:
    prompt_ids: list[int]  # all before the last trained answer
    prompt: str  # the user's last turn
    answers: list[str]  # every right answer; none for a document
    sources: list[str]


def digest(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


class PreparedSplit(Split):
    """With what scoring and the validation split need to know of each example."""

    def __init__(self, batches: list[pa.RecordBatch], places: np.ndarray, fingerprint: str) -> None:
        super().__init__(batches, places)
        self.fingerprint = fingerprint

    def question(self, index: int) -> Question:
        batch, row, _, _ = self.places[index].tolist()
        prompt_length, *rest = json.loads(self.batches[batch].column("question")[row].as_py())
        return Question(self[index][0][:prompt_length].tolist(), *rest)

    def questions(self) -> list[Question]:
        return [self.question(index) for index in range(len(self))]

    def groups(self) -> np.ndarray:
        """A hash of what each example's user asks."""
        every = [column(batch, "group", np.uint64)[: len(batch)] for batch in self.batches]
        starts = np.cumsum([0, *map(len, every)])
        return np.concatenate([np.zeros(0, np.uint64), *every])[starts[self.places[:, 0]] + self.places[:, 1]]

    def where(self, keep: np.ndarray) -> "PreparedSplit":
        if keep.all():
            return self
        return PreparedSplit(
            self.batches, self.places[keep], digest(self.fingerprint, np.packbits(keep).tobytes().hex())
        )

    def first(self, count: int | None) -> "PreparedSplit":
        return self if count is None else self.where(np.arange(len(self)) < count)


def join(splits: list[PreparedSplit]) -> PreparedSplit:
    if len(splits) == 1:
        return splits[0]
    batches: list[pa.RecordBatch] = []
    places = []
    for split in splits:
        places.append(split.places + [len(batches), 0, 0, 0])
        batches += split.batches
    return PreparedSplit(batches, np.concatenate(places), digest([split.fingerprint for split in splits]))
