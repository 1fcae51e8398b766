"""The keys and values of the tokens so far, allocated once. Each sequence is at a position of its own."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from device import Device
from model import GPT, Attend, GPTConfig, Layer, SelfAttention, can_see

Store = Callable[[Tensor, Tensor, int], None]  # (keys, values, the block's number)


def cached_part(model: GPT) -> GPTConfig:
    """The config of the blocks and heads that this rank runs, which are all of them unless the model is split."""
    attentions = [module for module in model.modules() if isinstance(module, SelfAttention)]
    held = [attention for attention in attentions if not any(p.is_meta for p in attention.parameters())]
    n_head, n_kv_head, _ = held[0].heads
    return replace(model.config, n_layer=len(held), n_head=n_head, n_kv_head=n_kv_head)


class KVCache:
    def __init__(self, config: GPTConfig, device: Device, rows: int, length: int) -> None:
        shape = (config.n_layer, rows, config.n_kv_head, length, config.head_size)
        self.keys = torch.zeros(shape, device=device.where, dtype=device.dtype)
        self.values = torch.zeros_like(self.keys)

    def clear(self) -> None:
        """Before new sequences. Here they write over the old ones, so there is nothing to do."""

    def storing(self, rows: Tensor, sequences: Tensor, positions: Tensor) -> Store:
        """Each of these rows of the flattened tokens goes to its sequence, at its position."""

        def store(k: Tensor, v: Tensor, number: int) -> None:
            for stored, new in ((self.keys, k), (self.values, v)):
                stored[number][sequences, :, positions] = new.flatten(0, 1)[rows].to(stored.dtype)

        return store

    def move(self, to: Tensor, source: Tensor, length: int) -> None:
        for stored in (self.keys, self.values):
            stored[:, to, :, :length] = stored[:, source, :, :length]

    def attention(self, positions: Tensor, length: int) -> Attend:
        """For one new token, at `positions` (B, 1), of each of the first B sequences. Reads `length` slots."""
        B, device = len(positions), positions.device
        sequences, slots = torch.arange(B, device=device)[:, None], torch.arange(length, device=device)
        mask = cache(lambda window: can_see(positions, slots, window)[:, None, None])  # (B, 1, 1, slots)

        def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
            keys, values = self.keys[layer.number, :B, :, :length], self.values[layer.number, :B, :, :length]
            keys[sequences, :, positions], values[sequences, :, positions] = k.to(keys.dtype), v.to(keys.dtype)
            # The heads that share a key head act as more queries of that head, so the cache is never copied.
            grouped = q.reshape(B, k.size(2), -1, q.size(3))
            return F.scaled_dot_product_attention(grouped, keys, values, mask(layer.window)).reshape(q.shape)

        return attend
