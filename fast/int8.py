"""A linear layer whose three products in training are int8, on a CPU. Weights and their gradients stay float32.

Each factor is rounded to int8 with one scale for each row or column that its product does not sum over.
"""

import copy
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fast.compiled import compiled
from fast.layers import CachedLinear, on_rows
from model import GPT
from pretrained.quantize import Linear4bit, bitsandbytes

TINY = 1e-30
HAS_AVX512_VNNI = getattr(torch.cpu, "_is_vnni_supported", bool)()
# AVX2 adds each pair of products in 16 bits, with one factor shifted to be unsigned: 2 * 180 * 90 just fits.
LARGEST = 127 if HAS_AVX512_VNNI else 90


def quantize(x: Tensor, factor: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """x * factor as int8 times a scale, which is the same all along `dim`."""
    scale = (x * factor).abs().amax(dim, keepdim=True).clamp(min=TINY) / LARGEST
    return (x * factor * (1 / scale)).round().to(torch.int8), scale


def rescale(sums: Tensor, row_scale: Tensor, column_scale: Tensor, bias: Tensor | None) -> Tensor:
    y = sums * row_scale * column_scale
    y = y if bias is None else y + bias
    return sums.copy_(y) if sums.is_floating_point() else y


def to_onednn(x: Tensor) -> Tensor:
    """oneDNN transposes bytes five times as fast as torch does."""
    return x.to_mkldnn() if x.is_contiguous() else torch._mkldnn_transpose(x.T.to_mkldnn(), 0, 1)


def integer_product(a8: Tensor, b8: Tensor) -> Tensor:
    if HAS_AVX512_VNNI:  # without it, torch._int_mm is a plain loop
        return torch._int_mm(a8, b8)
    a8 = a8 if a8.is_contiguous() else to_onednn(a8).to_dense()
    unsigned = a8.view(torch.uint8) + LARGEST  # oneDNN takes the shift out again
    b_scale, b_shift = torch.ones(1), torch.zeros(1, dtype=torch.int64)
    plain_output: tuple = None, 1.0, 0, torch.float32, "none", [], ""  # no bias, scale, shift or activation
    return torch.ops.onednn.qlinear_pointwise(unsigned, 1.0, LARGEST, to_onednn(b8), b_scale, b_shift, *plain_output)


def product(a8: Tensor, b8: Tensor, dtype: torch.dtype, *scales_and_bias: Tensor | None) -> Tensor:
    sums = integer_product(a8, b8)
    # Lowered apart, since compiled code is three times as slow from int32 to bfloat16.
    return compiled(rescale)(sums if dtype == torch.float32 else sums.to(dtype), *scales_and_bias)


class Rounded(NamedTuple):
    """x and a weight in int8. The gradients reuse them, so they are those of the output that was computed."""

    x8: Tensor  # (tokens, in)
    x_scale: Tensor  # (tokens, 1)
    w8: Tensor  # (out, in)
    w_scale: Tensor  # (1, out)
    balance: Tensor  # (1, in): x was divided by it, and the weight multiplied

    def output(self, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
        return product(self.x8, self.w8.T, dtype, self.x_scale, self.w_scale, bias)

    def input_gradient(self, dy: Tensor) -> Tensor:
        dy8, scale = compiled(quantize)(dy, self.w_scale, 1)
        return product(dy8, self.w8, dy.dtype, scale, 1 / self.balance, None)

    def weight_gradient(self, dy: Tensor) -> Tensor:
        dy8, scale = compiled(quantize)(dy, self.x_scale, 0)
        return product(dy8.T, self.x8, torch.float32, scale.view(-1, 1).detach(), self.balance, None)


def round_both(x: Tensor, weight: Tensor) -> Rounded:
    """A few input features are far larger than the rest. As in SmoothQuant, the weight takes over half of that."""
    x_peaks, weight_peaks = (each.abs().amax(0, keepdim=True).float().clamp(min=1e-5) for each in (x, weight))
    balance = (x_peaks / weight_peaks).sqrt()
    w8, w_scale = quantize(weight, balance, 1)
    return Rounded(*quantize(x, 1 / balance, 1), w8, w_scale.view(1, -1), balance)


class Int8Function(torch.autograd.Function):
    """Given `unpack`, the backward pass rounds the weight again: keeping it would triple a 4-bit base's memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, unpack: Callable | None) -> Tensor:
        rounded = compiled(round_both)(x.detach(), weight.detach())
        x8, x_scale, w8, w_scale, balance = rounded
        ctx.save_for_backward(
            x8 if ctx.needs_input_grad[1] else None, x_scale, None if unpack else w8, w_scale, balance
        )
        ctx.unpack = unpack
        return rounded.output(x.dtype, None if bias is None else bias.detach())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        dy, rounded = gradients[0].contiguous().detach(), Rounded(*ctx.saved_tensors)
        needs_dx, needs_d_weight, needs_d_bias, _ = ctx.needs_input_grad
        if needs_dx and ctx.unpack:
            rounded = rounded._replace(w8=compiled(quantize)(ctx.unpack(), rounded.balance, 1)[0])
        dx = rounded.input_gradient(dy) if needs_dx else None
        d_weight = rounded.weight_gradient(dy) if needs_d_weight else None
        return dx, d_weight, dy.sum(dim=0) if needs_d_bias else None, None


def is_exact(layer: nn.Module, x: Tensor) -> bool:
    """Validation and generation take the exact products. So does a single row, which would be compiled anew."""
    return not layer.training or x.numel() == x.size(-1)


class Int8Linear(CachedLinear):
    def forward(self, x: Tensor) -> Tensor:
        if is_exact(self, x):
            return super().forward(x)
        return on_rows(Int8Function.apply, x.to(self.copy.dtype), self.weight, self.bias, None)


class Int8Linear4bit(Linear4bit):
    def unpack(self) -> Tensor:
        return bitsandbytes().functional.dequantize_4bit(self.weight, self.state).detach()

    def forward(self, x: Tensor) -> Tensor:
        if is_exact(self, x):
            return super().forward(x)
        return on_rows(Int8Function.apply, x.to(self.state.dtype), self.unpack(), self.bias, self.unpack)


def layers_in(blocks: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in blocks.named_modules() if type(layer) in (nn.Linear, Linear4bit)}


def twin_of(layer: Any, dtype: torch.dtype) -> nn.Module:
    if isinstance(layer, nn.Linear):
        return Int8Linear(layer, dtype)
    twin = copy.copy(layer)
    twin.__class__ = Int8Linear4bit
    return twin


def has_int8_instructions() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def products_gain(dtype: torch.dtype) -> float:
    """How many times as quick int8 products are as exact ones. CPUs with the same instructions differ in it."""
    x, weight = torch.ones(1024, 768), torch.ones(1536, 768)
    exact = partial(torch.mm, x.to(dtype), weight.to(dtype).T)
    rounded = partial(integer_product, x.to(torch.int8), weight.to(torch.int8).T)
    rounds = [[timeit.timeit(work, number=1) for work in (exact, rounded)] for _ in range(10)]
    exact_seconds, int8_seconds = map(min, zip(*rounds, strict=True))  # the rounds that other programs disturbed least
    return exact_seconds / int8_seconds


def use_int8(model: GPT, dtype: torch.dtype) -> None:
    for name, layer in layers_in(model.transformer.h).items():
        model.transformer.h.set_submodule(name, twin_of(layer, dtype))
