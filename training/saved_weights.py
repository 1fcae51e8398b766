"""Moves a run's weights to and from folders, whether or not the model is split over the ranks."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from config import ModelOptions
from device import Device
from pretrained.adapter import read_adapter
from pretrained.architectures import tensor_shapes
from pretrained.read import Weights, open_weights


def saved_in(folder: Path, start: Weights) -> Weights:
    """The run's model, with the trained tensors that one of its own folders holds."""
    if start.adapter:
        saved = read_adapter(folder / "adapter_config.json", folder / "adapter_model.safetensors")
        return replace(start, adapter=replace(start.adapter, tensors=saved.tensors))
    return replace(start, read=open_weights(str(folder), ModelOptions()).read)


def write_on_main(weights: Weights, device: Device, write: Callable[[Weights], None]) -> None:
    """Rank 0 writes. A split model's tensors are gathered by all ranks together, even if it fails to write them."""
    to_gather = deque(tensor_shapes(weights.config) if device.splits_model and not weights.adapter else ())

    def read(name: str) -> Tensor:
        if to_gather:
            to_gather.remove(name)
        return weights.read(name)

    with device.failing_together():
        try:
            if device.rank == 0:
                write(replace(weights, read=read))
        finally:
            while to_gather:
                read(to_gather[0])
