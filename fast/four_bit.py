"""Generation from a 4-bit model on a CPU. For a few rows, unpacking the matrix takes longer than the product does.

bitsandbytes has a kernel that reads the 4 bits directly, from a layout of its own.
"""

import copy
from typing import Any

import torch

from device import Device
from fast import check
from model import GPT
from pretrained.quantize import Linear4bit, bitsandbytes, pack


class DirectLinear4bit(Linear4bit):
    """The twin of Linear4bit, in bfloat16 and with no backward pass."""

    def __init__(self, layer: Linear4bit) -> None:
        torch.nn.Module.__init__(self)
        self.out_features, self.in_features, self.bias = layer.out_features, layer.in_features, layer.bias
        lay_out = bitsandbytes().functional._convert_weight_packed_for_cpu
        self.weight, self.state = lay_out(layer.weight, copy.copy(layer.state))


def fits_the_kernel(layer: torch.nn.Module) -> bool:
    return type(layer) is Linear4bit and not (layer.out_features % 32 or layer.in_features % layer.state.blocksize)


@torch.no_grad()
def works(device: Device) -> bool:
    trial, x = check.trial_linear(device, 128, 64), check.noise(device, 3, 128)
    plain = Linear4bit(trial, pack(trial.weight, "nf4"), device.dtype)
    return check.agrees("DirectLinear4bit", device, lambda make: [make(plain)(x)], DirectLinear4bit, lambda same: same)


def read_directly(model: GPT, device: Device) -> None:
    names = [name for name, layer in model.named_modules() if fits_the_kernel(layer)]
    if names and works(device):
        for name in names:
            layer: Any = model.get_submodule(name)
            model.set_submodule(name, DirectLinear4bit(layer))
