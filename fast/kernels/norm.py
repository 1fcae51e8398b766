"""LayerNorm or RMSNorm, and the cast to the compute dtype, in one kernel each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fast.compiled import compute_dtype
from model import Norm

ROWS_A_PROGRAM = 8  # in the backward pass, where each program ends by adding to the weights' gradients


@triton.jit
def normalise(
    x: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, CENTRED: tl.constexpr, EPS: tl.constexpr
) -> tl.tuple:
    if CENTRED:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    rstd = tl.rsqrt(tl.sum(x * x) / WIDTH + EPS)
    return x * rstd, rstd


@triton.jit
def forward_kernel(
    X: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Out: tl.tensor,
    WIDTH: tl.constexpr, CENTRED: tl.constexpr, EPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(X + at, inside, 0.0).to(tl.float32)
    out = normalise(x, inside, WIDTH, CENTRED, EPS)[0] * tl.load(Weight + columns, inside)
    if Bias is not None:
        out += tl.load(Bias + columns, inside)
    tl.store(Out + at, out, inside)


@triton.jit(do_not_specialize=["rows"])
def backward_kernel(
    X: tl.tensor, Weight: tl.tensor, dOut: tl.tensor, dX: tl.tensor, dWeight: tl.tensor, dBias: tl.tensor, rows: int,
    WIDTH: tl.constexpr, CENTRED: tl.constexpr, EPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    weight = tl.load(Weight + columns, inside, 0.0)
    d_weight, d_bias = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.cast(row, tl.int64) * WIDTH + columns
        x, d_out = tl.load(X + at, inside, 0.0).to(tl.float32), tl.load(dOut + at, inside, 0.0).to(tl.float32)
        normal, rstd = normalise(x, inside, WIDTH, CENTRED, EPS)
        d_weight += d_out * normal
        d_bias += d_out
        d_normal = d_out * weight
        dx = d_normal - normal * (tl.sum(d_normal * normal) / WIDTH)
        if CENTRED:
            dx -= tl.sum(d_normal) / WIDTH
        tl.store(dX + at, dx * rstd, inside)
    if dWeight is not None:
        tl.atomic_add(dWeight + columns, d_weight, inside, sem="relaxed")
    if dBias is not None:
        tl.atomic_add(dBias + columns, d_bias, inside, sem="relaxed")


def settings_of(norm: Norm, width: int) -> dict[str, Any]:
    block = triton.next_power_of_2(width)
    return {
        "WIDTH": width,
        "CENTRED": norm.kind == "layer",
        "EPS": norm.eps,
        "BLOCK": block,
        "num_warps": 4 if block <= 2048 else 8,
    }


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, settings: dict[str, Any]) -> Tensor:
        out = torch.empty_like(x, dtype=compute_dtype(x))
        forward_kernel[(x.numel() // len(weight),)](x, weight, bias, out, **settings)
        ctx.save_for_backward(x, weight)
        ctx.settings = settings
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dx, rows = torch.empty_like(x), x.numel() // len(weight)
        sums = [torch.zeros_like(weight) if needed else None for needed in ctx.needs_input_grad[1:3]]
        grid = (triton.cdiv(rows, ROWS_A_PROGRAM),)
        backward_kernel[grid](x, weight, gradients[0].contiguous(), dx, *sums, rows, **ctx.settings)
        return dx, *sums, None


class FusedNorm(Norm):
    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        return Normalise.apply(x.contiguous(), self.weight.float(), bias, settings_of(self, x.size(-1)))
