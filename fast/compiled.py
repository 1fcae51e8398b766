"""torch.compile on the norms, activations and rotations, for where our Triton kernels cannot run.

Only training uses it: the shapes of validation and generation would each compile again, and never repay it.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from model import Activation, Norm, Rotate


@cache
def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=True)


def run(module: nn.Module, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """On (B, T, ...) flattened to one sequence, so that a single compiled form serves both layouts."""
    B, T = inputs[0].shape[:2]
    if not module.training or B * T == 1:
        return function(module, *inputs)
    return compiled(function)(module, *(x.flatten(0, 1)[None] for x in inputs))[0].unflatten(0, (B, T))


def compute_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def norm_and_cast(norm: Norm, x: Tensor) -> Tensor:
    return Norm.forward(norm, x).to(compute_dtype(x))


def activate(activation: Activation, x: Tensor) -> Tensor:
    if activation.kind != "gelu_tanh":
        return Activation.forward(activation, x)
    wide = x.float()  # (1 + tanh(u)) / 2 is sigmoid(2u), which a CPU computes in half the time
    return (wide * torch.sigmoid(math.sqrt(8 / math.pi) * wide * (1 + 0.044715 * wide * wide))).to(x.dtype)


class CompiledNorm(Norm):
    def forward(self, x: Tensor) -> Tensor:
        return run(self, norm_and_cast, x)


class CompiledActivation(Activation):
    def forward(self, x: Tensor) -> Tensor:
        return run(self, activate, x) if self.training else super().forward(x)


class CompiledRotate(Rotate):
    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return run(self, Rotate.forward, x, cos, sin)


CLASSES: dict[type[nn.Module], type[nn.Module]] = {
    Norm: CompiledNorm,
    Activation: CompiledActivation,
    Rotate: CompiledRotate,
}
