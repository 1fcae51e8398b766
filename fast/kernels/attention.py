"""Flash attention over the packed layout, where query q sees key k when k <= q < end[k].

A block of queries visits only the key blocks that hold its ancestors. A block of keys visits the run of queries up to
its greatest `end`. Each program owns what it writes, so there are no atomics and the result is repeatable.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from data import Batch
from model import Attend

BLOCK = 64  # a batch's size must be a multiple of it
HEAD_SIZES = (16, 32, 64, 128)
LOG2_E = tl.constexpr(1.4426950408889634)  # exp2 is one instruction, so scores are kept in base 2


@triton.jit
def tile(x: tl.tensor, stride: int, rows: tl.tensor, head: int, SIZE: tl.constexpr) -> tl.tensor:
    """Pointers to one head of some rows of x (N, heads, SIZE)."""
    return x + rows[:, None] * stride + head * SIZE + tl.arange(0, SIZE)[None, :]


@triton.jit
def scores(
    q: tl.tensor, k: tl.tensor, queries: tl.tensor, keys: tl.tensor, end: tl.tensor, SCALE: tl.constexpr
) -> tl.tensor:
    visible = (keys[None, :] <= queries[:, None]) & (queries[:, None] < tl.load(end + keys)[None, :])
    return tl.where(visible, tl.dot(q, tl.trans(k)) * (SCALE * LOG2_E), -float("inf"))


@triton.jit
def forward_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, LogTotal: tl.tensor,
    end: tl.tensor, visits: tl.tensor, q_stride: int, k_stride: int, v_stride: int,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    head, block, blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    queries = block * BLOCK + tl.arange(0, BLOCK)
    q = tl.load(tile(Q, q_stride, queries, head, SIZE))
    peak, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    mixed = tl.zeros([BLOCK, SIZE], tl.float32)
    visits += block * (blocks + 1)
    for visit in range(tl.load(visits)):
        keys = tl.load(visits + 1 + visit) * BLOCK + tl.arange(0, BLOCK)
        score = scores(q, tl.load(tile(K, k_stride, keys, head // GROUP, SIZE)), queries, keys, end, SCALE)
        v = tl.load(tile(V, v_stride, keys, head // GROUP, SIZE))
        new_peak = tl.maximum(peak, tl.max(score, 1))
        share, shrink = tl.exp2(score - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(share, 1)
        mixed = tl.dot(share.to(v.dtype), v, mixed * shrink[:, None])
        peak = new_peak
    tl.store(tile(Out, HEADS * SIZE, queries, head, SIZE), mixed / total[:, None])
    tl.store(LogTotal + head * blocks * BLOCK + queries, peak + tl.log2(total))


@triton.jit
def query_gradient_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, LogTotal: tl.tensor,
    dOut: tl.tensor, dQ: tl.tensor, Delta: tl.tensor,
    end: tl.tensor, visits: tl.tensor, q_stride: int, k_stride: int, v_stride: int,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    head, block, blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    queries = block * BLOCK + tl.arange(0, BLOCK)
    q = tl.load(tile(Q, q_stride, queries, head, SIZE))
    d_out = tl.load(tile(dOut, HEADS * SIZE, queries, head, SIZE))
    delta = tl.sum(d_out.to(tl.float32) * tl.load(tile(Out, HEADS * SIZE, queries, head, SIZE)).to(tl.float32), 1)
    tl.store(Delta + head * blocks * BLOCK + queries, delta)  # the softmax's own term, which the keys need too
    log_total = tl.load(LogTotal + head * blocks * BLOCK + queries)
    dq = tl.zeros([BLOCK, SIZE], tl.float32)
    visits += block * (blocks + 1)
    for visit in range(tl.load(visits)):
        keys = tl.load(visits + 1 + visit) * BLOCK + tl.arange(0, BLOCK)
        k = tl.load(tile(K, k_stride, keys, head // GROUP, SIZE))
        v = tl.load(tile(V, v_stride, keys, head // GROUP, SIZE))
        share = tl.exp2(scores(q, k, queries, keys, end, SCALE) - log_total[:, None])
        d_score = share * (tl.dot(d_out, tl.trans(v)) - delta[:, None])
        dq = tl.dot(d_score.to(k.dtype), k, dq)
    tl.store(tile(dQ, HEADS * SIZE, queries, head, SIZE), dq * SCALE)


@triton.jit
def key_gradient_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, LogTotal: tl.tensor,
    dOut: tl.tensor, dK: tl.tensor, dV: tl.tensor, Delta: tl.tensor,
    end: tl.tensor, q_stride: int, k_stride: int, v_stride: int,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Works on transposed scores, (keys, queries). Writes one dK and dV for each query head."""
    head, block, blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    keys = block * BLOCK + tl.arange(0, BLOCK)
    k = tl.load(tile(K, k_stride, keys, head // GROUP, SIZE))
    v = tl.load(tile(V, v_stride, keys, head // GROUP, SIZE))
    ends = tl.load(end + keys)
    dk, dv = tl.zeros([BLOCK, SIZE], tl.float32), tl.zeros([BLOCK, SIZE], tl.float32)
    for query_block in range(block, tl.cdiv(tl.max(ends), BLOCK)):
        queries = query_block * BLOCK + tl.arange(0, BLOCK)
        q = tl.load(tile(Q, q_stride, queries, head, SIZE))
        d_out = tl.load(tile(dOut, HEADS * SIZE, queries, head, SIZE))
        log_total = tl.load(LogTotal + head * blocks * BLOCK + queries)
        delta = tl.load(Delta + head * blocks * BLOCK + queries)
        visible = (keys[:, None] <= queries[None, :]) & (queries[None, :] < ends[:, None])
        share = tl.where(visible, tl.exp2(tl.dot(k, tl.trans(q)) * (SCALE * LOG2_E) - log_total[None, :]), 0.0)
        d_score = share * (tl.dot(v, tl.trans(d_out)) - delta[None, :])
        dv = tl.dot(share.to(q.dtype), d_out, dv)
        dk = tl.dot(d_score.to(q.dtype), q, dk)
    tl.store(tile(dK, HEADS * SIZE, keys, head, SIZE), dk * SCALE)
    tl.store(tile(dV, HEADS * SIZE, keys, head, SIZE), dv)


def layout_of(q: Tensor, k: Tensor, v: Tensor) -> tuple[float, ...]:
    """The arguments that every kernel ends with."""
    _, _, heads, size = q.shape
    return q.stride(1), k.stride(1), v.stride(1), heads, heads // k.size(2), size, size**-0.5, BLOCK


class TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, end: Tensor, visits: Tensor) -> Tensor:
        out, log_total = q.new_empty(q.shape), q.new_empty(q.size(2), q.size(1), dtype=torch.float32)
        forward_kernel[q.size(2), len(visits)](q, k, v, out, log_total, end, visits, *layout_of(q, k, v), num_stages=2)
        ctx.save_for_backward(q, k, v, out, log_total, end, visits)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_total, end, visits = ctx.saved_tensors
        d_out, delta = gradients[0].contiguous(), torch.empty_like(log_total)
        dq, dk, dv = (torch.empty_like(out) for _ in range(3))
        grid, layout = (q.size(2), len(visits)), layout_of(q, k, v)
        stages = 3 if q.size(3) <= 64 else 2  # what fits the shared memory of consumer cards
        query_gradient_kernel[grid](q, k, v, out, log_total, d_out, dq, delta, end, visits, *layout, num_stages=2)
        key_gradient_kernel[grid](q, k, v, log_total, d_out, dk, dv, delta, end, *layout, num_stages=stages)
        if k.size(2) < q.size(2):
            dk, dv = (x.unflatten(2, (k.size(2), -1)).sum(3) for x in (dk, dv))
        return dq, dk, dv, None, None


def tree_attention(batch: Batch, end: Tensor) -> Attend:
    """The twin of loss.masked_attention."""
    end = end.int()
    reach = end.view(-1, BLOCK).amax(dim=1)
    block = torch.arange(len(reach), device=end.device)
    needed = (block <= block[:, None]) & (reach > block[:, None] * BLOCK)  # (query blocks, key blocks)
    needed_first = needed.int().argsort(dim=1, descending=True, stable=True)
    visits = torch.cat([needed.sum(dim=1, keepdim=True), needed_first], dim=1).int()  # a row: a count, then the blocks
    return lambda q, k, v, layer: TreeAttention.apply(q, k, v, end, visits)
