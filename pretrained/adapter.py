"""A LoRA adapter as PEFT stores it."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from model import GPTConfig
from pretrained.architectures import is_in_a_block, split_rows, their_matrices
from pretrained.tensor_files import open_safetensors, write_safetensors
from util import UserError, read_json

PREFIX = "base_model.model."
A, B, ROWS = ".lora_A.weight", ".lora_B.weight", ".token_adapter.trainable_tokens_delta"  # ROWS replace the base's
VARIANTS = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "layer_replication",
    "alora_invocation_tokens",
)


@dataclass
class Adapter:
    base: str
    rank: int
    alpha: float
    token_ids: list[int]  # whose embedding rows are trained
    tensors: dict[str, Tensor]  # transformers' layer name + A, B or ROWS
    dropout: float = 0.0
    # What the base needs and PEFT's config has no place for; kept in the tensor file's metadata.
    n_head: int | None = None
    rope_scale: float | None = None
    trained_on: dict[str, str] = field(default_factory=dict)  # the base's path, and its fingerprint then

    @property
    def layers(self) -> list[str]:
        return [name.removesuffix(A) for name in self.tensors if name.endswith(A)]

    def merge(self, config: GPTConfig, name: str, tensor: Tensor) -> Tensor:
        layer, _, kind = name.rpartition(".")
        if kind != "weight":
            return tensor
        tensor = tensor.to(torch.float32, copy=True)
        for part, rows in split_rows(config, layer, tensor).items():
            if part + A in self.tensors:
                rows.addmm_(self.tensors[part + B], self.tensors[part + A], alpha=self.alpha / self.rank)
            if part + ROWS in self.tensors:
                rows[self.token_ids] = self.tensors[part + ROWS]
        return tensor

    def check_fits(self, config: GPTConfig) -> None:
        fitting: dict[str, tuple[int, int]] = {}
        for part, (out, width) in their_matrices(config).items():
            fitting[part + ROWS] = (len(self.token_ids), width)
            if is_in_a_block(part):
                fitting |= {part + A: (self.rank, width), part + B: (out, self.rank)}
        for name, tensor in self.tensors.items():
            if fitting.get(name) != tensor.shape:
                raise UserError(
                    f"the adapter's {name} does not fit {self.base}; merge it with PEFT and give the result"
                )


def read_adapter(config_file: Path, tensor_file: Path) -> Adapter:
    settings = read_json(config_file)
    if variant := next((name for name in VARIANTS if settings.get(name)), None) or settings.get("peft_type") != "LORA":
        what = settings.get("peft_type") if variant is True else variant
        raise UserError(f"{config_file}: {what} is not implemented; merge the adapter with PEFT and give the result")
    token_ids = settings.get("trainable_token_indices") or []
    tensors = {name.removeprefix(PREFIX): read().float() for name, read in open_safetensors(tensor_file).items()}
    with safe_open(tensor_file, "pt") as file:
        of_base = json.loads((file.metadata() or {}).get("nanosft", "{}"))
    return Adapter(
        base=settings["base_model_name_or_path"],
        rank=settings["r"],
        alpha=settings["lora_alpha"] * (math.sqrt(settings["r"]) if settings.get("use_rslora") else 1),
        token_ids=next(iter(token_ids.values())) if isinstance(token_ids, dict) else token_ids,
        tensors=tensors,
        **of_base,
    )


def write_adapter(folder: Path, adapter: Adapter, config: GPTConfig) -> None:
    tables = [name.removesuffix(ROWS).rpartition(".")[2] for name in adapter.tensors if name.endswith(ROWS)]
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "lora_dropout": adapter.dropout,
        "target_modules": adapter.layers,
        "fan_in_fan_out": not config.rope_theta,
        "trainable_token_indices": dict.fromkeys(tables, adapter.token_ids) or None,
    }
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2))
    of_base = json.dumps({name: getattr(adapter, name) for name in ("n_head", "rope_scale", "trained_on")})
    tensors = {PREFIX + name: tensor for name, tensor in adapter.tensors.items()}
    write_safetensors(folder / "adapter_model.safetensors", tensors, {"nanosft": of_base})
