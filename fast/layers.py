"""Linear and embedding layers that write their gradients straight into `.grad`, with no tensor in between."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fast.emulated import is_emulated, mm
from loss import CentredHead, head_centre
from model import GPT
from util import round_up


def add_weight_gradient(weight: Tensor, dy: Tensor, x: Tensor) -> None:
    """weight.grad += dy.T @ x, in float32. An update's first micro-batch overwrites, so nothing is ever zeroed."""
    is_first = weight.grad is None
    grad = weight.grad = torch.empty_like(weight) if weight.grad is None else weight.grad
    if x.dtype == grad.dtype:
        grad.addmm_(dy.T, x, beta=0 if is_first else 1)
    elif grad.is_cuda and torch.__version__ >= "2.10":  # only there can one call add half-precision factors
        torch.addmm(grad, dy.T, x, beta=0 if is_first else 1, out_dtype=grad.dtype, out=grad)
    else:
        rows = max(1, 2**22 // grad.size(1))  # at a time, so that the product stays in the cache
        for its_grad, its_dy in zip(grad.split(rows), dy.T.split(rows), strict=True):
            (its_grad.copy_ if is_first else its_grad.add_)(mm(its_dy, x))


def fill_working_copy(working: Tensor, weight: Tensor, centred: bool) -> Tensor:
    weight = weight.detach()
    if not centred:
        working[: len(weight)] = weight
        return working
    centre, rows = head_centre(weight), 1024 if weight.is_cpu else len(weight)  # what stays in a CPU's cache
    for its_weight, its_working in zip(weight.split(rows), working[: len(weight)].split(rows), strict=True):
        torch.sub(its_weight, centre, out=its_working)
    return working


def working_copy(layer: Any, dtype: torch.dtype) -> Tensor:
    """A layer's weight as its products need it. There may be rows of zeros at the end."""
    if isinstance(layer, CachedLinear):
        return layer.working()
    if layer.weight.dtype == dtype:
        return layer.weight.detach()
    rows, width = layer.weight.shape
    working = layer.weight.new_zeros(round_up(rows, 8), width, dtype=dtype)  # cuBLAS is slow on odd sizes
    return fill_working_copy(working, layer.weight, isinstance(layer, CentredHead))


def on_rows(function: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    """Applies a function of a matrix to x (..., width)."""
    y = function(x.flatten(0, -2), *arguments)
    return y if x.dim() == 2 else y.unflatten(0, x.shape[:-1])


class CachedLinear(nn.Module):
    """The twin of nn.Linear and CentredHead. It keeps the half-precision weight that autocast makes in every pass."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias, self.centred = layer.weight, layer.bias, isinstance(layer, CentredHead)
        self.copy, self.version = working_copy(layer, dtype), layer.weight._version

    def working(self) -> Tensor:
        """Refreshed in place, where a CUDA graph expects it, whenever the weight has been written to."""
        if self.version != self.weight._version and self.copy.dtype != self.weight.dtype:
            fill_working_copy(self.copy, self.weight, self.centred)
            self.version = self.weight._version
        return self.copy

    def forward(self, x: Tensor) -> Tensor:
        return on_rows(LinearFunction.apply, x, self.weight, self.bias, self.working()[: len(self.weight)])

    def extra_repr(self) -> str:
        return f"in_features={self.weight.size(1)}, out_features={len(self.weight)}"


class LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, working: Tensor) -> Tensor:
        x = x.to(working.dtype)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        ctx.weight, ctx.working = weight, working
        return mm(x, working.T, bias=None if bias is None else bias.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x,), dy = ctx.saved_tensors, gradients[0]
        if ctx.needs_input_grad[1]:
            add_weight_gradient(ctx.weight, dy, x)
        return mm(dy, ctx.working), None, dy.sum(dim=0) if ctx.needs_input_grad[2] else None, None


class DirectEmbedding(nn.Embedding):
    """Adds to the rows that were looked up, where torch would make a gradient as large as the table."""

    def forward(self, input: Tensor) -> Tensor:
        return EmbeddingFunction.apply(input, self.weight)


class EmbeddingFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, idx: Tensor, weight: Tensor) -> Tensor:
        ctx.idx, ctx.weight = idx, weight
        return F.embedding(idx, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None]:
        if ctx.weight.grad is None:
            ctx.weight.grad = torch.zeros_like(ctx.weight)
        ctx.weight.grad.index_add_(0, ctx.idx.flatten(), gradients[0].flatten(0, -2))
        return None, None


def gains_from_caching(layer: nn.Linear, dtype: torch.dtype) -> bool:
    """Any other frozen layer already has its weight in the dtype, and gains only where products are emulated."""
    return layer.weight.requires_grad or isinstance(layer, CentredHead) or is_emulated(layer.weight.device, dtype)


def cache_weights(model: GPT, dtype: torch.dtype, optimizer: torch.optim.Optimizer | None = None) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and gains_from_caching(module, dtype):
            model.set_submodule(name, CachedLinear(module, dtype))
        elif type(module) is nn.Embedding and module.weight.requires_grad:
            module.__class__ = DirectEmbedding
    if optimizer:  # torch's fused AdamW does not count its step as a write
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer.register_step_post_hook(lambda *_: torch.autograd.graph.increment_version(trained))
