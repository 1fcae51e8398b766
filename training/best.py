"""Keeps the model with the least validation loss, so that best/ can hold it if the last is clearly worse.

A new best is only copied. The copy goes to best/ beside the next checkpoint, so a resume has it, or at the end."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from pretrained.checkpoint_files import is_whole
from pretrained.read import Weights, copied
from pretrained.write import write_description, write_model
from training.checkpoint import Checkpoints
from training.log import Log
from training.saved_weights import saved_in, write_on_main
from training.snapshot import Snapshot
from util import UserError, atomic_folder, read_json, remove_folder

Validation = dict[str, Any]
ITS_FIGURES = "validation.json"
# Once copies have taken this much of the run's time, only a clearly better model is copied.
SHARE_ALLOWED, SECONDS_ALWAYS_ALLOWED = 0.02, 0.25


def is_clearly_worse(row: Validation, best: Validation) -> bool:
    return row["val_loss"] > best["val_loss"] + max(0.01, 0.02 * best["val_loss"])


class Best:
    def __init__(self, checkpoints: Checkpoints, log: Log) -> None:
        self.checkpoints, self.log, self.recipe = checkpoints, log, log.recipe
        self.run, self.device, self.progress = checkpoints.run, checkpoints.device, checkpoints.progress
        self.snapshot = Snapshot(checkpoints.trained, self.run.path, self.device)
        self.is_copier = self.device.rank == 0 or self.device.splits_model  # the rest hold what rank 0 holds
        self.copied: Validation | None = None  # that of the weights in the snapshot
        self.started, self.seconds_copying = time.monotonic(), 0.0
        checkpoints.before_saving = self.before_a_checkpoint

    def in_best_folder(self) -> Validation | None:
        return read_json(self.run["best"] / ITS_FIGURES) if (self.run["best"] / ITS_FIGURES).exists() else None

    def on_disk(self) -> list[Validation]:
        """The validations whose weights can be read again, best first. Step 0's are those of --init."""
        in_best_folder, rows = self.in_best_folder(), self.progress.validations
        kept = [row for row in rows if row["step"] == 0 or self.run.checkpoint(row["step"]).exists()]
        return sorted([in_best_folder, *kept] if in_best_folder else kept, key=lambda row: row["val_loss"])

    def consider(self, row: Validation) -> None:
        """Called with each validation, before it is recorded."""
        if row["step"] == 0 or self.recipe.patience:  # with patience, each new best is a checkpoint
            return
        kept = self.copied or self.device.on_main(self.on_disk)[0]
        if row["step"] == self.recipe.max_steps:
            self.copied = self.copied if is_clearly_worse(row, kept) else None
        elif is_clearly_worse(kept, row) or (row["val_loss"] < kept["val_loss"] and self.has_time_to_copy()):
            self.copy(row)

    def has_time_to_copy(self) -> bool:
        allowed = max(SECONDS_ALWAYS_ALLOWED, SHARE_ALLOWED * (time.monotonic() - self.started))
        return not self.device.any(self.seconds_copying > allowed)

    def copy(self, row: Validation) -> None:
        started, self.copied = time.monotonic(), None
        with self.noting_failure(row):
            with self.device.failing_together():
                if self.is_copier:
                    self.snapshot.take()
            self.copied = row
        self.seconds_copying += time.monotonic() - started

    def before_a_checkpoint(self) -> None:
        """The checkpoint with the least validation loss is never pruned, so one of the copy's own step replaces it."""
        if self.copied and self.copied["step"] != self.progress.step:
            self.write_copy(self.copied)
        self.copied = None

    def settle(self, last: Validation) -> Validation | None:
        """At the end. Leaves best/ only if the last model is clearly worse, and returns its validation."""
        if self.copied and is_clearly_worse(last, self.copied):
            self.write_copy(self.copied)
        self.copied = None
        self.snapshot.release()
        return self.device.on_main(lambda: self.settle_on_disk(last))

    def settle_on_disk(self, last: Validation) -> Validation | None:
        for row in (row for row in self.on_disk() if is_clearly_worse(last, row)):
            if row != self.in_best_folder():
                with self.noting_failure(row):
                    self.write(row, self.stored_weights(row["step"]))
            if row == self.in_best_folder():
                return row
        remove_folder(self.run["best"])
        return None

    def stored_weights(self, step: int) -> Weights:
        start, folder = self.checkpoints.start, self.run.checkpoint(step)
        if step and not is_whole(folder):
            raise UserError(f"{folder} is damaged")
        return saved_in(folder, start) if step else copied(start)

    def write_copy(self, row: Validation) -> None:
        with self.noting_failure(row):
            weights = self.checkpoints.weights_from(self.snapshot.read if self.is_copier else None)
            write_on_main(weights, self.device, partial(self.write, row))

    def write(self, row: Validation, weights: Weights) -> None:
        with atomic_folder(self.run["best"]) as draft:
            (write_description if weights.adapter else write_model)(draft, weights, self.checkpoints.template)
            (draft / ITS_FIGURES).write_text(json.dumps(row) + "\n")

    @contextmanager
    def noting_failure(self, row: Validation) -> Iterator[None]:
        """A full disk or a damaged checkpoint costs this model, and not the run."""
        try:
            yield
        except (UserError, OSError) as error:
            self.log.note(f"The model of step {row['step']} was the best, and could not be kept: {error}")
            self.snapshot.release()
