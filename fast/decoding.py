"""A decoding step as a CUDA graph, since a GPU's time goes on launching its small kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fast.check import are_close, first_sentence
from fast.graphs import record
from inference.decoder import Decoder
from util import say


class DecodingGraphs:
    """What the decoders of one model share."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()  # only one, since cuBLAS keeps a workspace for each
        self.first: torch.cuda.CUDAGraph | None = None  # it is kept, and later graphs use its memory pool
        self.enabled = True

    def decoder(self, *arguments: Any, **settings: Any) -> "GraphedDecoder":
        return GraphedDecoder(self, *arguments, **settings)


class GraphedDecoder(Decoder):
    """A graph's shapes are fixed, so the spare rows run too, on token 0 at position 0, and every slot is read."""

    def __init__(self, shared: DecodingGraphs, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.shared, self.inputs = shared, torch.zeros(2, self.rows, dtype=torch.int64, device=self.device.where)
        self.graph: torch.cuda.CUDAGraph | None = None

    def next_logits(self, inputs: Tensor, length: int) -> Tensor:
        self.inputs.copy_(F.pad(inputs, (0, self.rows - inputs.size(1))))
        if self.shared.enabled and not self.graph:
            try:
                self.capture()
            except Exception as error:
                say(f"Decoding without CUDA graphs ({first_sentence(error)}).")
                self.shared.enabled, self.graph = False, None
        if not self.graph:
            return super().next_logits(inputs, length)
        self.graph.replay()
        return self.logits[: inputs.size(1)]  # the next step overwrites them

    def capture(self) -> None:
        """A step stores the same keys however often it is repeated."""

        def step() -> Tensor:
            return Decoder.next_logits(self, self.inputs, self.length)

        torch.cuda.synchronize()
        with torch.cuda.stream(self.shared.stream):
            expected = step()  # a first call sets things up, which a capture cannot hold
            self.graph, self.logits = record(step, self.shared.first)
        if not self.shared.first:
            self.graph.replay()
            if not are_close([self.logits], [expected], self.device.dtype):
                raise ValueError("a replay's results are wrong")
            self.shared.first = self.graph
