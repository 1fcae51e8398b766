"""Flash attention over a packed batch.

A block of queries visits only the key blocks that hold its ancestors. A block of keys visits the run of queries up to
its greatest `end`. Each program owns what it writes, so there are no atomics and the result is repeatable.
LSE is the logsumexp of each query's scores.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from loss import MaskedAttention
from model import Attend

BLOCK = 64  # a batch's size must be a multiple of it
HEAD_SIZES = (16, 32, 64, 128)
LOG2_E = tl.constexpr(1.4426950408889634)  # exp2 is one instruction, so scores are kept in base 2


@triton.jit
def tile(x: tl.tensor, stride: int, rows: tl.tensor, head: int, SIZE: tl.constexpr) -> tl.tensor:
    """Pointers to one head of some rows of x (N, heads, SIZE)."""
    return x + rows[:, None] * stride + head * SIZE + tl.arange(0, SIZE)[None, :]


@triton.jit
def is_visible(
    queries: tl.tensor, keys: tl.tensor, end: tl.tensor, positions: tl.tensor, WINDOW: tl.constexpr
) -> tl.tensor:
    """The twin of loss.packed_mask. One of `queries` and `keys` is a column, and the other a row."""
    visible = (keys <= queries) & (queries < tl.load(end + keys))
    if WINDOW is not None:
        visible = visible & (tl.load(positions + keys) > tl.load(positions + queries) - WINDOW)
    return visible


@triton.jit
def forward_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, LSE: tl.tensor,
    end: tl.tensor, positions: tl.tensor, visits: tl.tensor, q_stride: int, k_stride: int, v_stride: int,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr, BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    head, block, blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    queries = block * BLOCK + tl.arange(0, BLOCK)
    q = tl.load(tile(Q, q_stride, queries, head, SIZE))
    peak, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    mixed = tl.zeros([BLOCK, SIZE], tl.float32)
    visits += block * (blocks + 1)
    for visit in range(tl.load(visits)):
        keys = tl.load(visits + 1 + visit) * BLOCK + tl.arange(0, BLOCK)
        k = tl.load(tile(K, k_stride, keys, head // GROUP, SIZE))
        v = tl.load(tile(V, v_stride, keys, head // GROUP, SIZE))
        visible = is_visible(queries[:, None], keys[None, :], end, positions, WINDOW)
        score = tl.where(visible, tl.dot(q, tl.trans(k)) * (SCALE * LOG2_E), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1))
        probs, shrink = tl.exp2(score - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(probs, 1)
        mixed = tl.dot(probs.to(v.dtype), v, mixed * shrink[:, None])
        peak = new_peak
    tl.store(tile(Out, HEADS * SIZE, queries, head, SIZE), mixed / total[:, None])
    tl.store(LSE + head * blocks * BLOCK + queries, peak + tl.log2(total))


@triton.jit
def query_gradient_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, LSE: tl.tensor,
    dOut: tl.tensor, dQ: tl.tensor, Delta: tl.tensor,
    end: tl.tensor, positions: tl.tensor, visits: tl.tensor, q_stride: int, k_stride: int, v_stride: int,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr, BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    head, block, blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    queries = block * BLOCK + tl.arange(0, BLOCK)
    q = tl.load(tile(Q, q_stride, queries, head, SIZE))
    d_out = tl.load(tile(dOut, HEADS * SIZE, queries, head, SIZE))
    delta = tl.sum(d_out.to(tl.float32) * tl.load(tile(Out, HEADS * SIZE, queries, head, SIZE)).to(tl.float32), 1)
    tl.store(Delta + head * blocks * BLOCK + queries, delta)  # the softmax's own term, which the keys need too
    lse = tl.load(LSE + head * blocks * BLOCK + queries)
    dq = tl.zeros([BLOCK, SIZE], tl.float32)
    visits += block * (blocks + 1)
    for visit in range(tl.load(visits)):
        keys = tl.load(visits + 1 + visit) * BLOCK + tl.arange(0, BLOCK)
        k = tl.load(tile(K, k_stride, keys, head // GROUP, SIZE))
        v = tl.load(tile(V, v_stride, keys, head // GROUP, SIZE))
        visible = is_visible(queries[:, None], keys[None, :], end, positions, WINDOW)
        probs = tl.where(visible, tl.exp2(tl.dot(q, tl.trans(k)) * (SCALE * LOG2_E) - lse[:, None]), 0.0)
        d_score = probs * (tl.dot(d_out, tl.trans(v)) - delta[:, None])
        dq = tl.dot(d_score.to(k.dtype), k, dq)
    tl.store(tile(dQ, HEADS * SIZE, queries, head, SIZE), dq * SCALE)


@triton.jit
def key_gradient_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, LSE: tl.tensor,
    dOut: tl.tensor, dK: tl.tensor, dV: tl.tensor, Delta: tl.tensor,
    end: tl.tensor, positions: tl.tensor, q_stride: int, k_stride: int, v_stride: int,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr, BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """Works on transposed scores, (keys, queries). Writes one dK and dV for each query head."""
    head, block, blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    keys = block * BLOCK + tl.arange(0, BLOCK)
    k = tl.load(tile(K, k_stride, keys, head // GROUP, SIZE))
    v = tl.load(tile(V, v_stride, keys, head // GROUP, SIZE))
    dk, dv = tl.zeros([BLOCK, SIZE], tl.float32), tl.zeros([BLOCK, SIZE], tl.float32)
    for query_block in range(block, tl.cdiv(tl.max(tl.load(end + keys)), BLOCK)):
        queries = query_block * BLOCK + tl.arange(0, BLOCK)
        q = tl.load(tile(Q, q_stride, queries, head, SIZE))
        d_out = tl.load(tile(dOut, HEADS * SIZE, queries, head, SIZE))
        lse = tl.load(LSE + head * blocks * BLOCK + queries)
        delta = tl.load(Delta + head * blocks * BLOCK + queries)
        visible = is_visible(queries[None, :], keys[:, None], end, positions, WINDOW)
        probs = tl.where(visible, tl.exp2(tl.dot(k, tl.trans(q)) * (SCALE * LOG2_E) - lse[None, :]), 0.0)
        d_score = probs * (tl.dot(v, tl.trans(d_out)) - delta[None, :])
        dv = tl.dot(probs.to(q.dtype), d_out, dv)
        dk = tl.dot(d_score.to(q.dtype), q, dk)
    tl.store(tile(dK, HEADS * SIZE, keys, head, SIZE), dk * SCALE)
    tl.store(tile(dV, HEADS * SIZE, keys, head, SIZE), dv)


def layout_of(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> tuple[float | None, ...]:
    """The arguments that every kernel ends with."""
    _, _, heads, size = q.shape
    return q.stride(1), k.stride(1), v.stride(1), heads, heads // k.size(2), size, size**-0.5, BLOCK, window


class TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, window: int | None, *tree: Tensor) -> Tensor:
        """`tree` is end, positions and visits."""
        out, lse = q.new_empty(q.shape), q.new_empty(q.size(2), q.size(1), dtype=torch.float32)
        ctx.grid, ctx.window = (q.size(2), q.size(1) // BLOCK), window
        forward_kernel[ctx.grid](q, k, v, out, lse, *tree, *layout_of(q, k, v, window), num_stages=2)
        ctx.save_for_backward(q, k, v, out, lse, *tree)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *tree = ctx.saved_tensors
        d_out, delta = gradients[0].contiguous(), torch.empty_like(lse)
        dq, dk, dv = (torch.empty_like(out) for _ in range(3))
        layout = layout_of(q, k, v, ctx.window)
        stages = 3 if q.size(3) <= 64 else 2  # what fits the shared memory of consumer cards
        query_gradient_kernel[ctx.grid](q, k, v, out, lse, d_out, dq, delta, *tree, *layout, num_stages=2)
        key_gradient_kernel[ctx.grid](q, k, v, lse, d_out, dk, dv, delta, *tree[:2], *layout, num_stages=stages)
        if k.size(2) < q.size(2):
            dk, dv = (x.unflatten(2, (k.size(2), -1)).sum(3) for x in (dk, dv))
        return dq, dk, dv, None, None, None, None


class TritonAttention(MaskedAttention):
    multiple = BLOCK

    def forward(self, positions: Tensor, end: Tensor) -> Attend:
        positions, end = positions.int(), end.int()
        reach = end.view(-1, BLOCK).amax(dim=1)
        block = torch.arange(len(reach), device=end.device)
        needed = (block <= block[:, None]) & (reach > block[:, None] * BLOCK)  # (query blocks, key blocks)
        needed_first = needed.int().argsort(dim=1, descending=True, stable=True)
        visits = torch.cat([needed.sum(dim=1, keepdim=True), needed_first], dim=1).int()  # a count, then the blocks
        return lambda q, k, v, layer: TreeAttention.apply(q, k, v, layer.window, end, positions, visits)
