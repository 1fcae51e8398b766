"""The residual addition, LayerNorm or RMSNorm, and the cast to the compute dtype, in one kernel each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fast.layers import for_autograd, gradient_sum
from model import Norm

ROWS_A_PROGRAM = 8  # in the backward pass, where each program ends by adding to the weights' gradients


@triton.jit
def normalise(
    x: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, CENTRED: tl.constexpr, EPS: tl.constexpr
) -> tl.tuple:
    if CENTRED:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(x * x) / WIDTH + EPS)
    return x * inverse_deviation, inverse_deviation


@triton.jit
def forward_kernel(
    Stream: tl.tensor, Branch: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Sum: tl.tensor, Out: tl.tensor,
    WIDTH: tl.constexpr, CENTRED: tl.constexpr, EPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(Stream + at, inside, 0.0) + tl.load(Branch + at, inside, 0.0)
    tl.store(Sum + at, x, inside)
    out = normalise(x, inside, WIDTH, CENTRED, EPS)[0] * tl.load(Weight + columns, inside)
    if Bias is not None:
        out += tl.load(Bias + columns, inside)
    tl.store(Out + at, out, inside)


@triton.jit(do_not_specialize=["rows"])
def backward_kernel(
    Sum: tl.tensor, Weight: tl.tensor, dSum: tl.tensor, dOut: tl.tensor,
    dStream: tl.tensor, dBranch: tl.tensor, dWeight: tl.tensor, dBias: tl.tensor, rows: int,
    WIDTH: tl.constexpr, CENTRED: tl.constexpr, EPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    weight = tl.load(Weight + columns, inside, 0.0)
    d_weight, d_bias = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.cast(row, tl.int64) * WIDTH + columns
        d_out, d_sum = tl.load(dOut + at, inside, 0.0).to(tl.float32), tl.load(dSum + at, inside, 0.0)
        normal, inverse_deviation = normalise(tl.load(Sum + at, inside, 0.0), inside, WIDTH, CENTRED, EPS)
        d_weight += d_out * normal
        d_bias += d_out
        d_normal = d_out * weight
        dx = d_normal - normal * (tl.sum(d_normal * normal) / WIDTH)
        if CENTRED:
            dx -= tl.sum(d_normal) / WIDTH
        dx = dx * inverse_deviation + d_sum
        tl.store(dStream + at, dx, inside)
        tl.store(dBranch + at, dx, inside)
    if dWeight is not None:
        tl.atomic_add(dWeight + columns, d_weight, inside, sem="relaxed")
    if dBias is not None:
        tl.atomic_add(dBias + columns, d_bias, inside, sem="relaxed")


def settings_of(norm: Norm, width: int) -> dict[str, Any]:
    block = triton.next_power_of_2(width)
    return {
        "WIDTH": width,
        "CENTRED": norm.centred,
        "EPS": norm.eps,
        "BLOCK": block,
        "num_warps": 4 if block <= 2048 else 8,
    }


class AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stream: Tensor, branch: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm) -> Any:
        total, out = torch.empty_like(stream), torch.empty_like(branch)
        ctx.settings, ctx.parameters = settings_of(norm, len(weight)), (weight, bias)
        forward_kernel[(stream.numel() // len(weight),)](stream, branch, weight, bias, total, out, **ctx.settings)
        ctx.save_for_backward(total)
        return total, out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (total,), (d_total, d_out) = ctx.saved_tensors, (gradient.contiguous() for gradient in gradients)
        d_stream, d_branch, rows = torch.empty_like(total), torch.empty_like(d_out), total.numel() // total.size(-1)
        sums = [gradient_sum(p) if p is not None and p.requires_grad else None for p in ctx.parameters]
        backward_kernel[(triton.cdiv(rows, ROWS_A_PROGRAM),)](
            total, ctx.parameters[0], d_total, d_out, d_stream, d_branch, *sums, rows, **ctx.settings
        )
        return d_stream, d_branch, *map(for_autograd, ctx.parameters, sums), None


def add_and_norm(norm: Norm, dtype: torch.dtype, stream: Tensor, branch: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The twin of Norm.forward."""
    branch = torch.zeros_like(stream, dtype=dtype) if branch is None else branch
    return AddAndNorm.apply(stream.float().contiguous(), branch.contiguous(), norm.weight, norm.bias, norm)
