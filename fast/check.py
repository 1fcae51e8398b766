"""Runs each acceleration once beside its plain twin, at the model's own sizes, before it is used.

One that fails to compile, raises or disagrees on any rank is left out on all, with a line that says so.
"""

import copy
import io
import re
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from data import Batch, Example, Layout
from device import Device
from fast.int8 import integer_product, layers_in, twin_of
from fast.int8_head import LEAST_ROWS
from fast.layers import CachedLinear
from inference.kv_cache import KVCache
from loss import CrossEntropy, MaskedAttention
from model import GPT, Activation, GPTConfig, Layer, Norm, Rotate
from util import round_up, say

TOLERANCE = {torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2, torch.int8: 8e-2}  # of a result's norm


def first_sentence(error: Exception) -> str:
    return re.split(r"\n|\. ", f"{type(error).__name__}: {error}")[0][:200]


def are_close(results: Iterable[Tensor], expected: Iterable[Tensor], dtype: torch.dtype) -> bool:
    pairs = [(got.detach().float(), wanted.detach().float()) for got, wanted in zip(results, expected, strict=True)]
    norms = torch.stack([torch.stack([(got - wanted).norm(), wanted.norm()]) for got, wanted in pairs]).tolist()
    return all(gap <= TOLERANCE[dtype] * size for gap, size in norms)  # false for NaN


def agrees(
    name: str,
    device: Device,
    run: Callable[[Any], list[Tensor]],
    fast: Any,
    plain: Any,
    dtype: torch.dtype | None = None,
) -> bool:
    """`run` gives the results of either twin."""
    try:
        with redirect_stdout(io.StringIO()):  # Triton prints all the code that it fails to compile
            problem = None if are_close(run(fast), run(plain), dtype or device.dtype) else "its results are wrong"
    except Exception as error:  # a compiler or a private operator can fail in any way
        problem = first_sentence(error)
    if problem := next(filter(None, device.gather(problem)), None):
        say(f"{name} does not work here, so its plain twin runs instead ({problem}).")
    return not problem


