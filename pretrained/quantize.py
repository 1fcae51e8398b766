"""A frozen matrix in 4 bits, on bitsandbytes: made from a tensor or read from a checkpoint, and used as a layer."""

import importlib
import logging
import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from pretrained.records import Settings
from pretrained.tensor_files import Stored
from util import UserError

BLOCK_SIZE = 64  # weights that share one scale, as in transformers
BYTES_A_WEIGHT = 0.5 + 4 / BLOCK_SIZE
PIECE = 2**18  # weights that a CPU packs at a time, since it makes several float32 copies of them
STATE_OF_A_WEIGHT = re.compile(r"(.+\.weight)\.((?:nested_)?(?:absmax|quant_map)|quant_state\.bitsandbytes__\w+)")


@cache
def bitsandbytes() -> Any:
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it advertises a kernel from the hub
    try:
        return importlib.import_module("bitsandbytes")
    except ImportError as error:
        raise UserError("a 4-bit model needs bitsandbytes; run: pip install bitsandbytes") from error


@dataclass
class Packed:
    """A weight is one of 16 fixed values, times the scale of its block."""

    codes: Tensor  # (weights / 2, 1): two in a byte
    scales: Tensor  # (weights / block_size), in float32
    shape: torch.Size
    kind: str  # which 16 values: nf4 or fp4
    block_size: int = BLOCK_SIZE

    def state(self, dtype: torch.dtype) -> Any:
        """What bitsandbytes needs, beside the codes, to unpack them into this dtype."""
        functional = bitsandbytes().functional
        values = functional.get_4bit_type(self.kind, self.codes.device)
        return functional.QuantState(self.scales, self.shape, values, self.block_size, self.kind, dtype)

    def unpack(self) -> Tensor:
        return bitsandbytes().functional.dequantize_4bit(self.codes, self.state(torch.float32))


def pack(matrix: Tensor, kind: str) -> Packed:
    quantize = bitsandbytes().functional.quantize_4bit
    pieces = matrix.flatten().split(PIECE if matrix.is_cpu else matrix.numel())
    codes, states = zip(*(quantize(piece, blocksize=BLOCK_SIZE, quant_type=kind) for piece in pieces), strict=True)
    return Packed(torch.cat(codes), torch.cat([state.absmax for state in states]), matrix.shape, kind)


def join_rows(parts: list[Packed], where: torch.device) -> Packed | None:
    """One matrix, unless a block would then span two parts."""
    first = parts[0]
    if any(part.shape.numel() % first.block_size for part in parts[:-1]):
        return None
    codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
    shape = torch.Size([sum(part.shape[0] for part in parts), first.shape[1]])
    return replace(first, codes=codes.to(where), scales=scales.to(where), shape=shape)


class Linear4bit(nn.Module):
    """Takes a frozen nn.Linear's place. Each product unpacks the matrix and lets it go, in the backward pass too."""

    def __init__(self, layer: Any, packed: Packed, dtype: torch.dtype) -> None:
        super().__init__()
        self.out_features, self.in_features = packed.shape
        self.weight, self.state, self.bias = packed.codes, packed.state(dtype), layer.bias

    def forward(self, x: Tensor) -> Tensor:
        dtype = self.state.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return bitsandbytes().matmul_4bit(x.to(dtype), self.weight, quant_state=self.state, bias=bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, {self.state.quant_type}"


# Checkpoints that transformers saved in 4 bits


def stored_kind(quantization_config: Settings | None) -> str | None:
    if not quantization_config:
        return None
    method = quantization_config.get("quant_method", "bitsandbytes")
    if method != "bitsandbytes" or not quantization_config.get("load_in_4bit"):
        raise UserError(
            f"this model's quantization_config ({method}) is not implemented, only bitsandbytes' 4-bit; "
            "give the original model, with --quantize nf4"
        )
    bitsandbytes()  # if it is missing, say so before the download
    return quantization_config.get("bnb_4bit_quant_type", "fp4")


def split_off_states(stored: Stored) -> tuple[Stored, dict[str, Stored]]:
    """The model's own tensors, and for each packed one, the tensors that describe it."""
    tensors: Stored = {}
    states: dict[str, Stored] = {}
    for name, read in stored.items():
        if match := STATE_OF_A_WEIGHT.fullmatch(name):
            states.setdefault(match[1], {})[match[2]] = read
        else:
            tensors[name] = read
    return tensors, states


def from_stored(name: str, codes: Tensor, stored_state: Stored) -> Packed:
    functional = bitsandbytes().functional
    try:
        state = functional.QuantState.from_dict({key: read() for key, read in stored_state.items()}, codes.device)
    except (KeyError, ValueError) as error:
        raise UserError(f"the 4-bit tensor {name} lacks a part; copy or download the model again") from error
    scales = state.absmax
    if state.nested:  # the scales were quantised too
        scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
    return Packed(codes.view(torch.uint8).view(-1, 1), scales.float(), state.shape, state.quant_type, state.blocksize)
