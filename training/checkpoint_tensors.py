"""Writes a checkpoint's weights and moments, however the ranks hold them."""

from itertools import accumulate, groupby
from pathlib import Path

from torch import Tensor

from device import DataParallel, Device
from pretrained.tensor_files import write_safetensors
from util import UserError

GATHERED_BYTES = 2**28  # about this much at a time, in every rank's host memory


def write_tensors(draft: Path, state: dict[str, Tensor], parallel: DataParallel) -> None:
    if parallel.tensor_ranks > 1:
        write_gathered(draft, state, parallel)
    elif parallel.device.splits_model:
        write_shards(draft, {name: tensor for name, tensor in state.items() if not tensor.is_meta}, parallel.device)
    else:
        write_whole(draft, state, parallel.device)


def write_whole(draft: Path, state: dict[str, Tensor], device: Device) -> None:
    with device.failing_together():
        for kind in ("weight", "mean", "square") if device.rank == 0 else ():  # the host holds one at a time
            tensors = {name: x.detach().cpu() for name, x in state.items() if name.startswith(kind)}
            write_safetensors(draft / f"{kind}s.safetensors", tensors)


def write_gathered(draft: Path, state: dict[str, Tensor], parallel: DataParallel) -> None:
    """Tensor ranks hold some rows in an order of their own, so each tensor is made whole. They take turns to write."""
    device, ends = parallel.device, dict(zip(state, accumulate(4 * x.numel() for x in state.values()), strict=True))
    for number, keys in groupby(state, lambda key: ends[key] // GATHERED_BYTES):
        tensors = {key: parallel.whole(key.partition(".")[2], state[key]) for key in keys}
        with device.failing_together():
            if number % device.world_size == device.rank:
                write_safetensors(draft / f"part-{number:05d}.safetensors", tensors)
        del tensors  # before the next are gathered


def write_shards(draft: Path, state: dict[str, Tensor], device: Device) -> None:
    """As safetensors, because torch.distributed.checkpoint's own format is a pickle."""
    import torch.distributed.checkpoint as dcp

    try:
        writer = dcp.HuggingFaceStorageWriter(str(draft), save_distributed=True)
        dcp.save(state, storage_writer=writer, process_group=device.hosts)
    except dcp.CheckpointException as error:
        raise UserError(str(next(iter(error.failures.values()))[0])) from error
