"""Opens safetensors and PyTorch files lazily, and never runs code from them."""

import hashlib
import pickle
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from util import UserError, strip_state_prefix

Stored = dict[str, Callable[[], Tensor]]  # each tensor is read when it is asked for, so a model is never held twice


class PickledConfig:
    """Stands in for the class that build-nanogpt pickles into its checkpoints."""


def open_safetensors(path: Path) -> Stored:
    def read(name: str) -> Tensor:
        with safe_open(path, "pt") as file:  # mapped anew each time, so that pages already copied are let go
            return file.get_tensor(name)

    try:
        with safe_open(path, "pt") as file:
            return {name: partial(read, name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise UserError(
            f"{path} is cut short or not a safetensors file ({error}); copy or download it again"
        ) from error


def write_safetensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    try:
        save_file(
            {name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"} | (metadata or {})
        )
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error


def open_file(path: Path) -> tuple[Stored, dict[str, Any]]:
    """The tensors of one file, and what nanoGPT or build-nanogpt stored beside them."""
    if path.suffix == ".safetensors":
        return strip_state_prefix(open_safetensors(path)), {}
    stand_ins: list[Any] = [(PickledConfig, f"{module}.GPTConfig") for module in ("__main__", "model", "train_gpt2")]
    try:
        with torch.serialization.safe_globals(stand_ins):
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged file can fail in any of the unpickler's ways
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UserError(
                f"{path} holds Python objects, which could run code when loaded; save model.state_dict() alone"
            ) from error
        raise UserError(f"{path} is cut short or not a PyTorch checkpoint; copy or download it again") from error
    beside = content if isinstance(content, dict) else {}
    state = next((beside[key] for key in ("model", "model_state_dict", "state_dict") if key in beside), beside)
    if not state or not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise UserError(f"{path} holds no state dict; give a file saved from model.state_dict()")
    return {name: tensor.detach for name, tensor in strip_state_prefix(state).items()}, beside


def while_unchanged(files: list[Path], read: Callable[[str], Tensor]) -> Callable[[str], Tensor]:
    """A LoRA run reads its base again hours later, to merge into it. By then the files may be another model's."""

    def stamp(path: Path) -> tuple[int, int, int] | None:
        status = path.stat() if path.exists() else None
        return status and (status.st_ino, status.st_size, status.st_mtime_ns)

    stamps = {path.absolute(): stamp(path) for path in files}

    def checked_read(name: str) -> Tensor:
        for path, at_the_start in stamps.items():
            if stamp(path) != at_the_start:
                raise UserError(f"{path} was replaced or removed while in use; put the original back, and try again")
        return read(name)

    return checked_read


def fingerprint(files: list[Path]) -> str:
    """Tells one model from another by 256 samples of each file, so that it costs no start-up time."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(4096, size // 256)):
                file.seek(start)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]
