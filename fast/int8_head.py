"""The head and its loss with int8 products, on a CPU.

A few tokens of the vocabulary hold nearly all the probability, and a scale that fits them would round the rest to zero.
So their rows of the head take exact products, and only the long tail takes int8.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fast.compiled import compiled
from fast.head import MOST_ROWS, ChunkedCrossEntropy, WithGradients
from fast.int8 import Rounded, round_both
from loss import head_centre
from pretrained.lora import TrainedRows

EXACT_SHARE = 1 / 32  # of the vocabulary
LEAST_ROWS = 256  # fewer do not repay rounding the head


def round_centred(x: Tensor, weight: Tensor, centre: Tensor) -> Rounded:
    """The mean row changes no probability, and in GPT-2 it is most of every logit."""
    return round_both(x, weight - centre)


def nearness_to_the_top(logits: Tensor) -> Tensor:
    """(vocabulary,): the closest that each token comes to being a row's likeliest."""
    return (logits - logits.amax(1, keepdim=True)).amax(0)


class Int8CrossEntropy(ChunkedCrossEntropy):
    def forward(self, head: Any, hidden: Tensor, targets: Tensor, scale: Tensor) -> Tensor:
        if not torch.is_grad_enabled() or len(hidden) < LEAST_ROWS or isinstance(head, TrainedRows):
            return super().forward(head, hidden, targets, scale)
        count = math.ceil(len(hidden) / MOST_ROWS)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            chunks = zip(hidden.float().tensor_split(count), targets.tensor_split(count), strict=True)
            losses, dx = zip(*(self.chunk(head.weight, x.detach(), ids, scale) for x, ids in chunks), strict=True)
        return WithGradients.apply(scale * sum(losses), [torch.cat(dx), None], hidden, head.weight)

    def chunk(self, weight: Tensor, x: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss and the gradient of x. The weight's is added to its `.grad`."""
        centre = head_centre(weight).float()
        rounded = compiled(round_centred)(x, weight.detach(), centre)
        logits = rounded.output(torch.float32)  # (rows, vocabulary)
        likeliest = compiled(nearness_to_the_top)(logits).topk(int(EXACT_SHARE * len(weight))).indices
        exact = torch.cat([likeliest, targets.clamp(min=0)]).unique()
        exact_rows, columns = weight[exact] - centre, exact.expand(len(x), -1)
        loss = self.softmax_gradient(logits.scatter_(1, columns, x @ exact_rows.T), targets, scale)

        d_exact = logits.gather(1, columns)  # the logits are now their own gradient
        d_tail = logits.scatter_(1, columns, 0.0)
        if weight.requires_grad:
            d_weight = rounded.weight_gradient(d_tail).index_copy_(0, exact, d_exact.T @ x)
            weight.grad = d_weight if weight.grad is None else weight.grad.add_(d_weight)
        return loss, rounded.input_gradient(d_tail).addmm_(d_exact, exact_rows)
