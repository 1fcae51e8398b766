"""torch.compile on RMSNorm and the activations, for where our Triton kernels cannot run.

Only training uses it: the shapes of validation and generation would each compile again, and never repay it.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from model import Activation, GPTConfig, Norm


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


def run(module: nn.Module, function: Callable[..., Tensor], x: Tensor) -> Tensor:
    """On (B, T, ...) flattened to one sequence, so that a single compiled form serves both layouts."""
    B, T = x.shape[:2]
    if not module.training or B * T == 1:
        return function(module, x)
    return compiled(function)(module, x.flatten(0, 1)[None])[0].unflatten(0, (B, T))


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


def classes_for(config: GPTConfig) -> dict[type[nn.Module], type[nn.Module]]:
    """torch's own LayerNorm is quicker than a compiled one."""
    classes: dict[type[nn.Module], type[nn.Module]] = {Activation: CompiledActivation}
    return classes | {Norm: CompiledNorm} if config.norm == "rms" else classes
