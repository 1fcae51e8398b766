"""A stand-in for CUDA graphs on a CPU, which checks the host's logic around them.

As on a card, a capture records operations and changes nothing, and a replay runs them on the same memory, with the
Python values of the capture. Waiting for a value, or bringing one from the host, is refused. Graphs share a memory
pool, so each replay first fills what every graph has computed with NaN.
"""

import contextlib
import weakref
from collections import Counter
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

import fast
from loss import MaskedAttention

NEED_THE_HOST = {"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "_unique2", "equal", "is_nonzero"}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def by_address(tree):
    """A graph holds memory and not Python objects, so it must not see a later `weight.grad = ...`."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


class TapeGraph(TorchDispatchMode):
    alive, counts, capturing = weakref.WeakSet(), Counter(), None

    def capture_begin(self, pool, mode):
        self.steps, self.pool_tensors, self.random_state = [], [], torch.get_rng_state()
        TapeGraph.alive.add(self)
        TapeGraph.capturing = self
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        torch.set_rng_state(self.random_state)
        TapeGraph.capturing = None
        TapeGraph.counts["captures"] += 1

    def pool(self):
        return None

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if name in NEED_THE_HOST:
            raise RuntimeError(f"{operator} is not permitted during a capture")
        if operator.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            self.steps.append((operator, by_address(args), by_address(kwargs), []))
            return kwargs.get("out", args[0])
        result = operator(*args, **kwargs)  # for its shapes and memory; its values mean nothing yet
        outputs = by_address(tensors_in(result))
        self.pool_tensors += outputs
        if "empty" not in name:
            self.steps.append((operator, by_address(args), by_address(kwargs), outputs))
        return result

    @torch.no_grad()
    def replay(self):
        TapeGraph.counts["replays"] += 1
        for tensor in (x for graph in TapeGraph.alive for x in graph.pool_tensors if x.is_floating_point()):
            tensor.fill_(torch.nan)
        for operator, args, kwargs, outputs in self.steps:
            for output, value in zip(outputs, tensors_in(operator(*args, **kwargs)), strict=False):
                output.copy_(value)


def install(monkeypatch, kernels=False):
    """Makes fast/ take its CUDA branches on a CPU. Returns the counts of captures and replays."""
    monkeypatch.setattr(TapeGraph, "counts", Counter())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", TapeGraph)
    monkeypatch.setattr(torch.cuda, "Stream", SimpleNamespace)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(fast, "has_graphs", lambda device, options: True)
    monkeypatch.setattr(fast, "has_triton", lambda device, options: kernels)
    monkeypatch.setattr(fast, "tiled_attention", lambda device: MaskedAttention())
    monkeypatch.setattr(fast.compiled, "compiled", lambda function: function)
    if kernels:
        from triton.runtime.interpreter import GridExecutor

        launch = GridExecutor.__call__

        def launch_or_record(kernel, *args, **kwargs):
            if not TapeGraph.capturing:
                return launch(kernel, *args, **kwargs)
            with _disable_current_modes():
                TapeGraph.capturing.steps.append((launch, (kernel, *by_address(args)), kwargs, []))

        monkeypatch.setattr(GridExecutor, "__call__", launch_or_record)
    return TapeGraph.counts
