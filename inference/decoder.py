"""Runs the model one token at a time over a batch of sequences, on a static KV cache."""

import numpy as np
import torch
from torch import Tensor, nn

from data import Batch, Example, Layout
from device import Device, whole
from inference.kv_cache import KVCache, cached_part
from loss import MaskedAttention
from model import GPT, Attend, Layer
from util import NO_LABEL, round_up

PROMPT_TOKENS = 4096  # the most in one forward pass; one prompt always fits


class Decoder:
    """Has room for `rows` sequences of `length` tokens. Those still being written are always the first rows."""

    def __init__(
        self,
        model: GPT,
        device: Device,
        rows: int,
        length: int,
        cache: type[KVCache] = KVCache,
        attention: nn.Module | None = None,
    ) -> None:
        self.model, self.device, self.rows, self.length = model, device, rows, round_up(length, 16)
        self.cache = cache(cached_part(model), device, rows, self.length)
        self.attention = attention or MaskedAttention()
        self.sequences: list[list[int]] = []

    @property
    def lengths(self) -> list[int]:
        return [len(sequence) for sequence in self.sequences]

    @torch.no_grad()
    def start(self, prompts: list[list[int]]) -> Tensor:
        """The logits (B, vocabulary) after each prompt. They are packed as in training: no padding, a prefix once."""
        self.sequences = [list(prompt) for prompt in prompts]
        self.cache.clear()
        # A prompt's one label, on its last token, is its own number. So a batch's targets say which prompts it holds.
        examples = [Example(np.array(ids), np.array([NO_LABEL] * len(ids[1:]) + [n])) for n, ids in enumerate(prompts)]
        layout = Layout(packed=True, budget=PROMPT_TOKENS, short_context=self.model.config.short_context)
        batches = layout.micro_batches(examples)
        with self.device.autocast():
            hidden = [
                self.model.hidden(self.send(b.tokens), self.send(b.positions), self.storing(b))[0, self.send(b.rows)]
                for b in batches
            ]
            order = np.concatenate([batch.targets for batch in batches]).argsort()
            return self.head(torch.cat(hidden)[self.send(order)])

    def storing(self, batch: Batch) -> Attend:
        """The packed batch's attention, which also stores each prompt's keys and values."""
        assert batch.paths is not None and batch.end is not None
        rows = np.concatenate(batch.paths)
        owners = batch.targets.repeat([len(path) for path in batch.paths])
        store = self.cache.storing(*self.send(np.stack([rows, owners, batch.positions[0, rows]])))
        packed = self.attention(self.send(batch.positions[0]), self.send(batch.end))

        def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
            store(k, v, layer.number)
            return packed(q, k, v, layer)

        return attend

    def step(self, tokens: list[int]) -> Tensor:
        """Adds a token to each sequence, and gives the logits after it."""
        positions = self.lengths
        for sequence, token in zip(self.sequences, tokens, strict=True):
            sequence.append(token)
        if self.model.config.short_context in positions:  # LongRoPE now rotates that sequence's past otherwise
            return self.start(self.sequences)
        return self.next_logits(self.device.send(torch.tensor([tokens, positions])), max(positions) + 1)

    @torch.no_grad()
    def next_logits(self, inputs: Tensor, length: int) -> Tensor:
        tokens, positions = inputs[:, :, None]  # (B, 1) each
        with self.device.autocast():
            hidden = self.model.hidden(tokens, positions, self.cache.attention(positions, length))
            return self.head(hidden[:, 0])

    def head(self, hidden: Tensor) -> Tensor:
        if self.model.transformer.ln_f.weight.is_meta:  # a later pipeline stage has the head, and tells its choices
            return hidden.new_zeros(len(hidden), self.model.config.vocab_size)
        return whole(self.model.lm_head(hidden))

    def keep(self, rows: list[int]) -> None:
        """Row i goes on from what row rows[i] holds now."""
        self.sequences = [list(self.sequences[row]) for row in rows]
        if moves := [(new, old) for new, old in enumerate(rows) if new != old]:
            to, source = self.send(np.array(moves)).T
            self.cache.move(to, source, max(len(self.sequences[new]) for new, _ in moves))

    def send(self, array: np.ndarray) -> Tensor:
        return self.device.send(torch.from_numpy(array))
