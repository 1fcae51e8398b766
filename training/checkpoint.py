"""Checkpoints: when one is due, and all that a resume needs, whole or absent. Each also works as `--init`."""

import json
import math
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from config import RunOptions
from device import DataParallel, local
from loss import NotFinite
from model import GPT
from pretrained.checkpoint_files import FORMAT_VERSION, checksums, is_whole, read_state, read_tensors
from pretrained.lora import trained_adapter
from pretrained.read import Weights
from pretrained.template import Template
from pretrained.write import write_description
from training.checkpoint_tensors import write_tensors
from training.log import Log
from training.progress import Progress
from training.recipe import Recipe
from training.run_folder import RunFolder
from util import UserError, draft_of, every, publish, remove_folder, say, start_draft

SECONDS_BETWEEN_CHECKPOINTS = 600


class Checkpoints:
    def __init__(
        self,
        run: RunFolder,
        start: Weights,
        template: Template,
        model: GPT,
        optimizer: torch.optim.Optimizer,
        parallel: DataParallel,
        options: RunOptions,
    ) -> None:
        self.run, self.start, self.template, self.model, self.options = run, start, template, model, options
        self.optimizer, self.parallel, self.device = optimizer, parallel, parallel.device
        self.trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.state: dict[str, Tensor] = {}  # under the names that the files use
        for name, weight in self.trained.items():  # now, so that a resume can fill them and memory can be measured
            exp_avg, exp_avg_sq = torch.zeros_like(weight), torch.zeros_like(weight)
            step = torch.zeros((), device=self.device.where if optimizer.defaults["fused"] else "cpu")
            optimizer.state[weight] = {"step": step, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
            self.state |= {f"weight.{name}": weight, f"mean.{name}": exp_avg, f"square.{name}": exp_avg_sq}
        self.progress = Progress()
        self.before_saving: Callable[[], None] = lambda: None
        self.saved_step, self.saved_at = -1, time.monotonic()
        # Until a save is timed: 12 bytes a parameter, on a modest disk.
        self.save_seconds = 0.5 + 12 * sum(weight.numel() for weight in self.trained.values()) / 400e6

    def resume(self) -> Progress:
        if newest := self.device.on_main(self.newest_whole):
            self.progress = Progress(**self.device.on_main(lambda: read_state(newest)["progress"]))
            self.saved_step = self.progress.step
            self.load_tensors(newest)
            for state in self.optimizer.state.values():
                state["step"].fill_(self.progress.applied)
            say(f"Resuming from {newest}.")
        return self.progress

    def newest_whole(self) -> Path | None:
        for leftover in self.run["checkpoints"].glob(".step-*"):  # of a save or a removal that was killed
            shutil.rmtree(leftover)
        for folder in reversed(self.run.checkpoints()):
            if is_whole(folder):
                return folder
            aside = folder.with_name(f"damaged-{folder.name}")
            say(f"The checkpoint {folder} is damaged, and is now {aside}. Going back to the one before, or the start.")
            remove_folder(aside)
            folder.rename(aside)
        return None

    def load_tensors(self, folder: Path) -> None:
        self.parallel.load(self.state, partial(read_tensors, folder))
        torch.autograd.graph.increment_version(self.trained.values())  # a collective's write does not count as one

    def current_weights(self) -> Weights:
        """The model as it is now. If it is split, reading a tensor takes all ranks."""
        if self.device.any(not all(local(weight.detach()).sum().isfinite() for weight in self.trained.values())):
            raise NotFinite("the weights are no longer finite, so they are not saved; lower --learning_rate")
        return self.weights_from(None)

    def weights_from(self, other: Callable[[str], Tensor] | None) -> Weights:
        """The model with other values for its trained weights, which are split over the ranks as those are."""

        def read(name: str) -> Tensor:
            return self.parallel.whole(name, other(name) if other else self.trained[name])

        if self.start.adapter:
            return replace(self.start, adapter=trained_adapter(self.model, self.start.adapter, read))
        return replace(self.start, read=read)

    def is_due(self, recipe: Recipe) -> bool:
        progress, interval = self.progress, self.options.save_interval
        is_best = progress.is_validated and progress.best["step"] == progress.step
        waited = time.monotonic() - self.saved_at
        is_cheap = waited > 60 * self.save_seconds  # under 2% of the run
        if progress.step == self.saved_step:
            due = False
        elif is_best and recipe.patience:
            due = True
        elif progress.step == 0 or progress.skipped_in_a_row:
            due = False
        elif progress.step == recipe.max_steps:
            # An adapter's checkpoint is small. Several ranks cannot save once one of them has failed.
            due = every(interval, progress.step) or is_cheap or bool(self.start.adapter) or self.device.world_size > 1
        else:
            is_wanted = is_best or waited > SECONDS_BETWEEN_CHECKPOINTS
            due = every(interval, progress.step) or (is_wanted and (is_cheap or interval > 0))
        return self.device.any(due)

    def save(self, log: Log) -> None:
        if self.progress.step != self.saved_step:
            self.progress.metrics_bytes = self.device.on_main(log.sync)
            self.write()

    def write(self) -> None:
        started = time.monotonic()
        self.before_saving()
        weights, folder = self.current_weights(), self.run.checkpoint(self.progress.step)
        try:
            self.device.on_main(lambda: start_draft(folder))
            write_tensors(draft_of(folder), self.state, self.parallel)
            self.device.on_main(lambda: self.seal(folder, weights))
        except UserError as error:
            shutil.rmtree(draft_of(folder), ignore_errors=True)
            raise UserError(
                f"cannot save {folder} ({error}); free some space, then repeat the command to resume"
            ) from error
        self.device.on_main(self.prune)
        self.saved_step, self.saved_at = self.progress.step, time.monotonic()
        self.save_seconds = self.saved_at - started

    def seal(self, folder: Path, weights: Weights) -> None:
        """Adds what `--init` needs beside the tensors, and the checksums, and gives the draft its name."""
        draft = draft_of(folder)
        write_description(draft, weights, self.template)
        state = {"format_version": FORMAT_VERSION, "sharded": self.device.splits_model, "model": asdict(weights.config)}
        state |= {"progress": asdict(self.progress), "crc32": checksums(draft)}
        (draft / "state.json").write_text(json.dumps(state))
        publish(folder)

    def prune(self) -> None:
        """Keeps the newest, and the one with the least validation loss."""
        folders = self.run.checkpoints()
        losses = {self.run.checkpoint(row["step"]): row["val_loss"] for row in self.progress.validations}
        best = min(folders, key=lambda folder: losses.get(folder, math.inf))
        for folder in folders[: -self.options.keep_checkpoints]:
            if folder != best or folder not in losses:
                remove_folder(folder)

    @contextmanager
    def saving_on_failure(self, log: Log) -> Iterator[None]:
        """Whatever goes wrong in here, the updates so far are kept, unless they are the cause. So is the best."""
        try:
            yield
        except Exception as error:
            has_work = self.progress.step > max(0, self.saved_step) and not isinstance(error, NotFinite)
            if self.device.world_size == 1:
                with suppress(Exception):  # the first error is the one to show
                    self.optimizer.zero_grad()
                    if has_work:
                        self.save(log)
                        log.note(f"Saved step {self.progress.step}. Repeating the command goes on from there.")
                    self.before_saving()
            raise
        finally:  # a reference cycle would keep the process group alive until Python exits, where it can abort
            self.before_saving = lambda: None
