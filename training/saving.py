"""When a run is saved, and how: as a checkpoint, or as the finished model."""

import json
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from device import local, whole
from pretrained import lora
from pretrained.architectures import tensor_shapes
from pretrained.read import Weights, merged, open_weights
from pretrained.write import write_description, write_model, write_state_dict
from training import checkpoint
from training.job import Job
from training.report import plot_losses
from util import UserError, atomic_folder, every, write_atomically

SECONDS_BETWEEN_CHECKPOINTS = 600


def current_weights(job: Job) -> Weights:
    """The model as it is now. Under FSDP, reading a trained tensor takes all ranks."""
    finite = all(bool(local(weight).sum().isfinite()) for group in job.optimizer.groups for weight in group.weights)
    if job.device.any(not finite):
        raise UserError("the weights are no longer finite, so they are not saved; lower --learning_rate")
    if job.start.adapter:
        return replace(job.start, adapter=lora.trained_adapter(job.model, job.start.adapter))
    return replace(job.start, read=lambda name: whole(job.optimizer.parameters[name]))


def checkpoint_is_due(job: Job) -> bool:
    options, progress = job.options, job.progress
    is_best = progress.val_loss is not None and progress.best["step"] == progress.step
    if progress.step == job.saved_step:
        return False
    if is_best and options.patience:
        return True
    if progress.step == 0 or progress.skipped_in_a_row:
        return False
    if every(options.save_interval, progress.step):
        return True
    waited = time.monotonic() - job.saved_at
    is_cheap = waited > 60 * job.save_seconds  # under 2% of the run
    is_wanted = is_best or waited > SECONDS_BETWEEN_CHECKPOINTS
    return progress.step < job.recipe.max_steps and is_wanted and (is_cheap or options.save_interval > 0)


def save_checkpoint(job: Job) -> None:
    started, weights = time.monotonic(), current_weights(job)
    job.progress.metrics_bytes = job.device.on_main(job.report.sync)

    def describe(draft: Path) -> None:
        write_description(draft, weights, job.data.template)

    checkpoint.save(job.folder, job.progress, weights.config, job.optimizer, job.device, describe)
    job.device.on_main(lambda: checkpoint.prune(job.folder, job.progress, job.options.keep_checkpoints))
    job.saved_step, job.saved_at, job.save_seconds = job.progress.step, time.monotonic(), time.monotonic() - started


def go_back_to_the_best(job: Job) -> dict[str, Any]:
    """Returns the validation of the weights that the model then has."""
    for row in sorted(job.progress.validations, key=lambda row: row["val_loss"]):
        path = checkpoint.path_of(job.folder, row["step"])
        if row["step"] == job.progress.step:
            break
        if job.device.on_main(partial(checkpoint.is_whole, path)):
            checkpoint.load(path, job.optimizer, job.device)
            break
        job.report.note(f"Step {row['step']} validated better, but its checkpoint is damaged or gone.")
    job.report.note(f"The model to keep is that of step {row['step']}.")
    return row


def save_model(job: Job) -> None:
    weights, template = current_weights(job), job.data.template
    unread = list(tensor_shapes(weights.config)) if job.device.sharded else []

    def read(name: str) -> torch.Tensor:
        del unread[:1]
        return weights.read(name)

    def write() -> None:
        with atomic_folder(job.folder / "model") as draft:
            write_model(draft, merged(replace(weights, read=read)), template)
        if weights.adapter:
            with atomic_folder(job.folder / "adapter") as draft:
                write_description(draft, weights, template)
        if weights.file_layout:
            saved = replace(weights, read=open_weights(str(job.folder / "model"), job.options).read)
            write_state_dict(job.folder / "model_finetune.pth", saved, weights.file_layout)
        plot_losses(job.folder)

    def write_or_help() -> None:
        try:
            if job.device.rank == 0:
                write()
        finally:  # under FSDP every rank must read every tensor, in order, even if rank 0 has failed
            while unread:
                read(unread[0])

    job.device.together(write_or_help)


def mark_finished(job: Job, summary: dict[str, Any]) -> None:
    job.device.on_main(lambda: write_atomically(job.folder / "summary.json", json.dumps(summary, indent=2) + "\n"))
