"""GELU, SwiGLU or GeGLU, in one kernel each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from model import Activation

BLOCK = 1024


@triton.jit
def gate_and_slope(x: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """Each activation is x * gate(x). Returns the gate and its derivative."""
    if KIND == "gelu":
        gate, slope = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476), 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif KIND == "gelu_tanh" or KIND == "geglu":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        gate = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        slope = gate * (1 - gate) * 1.5957691216057308 * (1 + 0.134145 * x * x)
    else:
        gate = tl.sigmoid(x)
        slope = gate * (1 - gate)
    return gate, slope


@triton.jit
def activation_kernel(
    X: tl.tensor, Out: tl.tensor, dOut: tl.tensor,
    WIDTH: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Without dOut, writes the activation to Out. With it, writes X's gradient."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, at_out = columns < WIDTH, row * WIDTH + columns
    at = at_out + row * WIDTH if GATED else at_out  # a gated row is the gate's half, then the other
    x = tl.load(X + at, inside).to(tl.float32)
    up = tl.load(X + at + WIDTH, inside).to(tl.float32) if GATED else 1.0
    gate, slope = gate_and_slope(x, KIND)
    if dOut is None:
        tl.store(Out + at_out, x * gate * up, inside)
    else:
        d_out = tl.load(dOut + at_out, inside).to(tl.float32)
        tl.store(Out + at, d_out * up * (gate + x * slope), inside)
        if GATED:
            tl.store(Out + at + WIDTH, d_out * x * gate, inside)


class Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str) -> Tensor:
        gated = kind in ("swiglu", "geglu")
        width = x.size(-1) // 2 if gated else x.size(-1)
        out = x.new_empty(*x.shape[:-1], width)
        ctx.grid, ctx.settings = (out.numel() // width, triton.cdiv(width, BLOCK)), (width, kind, gated, BLOCK)
        activation_kernel[ctx.grid](x, out, None, *ctx.settings)
        ctx.save_for_backward(x)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        dx = torch.empty_like(x)
        activation_kernel[ctx.grid](x, dx, gradients[0].contiguous(), *ctx.settings)
        return dx, None


class FusedActivation(Activation):
    def forward(self, x: Tensor) -> Tensor:
        return Activate.apply(x.contiguous(), self.kind)
