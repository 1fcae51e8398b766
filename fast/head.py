"""The head and its loss, a chunk of rows at a time. A chunk's logits turn into their own gradient, in place."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fast.emulated import mm
from fast.layers import add_weight_gradient, working_copy
from pretrained.lora import TrainedRows
from util import NO_LABEL, round_up

MOST_ROWS = 2048  # in a chunk; fewer would spend their time adding to the weight's gradient


class WithGradients(torch.autograd.Function):
    """Hands autograd the gradients that were worked out with the loss, one for each input."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor | None], *inputs: Tensor | None) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.saved_tensors


class ChunkedCrossEntropy(nn.Module):
    """The twin of loss.CrossEntropy."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, head: Any, hidden: Tensor, targets: Tensor, scale: Tensor) -> Tensor:
        table, change = (head.base, head.change()) if isinstance(head, TrainedRows) else (head, None)
        training, vocab_size = torch.is_grad_enabled(), len(table.weight)
        with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
            x, matrix = hidden.to(self.dtype), working_copy(table, self.dtype)
            chunks = math.ceil(len(x) / MOST_ROWS)
            rows = min(len(x), round_up(math.ceil(len(x) / chunks), 16))  # chunks of equal size
            buffer = x.new_empty(rows, round_up(vocab_size, 64))  # matrix units want aligned rows
            dx, d_change, losses = torch.empty_like(x), None if change is None else torch.zeros_like(change), []
            for its_x, its_targets, its_dx in zip(x.split(rows), targets.split(rows), dx.split(rows), strict=True):
                padded = mm(its_x, matrix.T, out=buffer[: len(its_x), : len(matrix)])
                logits = padded[:, :vocab_size]
                if change is not None:
                    logits[:, head.ids] += its_x @ change.T.to(self.dtype)
                losses.append(self.softmax_gradient(logits, its_targets, scale if training else None))
                if not training:
                    continue
                mm(padded, matrix, out=its_dx)
                if table.weight.requires_grad:
                    add_weight_gradient(table.weight, logits, its_x)
                if change is not None and d_change is not None:
                    its_dx += logits[:, head.ids] @ change.to(self.dtype)
                    d_change += logits[:, head.ids].T @ its_x
            loss = scale * torch.stack(losses).sum()
        # The weight is named, though its gradient is already in place, so that DDP's hook on it fires.
        return WithGradients.apply(loss, [dx, d_change, None], hidden, change, table.weight)

    def softmax_gradient(self, logits: Tensor, targets: Tensor, scale: Tensor | None) -> Tensor:
        """The summed loss. With a scale, overwrites the logits with the gradient of scale * loss."""
        most_logits = 2**20 if logits.is_cpu else 2**26  # in float32 at a time: what a CPU's cache holds
        losses, rows = [], min(len(logits), max(1, most_logits // logits.size(1)))
        scratch = logits.new_empty(2, rows, logits.size(1), dtype=torch.float32)  # new ones would fragment the heap
        for piece, its_targets in zip(logits.split(rows), targets[:, None].split(rows), strict=True):
            wide, probs = scratch[:, : len(piece)]
            torch.softmax(wide.copy_(piece), dim=1, out=probs)
            chosen, labelled = its_targets.clamp(min=0), its_targets != NO_LABEL
            # logsumexp is any logit less the log of its probability, and the greatest probability cannot underflow.
            logsumexp = wide.amax(1, keepdim=True) - probs.amax(1, keepdim=True).log()
            losses.append(((logsumexp - wide.gather(1, chosen)) * labelled).sum())
            if scale is not None:
                piece.copy_(probs.mul_(labelled * scale).scatter_add_(1, chosen, labelled * -scale))
        return torch.stack(losses).sum()