def noise(device: Device, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """The same for the same shape, and with no effect on torch's random state."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(device.where, dtype or device.dtype).requires_grad_()


def with_gradients(device: Device, function: Callable[..., Tensor], *inputs: Any) -> list[Tensor]:
    """A function's result, and the gradients of its inputs and parameters."""
    modules = [x for x in (function, *inputs) if isinstance(x, nn.Module)]
    leaves = [x for x in inputs if isinstance(x, Tensor)] + [p for module in modules for p in module.parameters()]
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    for leaf in leaves:
        leaf.grad = None
    with device.autocast():
        result = function(*inputs)
    result.backward(noise(device, *result.shape, dtype=result.dtype).detach() if result.dim() else None)
    return [result, *(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves)]


def trial_batch(config: GPTConfig) -> Batch:
    """Two examples that share a prefix, and one that does not. They span several tiles and blocks."""
    tokens = np.arange(min(70, config.block_size)) % config.vocab_size
    sequences = tokens, np.where(tokens < 20, tokens, 0), tokens[::-1]
    (batch,) = Layout(packed=True, budget=999).micro_batches([Example(ids, ids[::-1]) for ids in sequences])
    return batch.filled(round_up(batch.tokens.size, 128), 256)


def trial_layers(config: GPTConfig) -> list[Layer]:
    return [Layer(), Layer(window=5)] if config.window else [Layer()]


def trial_heads(config: GPTConfig, device: Device, *shape: int) -> list[Tensor]:
    """Queries, keys and values, as views of one tensor, as the model makes them."""
    heads = [config.n_head, config.n_kv_head, config.n_kv_head]
    return [x.detach().requires_grad_() for x in noise(device, *shape, sum(heads), config.head_size).split(heads, 2)]


def attention(fast: MaskedAttention, config: GPTConfig, device: Device) -> bool:
    batch = trial_batch(config)
    positions, end = (device.send(torch.from_numpy(np.ravel(x))) for x in (batch.positions, batch.arrays()[-1]))

    def run(twin: MaskedAttention) -> list[Tensor]:
        qkv = trial_heads(config, device, *batch.tokens.shape)
        return [x for layer in trial_layers(config) for x in with_gradients(device, twin(positions, end), *qkv, layer)]

    return agrees(type(fast).__name__, device, run, fast, MaskedAttention())


def trial_linear(device: Device, width: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(width, outputs, bias, device="meta")
    layer.weight = nn.Parameter(noise(device, outputs, width, dtype=torch.float32).detach() / width**0.5)
    if bias:
        layer.bias = nn.Parameter(noise(device, outputs, dtype=torch.float32).detach())
    return layer


def loss_agrees(fast: nn.Module, head: nn.Linear, targets: Tensor, device: Device, dtype: torch.dtype) -> bool:
    scale = torch.full((), 3.0, device=device.where)

    def run(twin: nn.Module) -> list[Tensor]:
        return with_gradients(device, twin, head, noise(device, len(targets), head.in_features), targets, scale)

    return agrees(type(fast).__name__, device, run, fast, CrossEntropy(), dtype)


def cross_entropy(fast: nn.Module, config: GPTConfig, device: Device) -> bool:
    targets = device.send(torch.tensor([0, config.vocab_size - 1, -100, config.vocab_size // 2]))
    return loss_agrees(fast, trial_linear(device, 16, config.vocab_size, bias=False), targets, device, device.dtype)


def int8_head(fast: nn.Module, config: GPTConfig, device: Device) -> bool:
    rows, vocab_size = LEAST_ROWS + 1, min(config.vocab_size, 5000)  # enough for the compiler to choose threads
    head, targets = trial_linear(device, config.n_embd, vocab_size, bias=False), torch.arange(rows) % vocab_size
    return loss_agrees(fast, head, targets, device, torch.int8)


def linear(model: GPT, device: Device) -> bool:
    plain = trial_linear(device, model.config.n_embd, 64)

    def run(twin: nn.Module) -> list[Tensor]:
        x = noise(device, 1, 16, model.config.n_embd)
        results = with_gradients(device, twin, x)
        with device.autocast():
            y = twin(x)
        y.backward(results[0].detach())  # a second micro-batch adds to the gradients
        return results

    return agrees("CachedLinear", device, run, CachedLinear(plain, device.dtype), plain)


def int8_product(device: Device) -> bool:
    """It needs no compiling, so it can be checked and timed before int8 is chosen."""
    x = (10 * noise(device, 32, 64, dtype=torch.float32).detach()).to(torch.int8)
    return agrees("Int8Linear", device, lambda mm: [mm(x, x.T)], integer_product, lambda a, b: a.long() @ b.long())


def int8(model: GPT, device: Device) -> bool:
    """On copies of the first block's layers, so that every form that training needs is compiled now."""
    plain = [copy.deepcopy(layer) for layer in layers_in(model.transformer.h[0]).values()]

    def run(make: Callable[[nn.Linear], nn.Module]) -> list[Tensor]:
        return [x for one in plain for x in with_gradients(device, make(one), noise(device, 250, one.in_features))]

    return agrees("Int8Linear", device, run, partial(twin_of, dtype=device.dtype), lambda layer: layer, torch.int8)


@torch.no_grad()
def frozen_linear(name: str, fast: Callable[[nn.Linear], nn.Module], model: GPT, device: Device) -> bool:
    plain = trial_linear(device, model.config.n_embd, 64).to(device.dtype)
    x = noise(device, 3, model.config.n_embd)
    return agrees(name, device, lambda make: [make(plain)(x)], fast, lambda layer: layer)


@torch.no_grad()
def cache(fast: type[KVCache], config: GPTConfig, device: Device) -> bool:
    def run(twin: type[KVCache]) -> list[Tensor]:
        results = []
        for layer in trial_layers(config):
            stored, rows = twin(config, device, 2, 16), torch.arange(14)
            _, k, v = trial_heads(config, device, 1, 14)
            stored.storing(rows, rows // 8, rows % 8)(k, v, 0)
            q, k, v = trial_heads(config, device, 2, 1)
            results.append(stored.attention(torch.tensor([[8], [6]]), 9)(q, k, v, layer))
        return results

    return agrees(fast.__name__, device, run, fast, KVCache)


def elementwise(fast: nn.Module, plain: nn.Module, device: Device, *inputs: Tensor) -> bool:
    return agrees(type(fast).__name__, device, lambda twin: with_gradients(device, twin, *inputs), fast, plain)


def swap_elementwise(model: GPT, device: Device, classes: dict[type[nn.Module], type[nn.Module]]) -> None:
    """Gives the norms, activations and rotations their fast subclass. Only norms before a linear layer do."""
    config, rows = model.config, 250  # enough for the compiler to choose threads
    norm = Norm(config, config.n_embd).to(device.where)
    for parameter in norm.parameters():
        parameter.data = noise(device, config.n_embd, dtype=torch.float32).detach()
    trials: list[tuple[Any, list[Tensor]]] = [
        (norm, [noise(device, 1, rows, config.n_embd, dtype=torch.float32)]),
        (Activation(config), [noise(device, 1, rows, 2 * config.n_hidden)]),
    ]
    if rotation := model.rotation(torch.arange(rows, device=device.where)[None]):
        trials.append((Rotate(), [trial_heads(config, device, 1, rows)[0], *rotation]))
    for plain, inputs in (trial for trial in trials if type(trial[0]) in classes):
        fast = copy.copy(plain)
        fast.__class__ = classes[type(plain)]
        if elementwise(fast, plain, device, *inputs):
            for name, module in model.named_modules():
                if type(module) is type(plain) and not re.search("q_norm|k_norm|post_ln", name):
                    module.__class__ = type(fast)


def graph(graphed: Any) -> bool:
    """A replayed pass beside the pass that it recorded, by its loss and the norm of each gradient."""
    batch = trial_batch(graphed.model.config)

    def run(twin: Callable[[Batch], Tensor]) -> list[Tensor]:
        graphed.zero_grad()
        return [twin(batch), torch.stack([p.grad.norm() for p in graphed.parameters() if p.requires_grad])]

    graphed.eval()  # no dropout
    works = agrees("GraphedLoss", graphed.device, run, graphed.first_replay, graphed.warm_up)
    graphed.train().zero_grad()
    graphed.release()
    return works
