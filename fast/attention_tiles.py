"""Packed attention a tile of queries at a time, each against only the keys that it can see.

Time and memory follow the positions that are computed, however many examples share a prefix.
"""

from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from loss import MaskedAttention, packed_mask
from model import Attend, Layer, sdpa
from util import round_up

TILE = 128  # queries, on a CPU; fewer would make more calls, and more would compute more scores that the mask hides
GPU_TILE = 1024
MOST_KEYS_KEPT = 384  # a wider tile's probabilities are computed again in the backward pass, to save memory
LARGEST_SCORE = 64  # beyond it, bfloat16 moves in steps of 0.5 or more


def keys_in_reach(queries: slice, positions: Tensor, end: Tensor, window: int | None) -> Tensor:
    """The rows that any of these queries might see."""
    in_reach = end[: queries.stop] > queries.start
    if window:
        in_reach &= positions[: queries.stop] > positions[queries].min() - window
    return in_reach.nonzero()[:, 0]


class SDPATiles(MaskedAttention):
    """For a GPU that cannot run our kernel."""

    def forward(self, positions: Tensor, end: Tensor) -> Attend:
        rows = torch.arange(len(end), device=end.device)
        spans = [slice(start, start + GPU_TILE) for start in range(0, len(end), GPU_TILE)]
        keys_of = cache(lambda window: [keys_in_reach(span, positions, end, window) for span in spans])

        def attend_tile(span: slice, keys: Tensor, window: int | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            mask = packed_mask(rows[span], keys, positions, end, window)
            return sdpa(q, k.index_select(1, keys), v.index_select(1, keys), mask)

        def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
            mixed = []
            for span, keys, its_q in zip(spans, keys_of(layer.window), q.split(GPU_TILE, dim=1), strict=True):
                tile = partial(attend_tile, span, keys, layer.window)
                is_wide = len(keys) > 2 * GPU_TILE  # then its mask and its copies of the keys are not kept
                mixed.append(checkpoint(tile, its_q, k, v, use_reentrant=False) if is_wide else tile(its_q, k, v))
            return torch.cat(mixed, dim=1)

        return attend


class Tile(NamedTuple):
    queries: slice
    keys: Tensor  # (keys,), rows of the batch
    mask: Tensor  # (queries, 1, last keys), to add to the scores. All of the tile sees the keys before those.


def make_tile(start: int, positions: Tensor, end: Tensor, window: int | None) -> Tile:
    queries = slice(start, min(start + TILE, len(end)))
    keys = keys_in_reach(queries, positions, end, window)
    seen_by_all = 0 if window else int((end[:start] >= queries.stop).sum())
    visible = packed_mask(torch.arange(start, queries.stop), keys[seen_by_all:], positions, end, window)
    mask = torch.where(visible, 0.0, -torch.inf).bfloat16()[:, None]
    # oneDNN generates code for each new shape, so there are at most 16 widths from one power of two to the next.
    width = round_up(len(keys), max(32, 2 ** len(keys).bit_length() // 32))
    spare = (0, width - len(keys))
    return Tile(queries, F.pad(keys, spare), F.pad(mask, spare, value=-torch.inf))


def by_key_head(x: Tensor, key_heads: int) -> Tensor:
    """(1, T, heads, head_size) -> a view (key heads, T, group, head_size): a group acts as more queries."""
    return x[0].unflatten(1, (key_heads, -1)).transpose(0, 1)


def rows_of(x: Tensor, tile: Tile) -> Tensor:
    return x[:, tile.queries].contiguous().flatten(1, 2)


def probs_of(q: Tensor, k: Tensor, tile: Tile) -> Tensor:
    scores = torch.bmm(q, k.mT)
    if q.dtype != torch.float32 and any(abs(extreme.item()) > LARGEST_SCORE for extreme in scores.aminmax()):
        scores = torch.bmm(q.float(), k.float().mT)  # Qwen2's reach thousands
    scores.unflatten(1, (len(tile.mask), -1))[..., -tile.mask.size(2) :] += tile.mask
    return scores.softmax(dim=-1).to(q.dtype)


class TileProducts(torch.autograd.Function):
    """Within a tile, q is (key heads, queries * group, head_size), and k and v are (key heads, keys, head_size)."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, tiles: list[Tile]) -> Tensor:
        key_heads, mixed, kept = keys.size(2), queries.new_empty(queries.shape), []
        all_q = by_key_head(queries * queries.size(3) ** -0.5, key_heads)
        all_kv = torch.cat([keys[0].transpose(0, 1), values[0].transpose(0, 1)])  # (2 * key heads, T, head_size)
        for tile in tiles:
            k, v = all_kv.index_select(1, tile.keys).chunk(2)
            probs = probs_of(rows_of(all_q, tile), k, tile)
            by_key_head(mixed, key_heads)[:, tile.queries] = torch.bmm(probs, v).unflatten(1, (-1, all_q.size(2)))
            kept.append(probs if len(tile.keys) <= MOST_KEYS_KEPT else None)
        ctx.tiles = tiles
        ctx.save_for_backward(all_q, all_kv, *kept)
        return mixed

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        all_q, all_kv, *kept = ctx.saved_tensors
        key_heads, length, group, head_size = all_q.shape
        d_queries = torch.empty_like(gradients[0])
        d_kv = torch.zeros(length, 2 * key_heads, head_size)  # float32, since many tiles add to a shared key
        for tile, probs in zip(ctx.tiles, kept, strict=True):
            q, d_mixed = rows_of(all_q, tile), rows_of(by_key_head(gradients[0], key_heads), tile)
            k, v = all_kv.index_select(1, tile.keys).chunk(2)
            probs = probs_of(q, k, tile) if probs is None else probs
            d_scores = torch._softmax_backward_data(torch.bmm(d_mixed, v.mT), probs, -1, probs.dtype)
            dq, dk, dv = torch.bmm(d_scores, k), torch.bmm(d_scores.mT, q), torch.bmm(probs.mT, d_mixed)
            by_key_head(d_queries, key_heads)[:, tile.queries] = dq.unflatten(1, (-1, group))
            d_kv.index_add_(0, tile.keys, torch.cat([dk.transpose(0, 1), dv.transpose(0, 1)], dim=1).float())
        d_keys, d_values = d_kv[None].to(all_kv.dtype).chunk(2, dim=2)
        return d_queries.mul_(head_size**-0.5), d_keys, d_values, None


class TiledAttention(MaskedAttention):
    """For a CPU, where plain products on tiles that stay in the cache take half the time of torch's flash kernel."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, positions: Tensor, end: Tensor) -> Attend:
        starts = range(0, len(end), TILE)
        tiles = cache(lambda window: [make_tile(start, positions, end, window) for start in starts])

        def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
            with torch.autocast("cpu", enabled=False):
                return TileProducts.apply(*(x.to(self.dtype) for x in (q, k, v)), tiles(layer.window)).to(q.dtype)

        return attend
