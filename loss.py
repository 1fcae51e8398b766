"""The forward and backward of one micro-batch, in plain torch. fast/ replaces its parts with quicker twins."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data import Batch, Layout, Split, make_update
from device import Device
from model import GPT, Attend, causal_attention
from util import round_up


def masked_attention(batch: Batch, end: Tensor) -> Attend:
    """The packed layout's rule, written out as a mask."""
    index = torch.arange(len(end), device=end.device)
    visible = (index <= index[:, None]) & (index[:, None] < end)  # (queries, keys)

    def attend(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        k, v = (x.repeat_interleave(q.size(2) // x.size(2), dim=2) for x in (k, v))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2)

    return attend


def plain_head(features: Tensor, weight: Tensor, targets: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The summed cross-entropy. With a scale, adds the gradient of scale * loss to the model's."""
    loss = F.cross_entropy(F.linear(features.to(dtype), weight.to(dtype)).float(), targets, reduction="sum")
    if scale is not None:
        (loss * scale).backward()
    return loss.detach()


@dataclass
class Pass:
    """Calling it gives a micro-batch's summed loss, without waiting for the device."""

    model: GPT
    device: Device
    packed_attention: Callable[[Batch, Tensor], Attend] = masked_attention
    head: Callable[[Tensor, Tensor, Tensor, Tensor | None, torch.dtype], Tensor] = plain_head
    multiple: int = 1  # of which a packed batch's size must be, for `packed_attention`

    def __call__(self, batch: Batch, scale: float | None = None) -> Tensor:
        if batch.end is not None and len(batch.end) % self.multiple:
            batch = batch.filled(round_up(len(batch.end), self.multiple), len(batch.rows))
        weight = None if scale is None else torch.full((), scale, device=self.device.where)
        return self.run(batch, self.device.send(flatten(batch)), weight)

    def run(self, batch: Batch, flat: Tensor, scale: Tensor | None) -> Tensor:
        tokens, positions, rows, targets, *end = flat.split([array.size for array in arrays_of(batch)])
        attend = self.packed_attention(batch, end[0]) if end else causal_attention
        with torch.set_grad_enabled(scale is not None):
            with self.device.autocast():
                shape = batch.tokens.shape
                features = self.model.features(tokens.view(shape), positions.view(shape), attend, rows)
            return self.head(features, self.model.lm_head.weight, targets, scale, self.device.dtype)

    def release(self) -> None:
        """Lets go of any memory that is kept between calls."""


def arrays_of(batch: Batch) -> list[np.ndarray]:
    return [x for x in (batch.tokens, batch.positions, batch.rows, batch.targets, batch.end) if x is not None]


def flatten(batch: Batch) -> Tensor:
    """One tensor, for one copy to the device."""
    return torch.from_numpy(np.concatenate(arrays_of(batch), axis=None))


class Abandoned(Exception):
    """The run was told to stop during a validation."""


def summed_loss(run: Pass, split: Split, layout: Layout, stop: Callable[[], bool] = lambda: False) -> tuple[float, int]:
    """The cross-entropy of every label of the split, summed over all ranks, and their count."""
    total, labels = torch.zeros((), device=run.device.where), 0
    for start in range(0, len(split), 1024):
        update = make_update(split, list(range(start, min(start + 1024, len(split)))), layout)
        labels += update.labels
        for batch in update.batches:
            if run.device.any(stop()):
                raise Abandoned
            total += run(batch)
    run.device.sum_over_ranks([total])
    return total.item(), labels
