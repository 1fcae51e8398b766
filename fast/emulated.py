"""Half-precision products on a CPU that has no instructions for them.

torch then runs a plain loop, up to 100 times as slow as float32. Widening the factors first gives the same sums.
"""

from functools import cache

import torch
from torch import Tensor


@cache
def is_emulated(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or dtype == torch.float32:
        return False
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return not (torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, name)())


def mm(a: Tensor, b: Tensor, out: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    """a @ b + bias, of matrices."""
    if not is_emulated(a.device, a.dtype) or len(a) == 1:  # one row does not repay widening b
        return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)
    out = a.new_empty(len(a), b.size(1)) if out is None else out
    wide, width = a.float(), max(256, 2**22 // len(b))  # a piece of b at a time, so that it takes little memory
    with torch.autocast("cpu", enabled=False):
        for start in range(0, b.size(1), width):
            columns = slice(start, start + width)
            sums = wide @ b[:, columns].float()
            out[:, columns] = sums if bias is None else sums.add_(bias[columns])
    return out
