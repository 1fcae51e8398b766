"""Rotary positions. The gradient of a rotation is the rotation back, so one kernel serves both ways."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from model import Rotate


@triton.jit
def rotate_kernel(
    X: tl.tensor, Cos: tl.tensor, Sin: tl.tensor, Out: tl.tensor, stride: int, direction: float,
    HEADS: tl.constexpr, HALF: tl.constexpr, HEADS_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, heads, pairs = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, HEADS_BLOCK)[:, None],
        tl.arange(0, HALF_BLOCK)[None, :],
    )
    cos = tl.load(Cos + row * HALF + pairs, pairs < HALF)
    sin = tl.load(Sin + row * HALF + pairs, pairs < HALF) * direction
    at, inside = heads * 2 * HALF + pairs, (heads < HEADS) & (pairs < HALF)
    a, b = tl.load(X + row * stride + at, inside), tl.load(X + row * stride + at + HALF, inside)
    tl.store(Out + row * HEADS * 2 * HALF + at, a * cos - b * sin, inside)
    tl.store(Out + row * HEADS * 2 * HALF + at + HALF, b * cos + a * sin, inside)


def turn(x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    out, rows, sizes = x.new_empty(x.shape), x.flatten(0, 1), (x.size(2), x.size(3) // 2)
    rotate_kernel[(len(rows),)](
        rows, cos, sin, out, rows.stride(0), direction, *sizes, *map(triton.next_power_of_2, sizes)
    )
    return out


class Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return turn(x, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.angles
        return turn(gradients[0].contiguous(), cos, sin, -1.0), None, None


class FusedRotate(Rotate):
    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if 2 * cos.size(-1) < x.size(-1):  # the kernel turns whole heads
            return super().forward(x, cos, sin)
        return Rotation.apply(x, cos.contiguous(), sin.contiguous())
