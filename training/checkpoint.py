"""Checkpoints: all that a resume needs, whole or absent. Each is a folder that also works as `--init`."""

import json
import math
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from device import Device
from model import GPTConfig
from optimizer import AdamW
from pretrained.checkpoint_files import FORMAT_VERSION, checksums, is_whole, read_state, read_tensors
from pretrained.tensor_files import write_safetensors
from util import UserError, draft_of, publish, remove_folder, say, start_draft


@dataclass
class Progress:
    """The run's state beside its tensors. The step alone fixes the loader's position, the rate and dropout's draws."""

    step: int = 0
    applied: int = 0  # the steps that were not skipped
    skipped_in_a_row: int = 0
    loss_scale: float = 1.0
    micro_batch_tokens: int | None = None
    validations: list[dict[str, Any]] = field(default_factory=list)
    answers_before: list[str] | None = None
    metrics_bytes: int = 0

    @property
    def val_loss(self) -> float | None:
        """Of the weights as they are now, if they have been validated."""
        return next((row["val_loss"] for row in self.validations[-1:] if row["step"] == self.step), None)

    @property
    def best(self) -> dict[str, Any]:
        return min(self.validations, key=lambda row: row["val_loss"])


def path_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}"


def save(
    run: Path, progress: Progress, config: GPTConfig, optimizer: AdamW, device: Device, describe: Callable[[Path], None]
) -> None:
    """`describe` adds the files that `--init` needs beside the tensors."""
    folder = path_of(run, progress.step)
    draft = draft_of(folder)

    def write_whole_tensors() -> None:
        for kind in ("weight", "mean", "square"):  # a file each, so that the host holds a third at a time
            tensors = {name: tensor.detach().cpu() for name, tensor in optimizer.state.items() if name.startswith(kind)}
            write_safetensors(draft / f"{kind}s.safetensors", tensors)

    def finish() -> None:
        describe(draft)
        state = {"format_version": FORMAT_VERSION, "sharded": device.sharded, "model": asdict(config)}
        (draft / "state.json").write_text(json.dumps(state | {"progress": asdict(progress), "crc32": checksums(draft)}))
        publish(folder)

    try:
        device.on_main(lambda: start_draft(folder))
        if device.sharded:
            write_shards(draft, optimizer.state, device)
        else:
            device.on_main(write_whole_tensors)
        device.on_main(finish)
    except UserError as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise UserError(
            f"cannot save {folder} ({error}); free some space, then repeat the command to resume"
        ) from error


def write_shards(folder: Path, state: dict[str, Tensor], device: Device) -> None:
    """As safetensors, because torch.distributed.checkpoint's own format is a pickle."""
    import torch.distributed.checkpoint as dcp

    try:
        writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
        dcp.save(state, storage_writer=writer, process_group=device.hosts)
    except dcp.CheckpointException as error:
        raise UserError(str(next(iter(error.failures.values()))[0])) from error


def newest_whole(run: Path) -> Path | None:
    for leftover in run.glob("checkpoints/.step-*"):  # of a save or a removal that was killed
        shutil.rmtree(leftover)
    for folder in sorted(run.glob("checkpoints/step-*"), reverse=True):
        if is_whole(folder):
            return folder
        aside = folder.with_name(f"damaged-{folder.name}")
        say(f"The checkpoint {folder} is damaged: going back to the one before it, or to the start. It is now {aside}.")
        remove_folder(aside)
        folder.rename(aside)
    return None


def load(folder: Path, optimizer: AdamW, device: Device) -> Progress:
    """Without FSDP only rank 0 reads, so it does not matter what the other hosts have in their folders."""
    if device.sharded:
        read_tensors(folder, optimizer.state)
    else:
        device.on_main(lambda: read_tensors(folder, optimizer.state))
        device.copy_from_main([tensor.detach() for tensor in optimizer.state.values()])
    optimizer.weights_changed()
    return Progress(**device.on_main(lambda: read_state(folder)["progress"]))


def prune(run: Path, progress: Progress, keep: int) -> None:
    """Keeps the newest, and the one with the least validation loss."""
    folders = sorted(run.glob("checkpoints/step-*"))
    losses = {path_of(run, row["step"]): row["val_loss"] for row in progress.validations}
    best = min(folders, key=lambda folder: losses.get(folder, math.inf))
    for folder in folders[:-keep]:
        if folder != best or folder not in losses:
            remove_folder(folder)
