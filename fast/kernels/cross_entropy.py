"""Cross-entropy that overwrites each row of logits with its gradient, so no float32 copy of them is made."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fast.head import ChunkedCrossEntropy


@triton.jit(do_not_specialize_on_alignment=["targets"])
def cross_entropy_kernel(
    logits: tl.tensor, targets: tl.tensor, losses: tl.tensor, scale: tl.tensor,
    STRIDE: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * STRIDE
    target = tl.load(targets + row)
    peak, total = -1e30, 0.0
    for start in range(0, VOCAB, BLOCK):
        # Loads and stores run to the aligned end of the row, since a mask at an odd width would make them narrow.
        ids = start + tl.arange(0, BLOCK)
        x = tl.where(ids < VOCAB, tl.load(logits + ids, ids < STRIDE).to(tl.float32), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(x))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak))
        peak = new_peak
    logsumexp = peak + tl.log(total)
    chosen = tl.load(logits + tl.maximum(target, 0)).to(tl.float32)
    tl.store(losses + row, tl.where(target >= 0, logsumexp - chosen, 0.0))
    tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
    weight = tl.where(target >= 0, tl.load(scale), 0.0)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        probability = tl.exp(
            tl.where(ids < VOCAB, tl.load(logits + ids, ids < STRIDE).to(tl.float32) - logsumexp, -1e30)
        )
        tl.store(logits + ids, tl.where(ids == target, probability - 1, probability) * weight, ids < STRIDE)


class TritonCrossEntropy(ChunkedCrossEntropy):
    def softmax_gradient(self, logits: Tensor, targets: Tensor, scale: Tensor | None) -> Tensor:
        """What lies between the rows of `logits` is set to zero."""
        losses = torch.empty(len(logits), device=logits.device)
        scale = losses.new_zeros(()) if scale is None else scale
        shape = (logits.stride(0), logits.size(1))
        cross_entropy_kernel[(len(logits),)](logits, targets, losses, scale, *shape, BLOCK=8192, num_warps=16)
        return losses.sum()
