"""LoRA: a frozen layer plus a trained low-rank update, and trained rows in a frozen embedding."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import GPT
from pretrained.adapter import ROWS, A, Adapter, B
from pretrained.architectures import split_rows, their_layers
from pretrained.quantize import Linear4bit


class LoRALinear(nn.Module):
    """One of our layers can be several of transformers' (query, key and value). Each part has an update of its own."""

    def __init__(self, base: nn.Linear | Linear4bit, rows: dict[str, Tensor], adapter: Adapter) -> None:
        super().__init__()
        self.base, self.rows, self.drop = base, rows, nn.Dropout(adapter.dropout)
        up, scale = torch.zeros(base.out_features, adapter.rank), torch.zeros(base.out_features, len(rows), 1)
        for index, (part, its_rows) in enumerate(rows.items()):
            up[its_rows], scale[its_rows, index] = adapter.tensors[part + B], adapter.alpha / adapter.rank
        down = torch.cat([adapter.tensors[part + A] for part in rows])
        self.lora_A = nn.Parameter(down.to(base.weight.device))  # (parts * rank, in)
        self.lora_B = nn.Parameter(up.to(base.weight.device))  # (out, rank)
        self.scale = scale.to(base.weight.device)  # (out, parts, 1): zero where a row is not that part's

    def up(self) -> Tensor:
        """(out, parts * rank): every part's B, scaled, as one block-diagonal matrix."""
        return (self.lora_B[:, None] * self.scale).flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        flat = x.flatten(0, -2)
        y = self.base(flat)
        y.addmm_(F.linear(self.drop(flat), self.lora_A), self.up().to(y.dtype).T)
        return y.unflatten(0, x.shape[:-1])


class TrainedRows(nn.Module):
    """An embedding or a head that is frozen but for the rows of a few tokens. The table is never copied."""

    def __init__(self, base: Any, ids: list[int], rows: nn.Parameter) -> None:
        super().__init__()
        self.base, self.rows, self.ids = base, rows, torch.tensor(ids, device=rows.device)

    def change(self) -> Tensor:
        return self.rows - self.base.weight[self.ids]

    def forward(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return self.base(x).index_add_(-1, self.ids, F.linear(x, self.change()))
        return self.base(x) + self.look_up(x, self.change())

    def look_up(self, tokens: Tensor, rows: Tensor) -> Tensor:
        """Each trained token's row, and zeros for any other token."""
        is_trained, which = (tokens[..., None] == self.ids).float().max(dim=-1)
        return F.embedding(which, rows) * is_trained[..., None]


def adapt(model: GPT, layer: str, adapter: Adapter) -> None:
    """Wraps one loaded layer, if the adapter has tensors for it."""
    base = model.get_submodule(layer)
    parts = their_layers(model.config, layer)
    if isinstance(base, nn.Linear | Linear4bit) and any(part + A in adapter.tensors for part in parts):
        by_part = split_rows(model.config, layer, torch.arange(base.out_features))
        adapted = {part: by_part[part] for part in parts if part + A in adapter.tensors}
        model.set_submodule(layer, LoRALinear(base, adapted, adapter))
    elif isinstance(base, nn.Linear | nn.Embedding) and parts[0] + ROWS in adapter.tensors:
        rows = nn.Parameter(adapter.tensors[parts[0] + ROWS].to(base.weight.device, copy=True))
        model.set_submodule(layer, TrainedRows(base, adapter.token_ids, rows))


def trained_adapter(model: GPT, start: Adapter, read: Callable[[str], Tensor]) -> Adapter:
    """The adapter as it is now. `read` gives the whole of a trained parameter."""
    tensors: dict[str, Tensor] = {}
    for layer, module in model.named_modules():
        if isinstance(module, LoRALinear):
            down, up = read(f"{layer}.lora_A").split(start.rank), read(f"{layer}.lora_B")
            for index, (part, rows) in enumerate(module.rows.items()):
                tensors |= {part + A: down[index], part + B: up[rows]}
        elif isinstance(module, TrainedRows) and not (layer == "lm_head" and model.config.tied_head):
            tensors[their_layers(model.config, layer)[0] + ROWS] = read(f"{layer}.rows")
    return replace(start, tensors=tensors)
