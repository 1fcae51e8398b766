"""The GPT as one rank runs it: its stage's blocks, on its share of the tokens."""

import math

import torch
from torch import Tensor

from model import GPT, Attend, causal_attention
from parallel.pipeline import Pipeline
from parallel.tensor import TensorParallel


class SplitGPT(GPT):
    """The parameters of other stages stay on the meta device, so that every rank knows all names and shapes."""

    pipeline: Pipeline
    tensor: TensorParallel | None

    def stream_shape(self, B: int, T: int) -> torch.Size:
        return torch.Size([B, math.ceil(T / self.tensor.token_shares) if self.tensor else T, self.config.n_embd])

    def run_stage(self, x: Tensor | None, idx: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """From the stream of the stage before, if any, to that for the next, or to the hidden states."""
        T = idx.size(1)
        if self.tensor:
            idx, positions, attend = self.tensor.fill(idx, positions, attend)
        x = self.embed(idx, positions) if x is None else x
        x = self.run_blocks([self.transformer.h[number] for number in self.pipeline.blocks], x, positions, attend)
        if not self.pipeline.is_last:
            return x
        x = self.transformer.ln_f(x)
        return self.tensor.all_tokens(x)[:, :T] if self.tensor else x

    def hidden(self, idx: Tensor, positions: Tensor, attend: Attend = causal_attention) -> Tensor:
        """No gradient passes between stages here: that is the schedule's job. All stages but the last give zeros."""
        pipeline, shape = self.pipeline, self.stream_shape(*idx.shape)
        x = None if pipeline.is_first else pipeline.receive(torch.empty(shape, device=idx.device))
        x = self.run_stage(x, idx, positions, attend)
        if pipeline.is_last:
            return x
        pipeline.send(x)
        return x.new_zeros(*idx.shape, self.config.n_embd)
