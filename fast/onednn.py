"""Inference on a CPU: oneDNN lays out a weight afresh for every product, which for a few rows is half of the work."""

from typing import Any

import torch
from torch import Tensor, nn

from fast.layers import CachedLinear
from model import GPT

USUAL_ROWS = 64  # a hint; the layout serves any number


def lay_out(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().bfloat16(), USUAL_ROWS)


def product(x: Tensor, laid_out: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.bfloat16(), laid_out, bias, "none", [], "")


class OneDNNLinear(nn.Module):
    """The twin of a frozen nn.Linear. It holds its weight in oneDNN's layout alone."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.laid_out, self.bias = lay_out(layer.weight), layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.laid_out, self.bias)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.laid_out.to_dense()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        if f"{prefix}weight" in state_dict:
            self.laid_out = lay_out(state_dict.pop(f"{prefix}weight"))
        super()._load_from_state_dict(state_dict, prefix, *rest)


class OneDNNHead(CachedLinear):
    """The head keeps its plain weight too, for the loss and for a tied embedding."""

    laid_out_version = -1

    def forward(self, x: Tensor) -> Tensor:
        if self.laid_out_version != self.weight._version:
            self.laid_out, self.laid_out_version = lay_out(self.working()[: len(self.weight)]), self.weight._version
        return product(x, self.laid_out, None)


def lay_out_weights(model: GPT) -> None:
    for name in [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]:
        layer: Any = model.get_submodule(name)
        is_head = name.startswith("lm_head")
        model.set_submodule(name, OneDNNHead(layer, torch.bfloat16) if is_head else OneDNNLinear(layer))
