"""Linear and embedding layers that add their gradients straight into the float32 sums, with no tensor in between."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from device import add_product


def working(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.working if hasattr(weight, "working") else weight.detach().to(dtype)


def gradient_sum(weight: Tensor) -> Tensor:
    """Where to add a weight's gradient: the optimizer's own sum if it keeps one, else new zeros for autograd."""
    if hasattr(weight, "working") and weight.grad is not None:
        return weight.grad
    return torch.zeros_like(weight, dtype=torch.float32)


def for_autograd(weight: Tensor, total: Tensor | None) -> Tensor | None:
    return None if hasattr(weight, "working") else total


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any) -> Tensor:
        x = x.to(weight.working.dtype)
        ctx.save_for_backward(x)
        ctx.weight, ctx.bias = weight, bias
        return F.linear(x, weight.working, None if bias is None else bias.working)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (x,), dy = ctx.saved_tensors, gradients[0].flatten(0, -2)
        add_product(ctx.weight.grad, dy.T, x.flatten(0, -2))
        if ctx.bias is not None:
            ctx.bias.grad += dy.sum(dim=0)
        return (dy @ ctx.weight.working).view_as(x), None, None


class Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, idx: Tensor, weight: Tensor) -> Tensor:
        ctx.idx, ctx.weight = idx, weight
        return F.embedding(idx, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None]:
        ctx.weight.grad.index_add_(0, ctx.idx.flatten(), gradients[0].flatten(0, -2))
        return None, None


def linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return Linear.apply(x, layer.weight, layer.bias)


def embedding(layer: nn.Embedding, idx: Tensor) -> Tensor:
    return Embedding.apply(idx, layer.weight)
