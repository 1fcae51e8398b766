"""A LoRA adapter as PEFT stores it."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from model import GPTConfig
from pretrained.architectures import architecture_of, is_in_a_block, split_rows, their_matrices, usual_spelling
from pretrained.hub import is_hub_name, split_revision
from pretrained.tensor_files import open_file, write_safetensors
from util import UserError, read_json

PREFIX = "base_model.model."
A, B, ROWS = ".lora_A.weight", ".lora_B.weight", ".token_adapter.trainable_tokens_delta"  # ROWS replace the base's
# What we read of PEFT's config, and what cannot change the saved tensors' meaning. Any other setting must be off.
KNOWN_SETTINGS = """base_model_name_or_path revision r lora_alpha use_rslora trainable_token_indices target_modules
    exclude_modules layers_to_transform layers_pattern fan_in_fan_out lora_dropout inference_mode auto_mapping
    peft_version megatron_core qalora_group_size eva_config ensure_weight_tying"""
ALLOWED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none", None),
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),  # PiSSA and the rest change the base
}


@dataclass
class Adapter:
    base: str  # a path, or a hub name with any @REVISION
    rank: int
    alpha: float
    token_ids: list[int]  # whose embedding rows are trained
    tensors: dict[str, Tensor]  # transformers' layer name + A, B or ROWS
    dropout: float = 0.0
    # What the base needs and PEFT's config has no place for; kept in the tensor file's metadata.
    n_head: int | None = None
    rope_scale: float | None = None
    quantize: str | None = None
    trained_on: dict[str, str] = field(default_factory=dict)  # the base's name, and its fingerprint then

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
            layer = name.removesuffix(A).removesuffix(B)
            is_half_a_pair = (layer + A in self.tensors) != (layer + B in self.tensors)
            if fitting.get(name) != tensor.shape or is_half_a_pair:
                raise UserError(
                    f"the adapter's {name} does not fit {self.base}; merge it with PEFT and give the result"
                )


def check_settings(config_file: Path, settings: dict[str, Any]) -> None:
    known = [*KNOWN_SETTINGS.split(), *ALLOWED_VALUES]
    refused = [name for name, allowed in ALLOWED_VALUES.items() if settings.get(name) not in allowed]
    refused += [name for name, value in settings.items() if value and name not in known]
    tables = settings.get("trainable_token_indices")
    if isinstance(tables, dict) and len(set(map(tuple, tables.values()))) > 1:  # each table has tokens of its own
        refused.append("trainable_token_indices")
    if refused:
        raise UserError(
            f"{config_file}: {refused[0]} = {settings.get(refused[0])} is not implemented; merge the adapter with "
            "PEFT and give the result"
        )
    for name in ("base_model_name_or_path", "r", "lora_alpha"):
        if not settings.get(name):
            raise UserError(f"{config_file} has no {name}; fill it in")


def read_adapter(config_file: Path, tensor_file: Path) -> Adapter:
    settings = read_json(config_file)
    check_settings(config_file, settings)
    base, token_ids = settings["base_model_name_or_path"], settings.get("trainable_token_indices") or []
    stored = open_file(tensor_file)[0]
    tensors = {usual_spelling(name.removeprefix(PREFIX)): read().float().clone() for name, read in stored.items()}
    of_base = {}
    if tensor_file.suffix == ".safetensors":
        with safe_open(tensor_file, "pt") as file:
            of_base = json.loads((file.metadata() or {}).get("nanosft", "{}"))
    return Adapter(
        base=f"{base}@{settings['revision']}" if settings.get("revision") and is_hub_name(base) else base,
        rank=settings["r"],
        alpha=settings["lora_alpha"] * (math.sqrt(settings["r"]) if settings.get("use_rslora") else 1),
        token_ids=next(iter(token_ids.values())) if isinstance(token_ids, dict) else token_ids,
        tensors=tensors,
        **of_base,
    )


def write_adapter(folder: Path, adapter: Adapter, config: GPTConfig) -> None:
    tables = [name.removesuffix(ROWS).rpartition(".")[2] for name in adapter.tensors if name.endswith(ROWS)]
    base, revision = split_revision(adapter.base)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "lora_dropout": adapter.dropout,
        "target_modules": adapter.layers,
        "fan_in_fan_out": architecture_of(config).transposed,
        "trainable_token_indices": dict.fromkeys(tables, adapter.token_ids) or None,
    }
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2))
    of_base = json.dumps({name: getattr(adapter, name) for name in ("n_head", "rope_scale", "quantize", "trained_on")})
    tensors = {PREFIX + name: tensor for name, tensor in adapter.tensors.items()}
    write_safetensors(folder / "adapter_model.safetensors", tensors, {"nanosft": of_base})
