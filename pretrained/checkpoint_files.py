"""Reads a run's checkpoint, for a resume and for `--init`."""

import json
import warnings
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pretrained.tensor_files import open_safetensors
from util import UserError, read_json

FORMAT_VERSION = 1  # of the run folder and its checkpoints


def check_version(path: Path, stored: dict[str, Any]) -> None:
    if stored.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {stored['format_version']} and this nanoSFT reads up to {FORMAT_VERSION}; "
            "upgrade nanoSFT"
        )


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            total = zlib.crc32(block, total)
    return total


def checksums(folder: Path) -> dict[str, int]:
    paths = sorted(set(folder.iterdir()) - {folder / "state.json"})
    with ThreadPoolExecutor() as threads:
        return dict(zip([path.name for path in paths], threads.map(checksum, paths), strict=True))


@lru_cache(maxsize=1)
def shard_reader(folder: Path, contents: str) -> Any:
    """Goes through the files' headers once, and not for each tensor that is read. `contents` tells when they change."""
    from torch.distributed.checkpoint import HuggingFaceStorageReader

    reader: Any = HuggingFaceStorageReader(str(folder))
    reader.read_metadata = cache(reader.read_metadata)
    return reader


@torch.no_grad()
def read_tensors(folder: Path, state: dict[str, Tensor]) -> None:
    """Fills `state` in place. Shards are cut anew, so the ranks that read need not be those that wrote."""
    described = read_state(folder)
    if described["sharded"] or any(hasattr(tensor, "to_local") for tensor in state.values()):
        import torch.distributed.checkpoint as dcp

        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # each rank reads alone, on purpose
        return dcp.load(state, storage_reader=shard_reader(folder.resolve(), str(described["crc32"])), no_dist=True)
    stored = {name: read for path in folder.glob("*s.safetensors") for name, read in open_safetensors(path).items()}
    for name, tensor in state.items():
        tensor.copy_(stored[name]())


def read_state(folder: Path) -> dict[str, Any]:
    state = read_json(folder / "state.json")
    check_version(folder, state)
    return state


def weight_reader(folder: Path, shapes: dict[str, torch.Size]) -> Callable[[str], Tensor]:
    def read(name: str) -> Tensor:
        tensor = torch.empty(shapes[name])
        read_tensors(folder, {f"weight.{name}": tensor})
        return tensor

    if not is_whole(folder):
        raise UserError(f"the checkpoint {folder} is damaged or cut short; give another one")
    return read


def is_whole(folder: Path) -> bool:
    try:
        state = json.loads((folder / "state.json").read_bytes())
        check_version(folder, state)
        return state["crc32"].items() <= checksums(folder).items()
    except (FileNotFoundError, ValueError, KeyError):
        return False
