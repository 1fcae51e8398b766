"""Products of the few rows that generation has, on a CPU, by calling oneDNN directly.

In bfloat16, torch has it lay out the weight afresh for every product, which is half of the work. In float32, torch does
not use it, and takes up to twice as long.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fast.int8 import Int8Linear
from fast.layers import CachedLinear
from model import GPT

FEW_ROWS = 64


def lay_out(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().bfloat16(), FEW_ROWS)  # a hint: any number works


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.to(weight.dtype), weight, bias, "none", [], "")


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


class FewRowsLinear(CachedLinear):
    """For float32. It reads the weight as it is, so it also serves a model that is being trained."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() or x.numel() > FEW_ROWS * x.size(-1):
            return super().forward(x)
        return product(x, self.weight, self.bias)


class FewRowsInt8Linear(FewRowsLinear, Int8Linear):
    """int8 in training, and oneDNN for the answers that are generated during the run."""


def use_for_few_rows(model: GPT) -> None:
    twins = {nn.Linear: FewRowsLinear, CachedLinear: FewRowsLinear, Int8Linear: FewRowsInt8Linear}
    layers: dict[str, Any] = dict(model.named_modules())
    for name, layer in layers.items():
        if twin := twins.get(type(layer)):
            model.set_submodule(name, twin(layer, torch.float32))
