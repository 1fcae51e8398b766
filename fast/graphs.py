"""Replays a micro-batch's forward and backward as a CUDA graph, which spares launching each kernel from Python."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from data import Batch
from fast.check import first_sentence
from fast.layers import CachedLinear
from loss import Loss
from util import round_up, say

SLACK = 1.03  # a graph serves batches this much smaller; a closer fit needs more graphs, each captured at a price
CLOSE_FITS = 32  # after this many graphs, any that is large enough serves


def record(work: Callable[[], Tensor], earlier: torch.cuda.CUDAGraph | None) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """Captures `work` on the current stream, in the memory pool of an earlier graph. A replay refills the result.

    Not torch.cuda.graph, whose emptying of caches takes longer than a short answer does."""
    torch.cuda.synchronize()  # a capture resets the random offset, which a replay in flight still reads
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(earlier.pool() if earlier else None, "thread_local")
    try:
        return graph, work()
    finally:
        graph.capture_end()


class Graph(NamedTuple):
    tokens: int
    labels: int
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    scale: Tensor
    loss: Tensor


class GraphedLoss(Loss):
    """The replay holds the backward pass too, so the loss that it returns has nothing left to propagate."""

    def __init__(self, plain: Loss) -> None:
        super().__init__(plain.model, plain.device)
        self.attention, self.cross_entropy = plain.attention, plain.cross_entropy
        self.trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        self.cached = [module for module in self.modules() if isinstance(module, CachedLinear)]
        self.stream, self.enabled = torch.cuda.Stream(), True
        # They share one memory pool, and go together: freeing one frees the cuBLAS workspace that all point at.
        self.graphs: list[Graph] = []
        self.grads: list[Tensor] = []  # where the graphs add the gradients

    def forward(self, batch: Batch, scale: float = 1.0) -> Tensor:
        if self.enabled and torch.is_grad_enabled():
            self.attach_grads()
            if graph := self.graph_for(batch):
                return self.replay(graph, batch, scale).requires_grad_()
        if self.graphs:  # validation, which cannot use the memory of their pool
            with suppress(torch.OutOfMemoryError):
                return super().forward(batch, scale)
            self.release()
        return super().forward(batch, scale)

    def attach_grads(self) -> None:
        """After zero_grad, which drops them, and a step, which outdates the working copies."""
        if self.trained[0].grad is None:
            self.grads = self.grads or [torch.empty_like(parameter) for parameter in self.trained]
            torch._foreach_zero_(self.grads)
            for parameter, grad in zip(self.trained, self.grads, strict=True):
                parameter.grad = grad
        for layer in self.cached:
            layer.working()

    def graph_for(self, batch: Batch) -> Graph | None:
        tokens, labels = batch.tokens.size, len(batch.rows)
        fitting = [graph for graph in self.graphs if graph.tokens >= tokens and graph.labels >= labels]
        if len(self.graphs) < CLOSE_FITS:
            size = round_up(tokens, 128), round_up(labels + tokens // 32, 128)  # batches of one size differ in labels
            fitting = [g for g in fitting if g.tokens <= SLACK * size[0] and g.labels <= SLACK * size[1] + 256]
        else:
            size = round_up(tokens, 512), round_up(max(tokens, labels), 512)
        if fitting:
            return min(fitting, key=lambda graph: graph.tokens + graph.labels)
        try:
            self.graphs.append(self.capture(batch.filled(*size)))
            return self.graphs[-1]
        except Exception as error:  # a capture cannot free cached memory, so it needs more than a plain pass does
            say(f"Going on without CUDA graphs ({first_sentence(error)}).")
        self.enabled = False
        self.release()
        return None

    def capture(self, batch: Batch) -> Graph:
        inputs, scale = self.send(batch), torch.zeros((), device=self.device.where)
        with torch.cuda.stream(self.stream):
            graph, loss = record(lambda: self.run(batch, inputs, scale), self.graphs[0].graph if self.graphs else None)
        return Graph(batch.tokens.size, len(batch.rows), graph, inputs, scale, loss)

    def run(self, batch: Batch, inputs: Tensor, scale: Tensor) -> Tensor:
        loss = self.compute(batch, inputs, scale)
        loss.backward()
        return loss.detach()

    def replay(self, graph: Graph, batch: Batch, scale: float) -> Tensor:
        graph.inputs.copy_(self.send(batch.filled(graph.tokens, graph.labels)))
        graph.scale.fill_(scale)
        graph.graph.replay()
        return graph.loss.clone()  # the next replay of any graph may overwrite it

    def warm_up(self, batch: Batch) -> Tensor:
        """A plain pass on the capture's stream. Libraries set themselves up in it, which a capture cannot hold."""
        self.attach_grads()
        inputs, scale = self.send(batch), torch.ones((), device=self.device.where)
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            loss = self.run(batch, inputs, scale)
        torch.cuda.synchronize()
        return loss

    def first_replay(self, batch: Batch) -> Tensor:
        self.warm_up(batch)
        self.zero_grad()
        self.attach_grads()
        self.graphs.append(self.capture(batch))
        return self.replay(self.graphs[0], batch, 1.0)

    def release(self) -> None:
        torch.cuda.synchronize()
        self.graphs.clear()
        self.grads = []
        torch.cuda.empty_cache()  # a new pool cannot use what the old one, or a plain pass, has freed
