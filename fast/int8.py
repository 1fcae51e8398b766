"""A linear layer whose three products in training are int8, on a CPU. Weights and their gradients stay float32.

Each factor is rounded to int8 with one scale for each row or column that its product does not sum over.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fast.compiled import compiled
from fast.layers import CachedLinear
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


def balance_of(x: Tensor, weight: Tensor) -> Tensor:
    """A few input features are far larger than the rest. As in SmoothQuant, the weight takes over half of that."""
    x_peaks, weight_peaks = (each.abs().amax(0, keepdim=True).float().clamp(min=1e-5) for each in (x, weight))
    return (x_peaks / weight_peaks).sqrt()


def rescale(sums: Tensor, row_scale: Tensor, column_scale: Tensor, bias: Tensor | None) -> Tensor:
    y = sums * row_scale * column_scale
    return (y if bias is None else y + bias).to(sums.dtype if sums.is_floating_point() else y.dtype)


def integer_product(a8: Tensor, b8: Tensor) -> Tensor:
    if HAS_AVX512_VNNI:  # without it, torch._int_mm is a plain loop
        return torch._int_mm(a8, b8)
    unsigned = (a8.view(torch.uint8) + LARGEST).contiguous()  # oneDNN takes the shift out again
    b_scale, b_shift = torch.ones(1), torch.zeros(1, dtype=torch.int64)
    plain_output: tuple = None, 1.0, 0, torch.float32, "none", [], ""  # no bias, scale, shift or activation
    return torch.ops.onednn.qlinear_pointwise(unsigned, 1.0, LARGEST, b8.to_mkldnn(), b_scale, b_shift, *plain_output)


def product(a8: Tensor, b8: Tensor, dtype: torch.dtype, *scales_and_bias: Tensor | None) -> Tensor:
    sums = integer_product(a8, b8)
    # Lowered apart, since compiled code is three times as slow from int32 to bfloat16.
    return compiled(rescale)(sums if dtype == torch.float32 else sums.to(dtype), *scales_and_bias)


class Int8Function(torch.autograd.Function):
    """The backward pass reuses the rounded x and weight, so it is the gradient of what the forward pass computed.

    Given `unpack`, it rounds the weight again, since keeping it would triple the memory of a 4-bit base."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, unpack: Callable | None) -> Tensor:
        x, weight, bias = x.detach(), weight.detach(), None if bias is None else bias.detach()
        balance = compiled(balance_of)(x, weight)  # (1, in)
        x8, x_scale = compiled(quantize)(x, 1 / balance, 1)  # (tokens, in), (tokens, 1)
        w8, w_scale = compiled(quantize)(weight, balance, 1)  # (out, in), (out, 1)
        w_scale = w_scale.view(1, -1).detach()
        ctx.save_for_backward(
            x8 if ctx.needs_input_grad[1] else None, x_scale, None if unpack else w8, w_scale, balance
        )
        ctx.unpack = unpack
        return product(x8, w8.T, x.dtype, x_scale, w_scale, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        dy, (x8, x_scale, w8, w_scale, balance) = gradients[0].contiguous().detach(), ctx.saved_tensors
        dx = d_weight = None
        if ctx.needs_input_grad[0]:
            w8 = compiled(quantize)(ctx.unpack(), balance, 1)[0] if ctx.unpack else w8
            dy8, scale = compiled(quantize)(dy, w_scale, 1)
            dx = product(dy8, w8, dy.dtype, scale, 1 / balance, None)
        if ctx.needs_input_grad[1]:
            dy8, scale = compiled(quantize)(dy, x_scale, 0)
            d_weight = product(dy8.T, x8, torch.float32, scale.view(-1, 1).detach(), balance, None)
        return dx, d_weight, dy.sum(dim=0) if ctx.needs_input_grad[2] else None, None


def int8_linear(x: Tensor, weight: Tensor, bias: Tensor | None, unpack: Callable | None = None) -> Tensor:
    y = Int8Function.apply(x.flatten(0, -2), weight, bias, unpack)
    return y if x.dim() == 2 else y.unflatten(0, x.shape[:-1])


def is_exact(layer: nn.Module, x: Tensor) -> bool:
    """Validation and generation take the exact products. So does a single row, which would be compiled anew."""
    return not layer.training or x.numel() == x.size(-1)


class Int8Linear(CachedLinear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if is_exact(self, x) else int8_linear(x.to(self.copy.dtype), self.weight, self.bias)


class Int8Linear4bit(Linear4bit):
    def unpack(self) -> Tensor:
        return bitsandbytes().functional.dequantize_4bit(self.weight, self.state).detach()

    def forward(self, x: Tensor) -> Tensor:
        if is_exact(self, x):
            return super().forward(x)
        return int8_linear(x.to(self.state.dtype), self.unpack(), self.bias, self.unpack)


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


def use_int8(model: GPT, dtype: torch.dtype) -> None:
    for name, layer in layers_in(model.transformer.h).items():
        model.transformer.h.set_submodule(name, twin_of(layer, dtype))
