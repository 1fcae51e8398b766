"""Packed attention without its N x N mask: examples of similar length form a block, and each block is plain causal."""

import numpy as np
import torch
from torch import Tensor

from data import Batch, similar_lengths
from model import Attend, causal_attention


def block_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """On short bfloat16 blocks, two plain products take a third of the time of the CPU's flash kernel."""
    length, group = q.size(1), q.size(2) // k.size(2)
    if not (q.is_cpu and q.dtype == torch.bfloat16 and length <= 384):
        return causal_attention(q, k, v)
    q = q.transpose(1, 2).unflatten(1, (-1, group)).flatten(2, 3)  # (examples, key heads, group * length, head_size)
    future = torch.full((length, length), -torch.inf, dtype=q.dtype).triu(1).repeat(group, 1)
    shares = future.add(q @ k.permute(0, 2, 3, 1), alpha=q.size(3) ** -0.5).softmax(dim=-1)
    return (shares @ v.transpose(1, 2)).unflatten(2, (group, length)).flatten(1, 2).transpose(1, 2)


def blockwise_attention(batch: Batch, end: Tensor) -> Attend:
    """The twin of loss.masked_attention."""
    assert batch.paths is not None
    paths = sorted(batch.paths, key=len, reverse=True)
    runs = similar_lengths([len(path) for path in paths], 2**30, worth_a_cut=32 if end.is_cpu else 1024)
    # Each block is (examples, longest) rows of the batch. An example is padded with its own rows over again.
    blocks = [np.stack([np.resize(paths[index], len(paths[run[0]])) for index in run]) for run in runs]
    all_rows = np.concatenate(blocks, axis=None)
    first_copy = np.unique(all_rows, return_index=True)[1]  # never padding, which follows the row that it repeats
    unshare, reshare = (torch.from_numpy(rows).to(end.device) for rows in (all_rows, first_copy))

    def attend(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        pieces = (x[0].index_select(0, unshare).split([block.size for block in blocks]) for x in (q, k, v))
        mixed = [
            block_attention(*(x.unflatten(0, block.shape) for x in qkv)).flatten(0, 1)
            for block, *qkv in zip(blocks, *pieces, strict=True)
        ]
        return torch.cat(mixed).index_select(0, reshare)[None]

    return attend
