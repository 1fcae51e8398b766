"""One micro-batch's forward pass and loss, in plain torch. A new objective is a new `CrossEntropy`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data import Batch, Layout, Split
from device import DataParallel, Device
from model import GPT, Attend, can_see, causal_attention, sdpa
from util import UserError, round_up


class NotFinite(UserError):
    """The model has diverged or overflows, so its weights are not worth saving."""


class Abandoned(Exception):
    """The run was told to stop during a validation."""


def packed_mask(queries: Tensor, keys: Tensor, positions: Tensor, end: Tensor, window: int | None) -> Tensor:
    """(queries, keys): which of these rows of a packed batch see which. None sees a token of another example."""
    queries = queries[:, None]
    same_example = (keys <= queries) & (queries < end[keys])
    return same_example & can_see(positions[queries], positions[keys], window)


class MaskedAttention(nn.Module):
    """Makes the attention function of a packed batch."""

    multiple = 1  # of which the batch's size must be

    def forward(self, positions: Tensor, end: Tensor) -> Attend:
        rows = torch.arange(len(end), device=end.device)
        mask = cache(partial(packed_mask, rows, rows, positions, end))  # one for each window
        return lambda q, k, v, layer: sdpa(q, k, v, mask(layer.window), layer.dropout)


def head_centre(weight: Tensor) -> Tensor:
    return weight.detach()[::16].mean(dim=0)  # any vector near the mean row serves


class CentredHead(nn.Linear):
    """GPT-2's logits all lie near -100, where bfloat16 moves in steps of 0.5.

    Taking the mean row from every row brings them near zero, and changes no probability."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight - head_centre(self.weight))


class CrossEntropy(nn.Module):
    def forward(self, head: nn.Module, hidden: Tensor, targets: Tensor, scale: Tensor) -> Tensor:
        logits = head(hidden)  # (labels, vocabulary)
        return scale * F.cross_entropy(logits.float(), targets, reduction="sum")


class Loss(nn.Module):
    """A micro-batch -> `scale` times the summed loss of its labelled tokens. It does not wait for the device.

    The scale is known beforehand so that a faster part may work out gradients as it goes. So call `backward` on the
    result as it is."""

    def __init__(self, model: GPT, device: Device) -> None:
        super().__init__()
        self.model, self.device = model, device
        self.attention = MaskedAttention()
        self.cross_entropy: nn.Module = CrossEntropy()

    def forward(self, batch: Batch, scale: float = 1.0) -> Tensor:
        batch = self.aligned(batch)
        return self.compute(batch, self.send(batch), torch.full((), scale, device=self.device.where))

    def aligned(self, batch: Batch) -> Batch:
        """Grown to a size that the attention takes."""
        if batch.end is not None and len(batch.end) % self.attention.multiple:
            return batch.filled(round_up(len(batch.end), self.attention.multiple), len(batch.rows))
        return batch

    def send(self, batch: Batch) -> Tensor:
        """All of its arrays, in one copy."""
        return self.device.send(torch.from_numpy(np.concatenate(batch.arrays(), axis=None)))

    def compute(self, batch: Batch, sent: Tensor, scale: Tensor) -> Tensor:
        tokens, positions, rows, targets, *end = sent.split([array.size for array in batch.arrays()])
        attend = self.attention(positions, *end) if end else causal_attention
        with self.device.autocast():
            hidden = self.model.hidden(tokens.view(batch.tokens.shape), positions.view(batch.tokens.shape), attend)
            labelled = hidden.flatten(0, 1).index_select(0, rows)  # only these rows need the head
            return self.cross_entropy(self.model.lm_head, labelled, targets, scale)

    def release(self) -> None:
        """Frees any memory that is kept between calls."""


@torch.no_grad()
def summed_loss(
    criterion: nn.Module, parallel: DataParallel, split: Split, layout: Layout, stop: Callable[[], bool] = lambda: False
) -> tuple[float, int]:
    """The loss of every label of the split, summed over all ranks, and the count of those labels."""
    total, labels = torch.zeros((), device=parallel.device.where), 0
    for start in range(0, len(split), 1024):
        update = replace(layout, share_prefixes=True).make_update(split, range(start, min(start + 1024, len(split))))
        labels += update.labels
        for batch in update.batches:
            if parallel.device.any(stop()):
                raise Abandoned
            total += criterion(batch)
    return parallel.sum(total).item(), labels
