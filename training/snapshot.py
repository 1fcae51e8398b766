"""A quick copy of this rank's trained weights, which lasts as long as the process."""

import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from device import Device, local
from util import free_host_memory


class Snapshot:
    """Beside an accelerator it lies in the host's memory, if that has room to spare.

    Otherwise it is a nameless file. Writing over one is nearly as quick, and the system can reclaim its pages."""

    def __init__(self, weights: Mapping[str, Tensor], folder: Path, device: Device) -> None:
        self.weights, self.folder = weights, folder
        size = sum(local(weight).nbytes for weight in weights.values())
        self.is_in_memory = device.kind != "cpu" and 4 * size < free_host_memory(device.local_ranks)
        self.copies: dict[str, Tensor] = {}
        self.offsets: dict[str, int] = {}
        self.file: IO[bytes] | None = None

    def take(self) -> None:
        if not self.is_in_memory:
            self.file = self.file or tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
            self.file.seek(0)
        for name, weight in self.weights.items():
            part = local(weight.detach())
            if self.file:
                self.offsets[name] = self.file.tell()
                self.file.write(part.cpu().flatten().numpy().data)
            elif name in self.copies:
                self.copies[name].copy_(part)
            else:
                self.copies[name] = part.to("cpu", copy=True)
        if self.file:
            self.file.flush()

    @torch.no_grad()
    def read(self, name: str) -> Tensor:
        """The weight as it was, on its device and split over the ranks as it is."""
        tensor = torch.empty_like(self.weights[name])
        part = local(tensor)
        if self.file:
            stored = part.view(-1) if part.is_cpu else torch.empty(part.numel(), dtype=part.dtype)
            self.file.seek(self.offsets[name])
            self.file.readinto(stored.detach().numpy().data)  # type: ignore[attr-defined]
        else:
            stored = self.copies[name]
        part.copy_(stored.view(part.shape))
        return tensor

    def release(self) -> None:
        if self.file:
            with suppress(OSError):  # closing writes what is buffered, and the disk may be full
                self.file.close()
        self.file, self.copies = None, {}
