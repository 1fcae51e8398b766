"""Writes a checkpoint's weights and moments, however the ranks hold them."""

from pathlib import Path

from torch import Tensor

from device import DataParallel, Device
from pretrained.tensor_files import write_safetensors
from util import UserError


def write_tensors(draft: Path, state: dict[str, Tensor], parallel: DataParallel) -> None:
    (write_shards if parallel.device.splits_model else write_whole)(draft, state, parallel.device)


def write_whole(draft: Path, state: dict[str, Tensor], device: Device) -> None:
    with device.failing_together():
        for kind in ("weight", "mean", "square") if device.rank == 0 else ():  # the host holds one at a time
            tensors = {name: x.detach().cpu() for name, x in state.items() if name.startswith(kind)}
            write_safetensors(draft / f"{kind}s.safetensors", tensors)


def write_shards(draft: Path, state: dict[str, Tensor], device: Device) -> None:
    """As safetensors, because torch.distributed.checkpoint's own format is a pickle."""
    import torch.distributed.checkpoint as dcp

    try:
        writer = dcp.HuggingFaceStorageWriter(str(draft), save_distributed=True)
        dcp.save(state, storage_writer=writer, process_group=device.hosts)
    except dcp.CheckpointException as error:
        raise UserError(str(next(iter(error.failures.values()))[0])) from error
