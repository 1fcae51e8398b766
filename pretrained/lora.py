"""LoRA: a frozen layer plus a trained low-rank update, and trained rows in a frozen embedding."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from device import whole
from model import GPT
from pretrained.adapter import ROWS, A, Adapter, B
from pretrained.architectures import split_rows, their_layers


class LoRALinear(nn.Module):
    """One of our layers can be several of transformers' (query, key and value). Each part has an update of its own."""

    def __init__(self, base: nn.Linear, rows: dict[str, Tensor], adapter: Adapter) -> None:
        super().__init__()
        self.base, self.rows, self.drop = base, rows, nn.Dropout(adapter.dropout)
        up, scale = torch.zeros(base.out_features, adapter.rank), torch.zeros(base.out_features, len(rows), 1)
        for index, (part, its_rows) in enumerate(rows.items()):
            up[its_rows], scale[its_rows, index] = adapter.tensors[part + B], adapter.alpha / adapter.rank
        down = torch.cat([adapter.tensors[part + A] for part in rows])
        self.lora_A = nn.Parameter(down.to(base.weight.device))  # (parts * rank, in)
        self.lora_B = nn.Parameter(up.to(base.weight.device))  # (out, rank)
        self.scale = scale.to(base.weight.device)  # (out, parts, 1): zero where a row is not that part's

    def forward(self, x: Tensor) -> Tensor:
        flat = x.flatten(0, -2)
        y = self.base(flat)
        block_diagonal = (self.lora_B[:, None] * self.scale).flatten(1).to(y.dtype)  # (out, parts * rank)
        y.addmm_(F.linear(self.drop(flat), self.lora_A), block_diagonal.T)
        return y.unflatten(0, x.shape[:-1])


class TrainedRows(nn.Module):
    """An embedding or a head that is frozen but for the rows of a few tokens."""

    def __init__(self, table: Tensor, ids: list[int], rows: Tensor) -> None:
        super().__init__()
        self.table, self.ids = table, torch.tensor(ids, device=table.device)
        self.rows = nn.Parameter(rows.to(table.device, copy=True))

    @property
    def weight(self) -> Tensor:
        return self.table.index_copy(0, self.ids, self.rows.to(self.table.dtype))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight) if x.is_floating_point() else F.embedding(x, self.weight)


def adapt(model: GPT, layer: str, adapter: Adapter) -> None:
    """Wraps one loaded layer, if the adapter has tensors for it."""
    base = model.get_submodule(layer)
    parts = their_layers(model.config, layer)
    if isinstance(base, nn.Linear) and any(part + A in adapter.tensors for part in parts):
        rows = split_rows(model.config, layer, torch.arange(base.out_features))
        model.set_submodule(layer, LoRALinear(base, {p: rows[p] for p in parts if p + A in adapter.tensors}, adapter))
    elif isinstance(base, nn.Linear | nn.Embedding) and parts[0] + ROWS in adapter.tensors:
        model.set_submodule(layer, TrainedRows(base.weight, adapter.token_ids, adapter.tensors[parts[0] + ROWS]))


def trained_adapter(model: GPT, start: Adapter) -> Adapter:
    """The adapter as it is now. Under FSDP every rank must ask together."""
    tensors: dict[str, Tensor] = {}
    for layer, module in model.named_modules():
        if isinstance(module, LoRALinear):
            down, up = whole(module.lora_A).split(start.rank), whole(module.lora_B)
            for index, (part, rows) in enumerate(module.rows.items()):
                tensors |= {part + A: down[index], part + B: up[rows]}
        elif isinstance(module, TrainedRows):
            tensors[their_layers(model.config, layer)[0] + ROWS] = whole(module.rows)
    return replace(start, tensors=tensors)
