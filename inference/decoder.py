"""Runs the model one token at a time over a batch of sequences, on a static KV cache."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from data import Batch, Example, Layout
from device import Device
from fast import packed_attention
from fast.decoding import replayed
from fast.pooled_cache import PooledCache
from model import GPT, Attend, KVCache
from util import NO_LABEL, round_up

PROMPT_TOKENS = 4096  # the most in one forward pass; one prompt always fits


@torch.no_grad()
def next_logits(model: GPT, device: Device, attention: Callable[[Tensor], Attend], inputs: Tensor) -> Tensor:
    tokens, positions = inputs[:, :, None]  # (B, 1) each
    with device.autocast():
        return model.lm_head(model.features(tokens, positions, attention(positions))[:, 0])


class Decoder:
    """Has room for `rows` sequences of `length` tokens. Those still being written are always the first rows."""

    def __init__(self, model: GPT, device: Device, rows: int, length: int) -> None:
        self.model, self.device = model, device
        length = round_up(length, 16)
        sizes = (model.config, rows, length)
        self.cache = PooledCache(*sizes) if device.is_host else KVCache(*sizes, device.where, device.dtype)
        self.lengths: list[int] = []
        self.replay: Callable[[Tensor], Tensor] | None = None
        if device.has_graphs and not device.sharded:  # a graph cannot hold FSDP's collectives
            every_slot = partial(self.cache.attention, length=length)
            self.replay = replayed(partial(next_logits, model, device, every_slot), rows, device.where)

    @torch.no_grad()
    def start(self, prompts: list[list[int]]) -> Tensor:
        """The logits (B, vocabulary) after each prompt. They are packed as in training: no padding, a prefix once."""
        self.lengths = [len(prompt) for prompt in prompts]
        # A prompt's one label, on its last token, is its own number. So a batch's targets say which prompts it holds.
        examples = [Example(np.array(ids), np.array([NO_LABEL] * len(ids[1:]) + [n])) for n, ids in enumerate(prompts)]
        batches = Layout(packed=True, budget=PROMPT_TOKENS).micro_batches(examples)
        with self.device.autocast():
            features = [
                self.model.features(self.send(b.tokens), self.send(b.positions), self.storing(b), self.send(b.rows))
                for b in batches
            ]
            order = np.concatenate([batch.targets for batch in batches]).argsort()
            return self.model.lm_head(torch.cat(features)[self.send(order)])

    def storing(self, batch: Batch) -> Attend:
        """The packed batch's attention, which also stores each prompt's keys and values."""
        assert batch.paths is not None and batch.end is not None
        rows = np.concatenate(batch.paths)
        owners = batch.targets.repeat([len(path) for path in batch.paths])
        store = self.cache.storing(*self.send(np.stack([rows, owners, batch.positions[0, rows]])))
        packed = packed_attention(self.device)(batch, self.send(batch.end))

        def attend(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
            store(k, v, layer)
            return packed(q, k, v, layer)

        return attend

    def step(self, tokens: list[int]) -> Tensor:
        """Adds a token to each sequence, and gives the logits after it."""
        inputs = torch.tensor([tokens, self.lengths])
        self.lengths = [length + 1 for length in self.lengths]
        if self.replay:
            return self.replay(inputs)
        attention = partial(self.cache.attention, length=max(self.lengths))
        return next_logits(self.model, self.device, attention, self.device.send(inputs))

    def keep(self, rows: list[int]) -> None:
        """Row i goes on from what row rows[i] holds now."""
        self.lengths = [self.lengths[row] for row in rows]
        if moves := [(new, old) for new, old in enumerate(rows) if new != old]:
            to, source = self.send(np.array(moves)).T
            self.cache.move(to, source, max(self.lengths[new] for new, _ in moves))

    def send(self, array: np.ndarray) -> Tensor:
        return self.device.send(torch.from_numpy(array))
