"""Writes a checkpoint's weights and moments, however the ranks hold them."""

import ctypes
import platform
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, groupby
from pathlib import Path

from torch import Tensor

from device import DataParallel, Device
from pretrained.tensor_files import write_safetensors
from util import UserError, sync_to_disk

PART_BYTES = 2**28  # a split model is written about this much at a time, since writing copies it on the host


def write_tensors(draft: Path, state: dict[str, Tensor], parallel: DataParallel) -> None:
    if parallel.device.splits_model and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # or the copies would add to the memory that the last update has freed
    if parallel.tensor_ranks > 1:
        write_gathered(draft, state, parallel)
    elif parallel.device.splits_model:
        write_shards(draft, state, parallel.device)
    else:
        write_whole(draft, state, parallel.device)


def write_whole(draft: Path, state: dict[str, Tensor], device: Device) -> None:
    def write(kind: str) -> Path:
        path = draft / f"{kind}s.safetensors"
        write_safetensors(path, {name: x.detach().cpu() for name, x in state.items() if name.startswith(kind)})
        return path

    kinds = ("weight", "mean", "square") if device.rank == 0 else ()  # the host holds one at a time
    with device.failing_together(), ThreadPoolExecutor() as threads:
        list(threads.map(sync_to_disk, map(write, kinds)))  # each file goes to the disk while the next is written


def part_numbers(state: dict[str, Tensor]) -> dict[str, int]:
    ends = accumulate(tensor.numel() * tensor.itemsize for tensor in state.values())
    return {key: 1 + end // PART_BYTES for key, end in zip(state, ends, strict=True)}


def write_gathered(draft: Path, state: dict[str, Tensor], parallel: DataParallel) -> None:
    """Tensor ranks hold some rows in an order of their own, so each tensor is made whole. They take turns to write."""
    device = parallel.device
    for number, keys in groupby(state, part_numbers(state).__getitem__):
        tensors = {key: parallel.whole(key.partition(".")[2], state[key]) for key in keys}
        with device.failing_together():
            if number % device.world_size == device.rank:
                write_safetensors(draft / f"part-{number:05d}.safetensors", tensors)
        del tensors  # before the next are gathered


def write_shards(draft: Path, state: dict[str, Tensor], device: Device) -> None:
    """Each rank writes what it has. As safetensors, because torch.distributed.checkpoint's own format is a pickle."""
    import torch.distributed.checkpoint as dcp

    held = {key: tensor for key, tensor in state.items() if not tensor.is_meta}
    try:
        writer = dcp.HuggingFaceStorageWriter(str(draft), part_numbers(state), save_distributed=True)
        dcp.save(held, storage_writer=writer, process_group=device.hosts)
    except dcp.CheckpointException as error:
        raise UserError(str(next(iter(error.failures.values()))[0])) from error
