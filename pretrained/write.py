"""Writes a model as a Hugging Face folder, and as a bare PyTorch state dict."""

import json
import math
from pathlib import Path

import torch
from torch import Tensor

from pretrained.adapter import A, write_adapter
from pretrained.architectures import tensor_shapes, text_only, their_layers, to_theirs
from pretrained.model_config import write_config
from pretrained.read import Weights
from pretrained.template import Template
from pretrained.tensor_files import write_safetensors
from pretrained.tokenizer_files import save_tokenizer
from util import UserError, atomic_file

SHARD_BYTES = 2 * 10**9  # the host holds one shard at a time


def write_description(folder: Path, weights: Weights, template: Template, dtype: torch.dtype = torch.float32) -> None:
    """The tokenizer, template and stop tokens, and either the adapter or the model's config."""
    save_tokenizer(template, folder, weights.small_files, weights.config.block_size)
    if weights.adapter:
        write_adapter(folder, weights.adapter, weights.config)
        if not weights.adapter.rope_scale:  # the one change to the base that PEFT's own files cannot hold
            return
    config, stop = write_config(text_only(weights.config), weights.hf_config), template.stop_ids[0]
    config.setdefault("bos_token_id", template.tokenizer.whole_tokens.get(template.tokenizer.bos, stop))
    if not (isinstance(config.get("eos_token_id"), list) and stop in config["eos_token_id"]):
        config["eos_token_id"] = stop
    config["dtype"] = config["torch_dtype"] = str(dtype).removeprefix("torch.")  # transformers 5's name, and 4's
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def plan_shards(shapes: dict[str, torch.Size], dtype: torch.dtype) -> list[list[str]]:
    shards: list[list[str]] = []
    room = 0
    for name, shape in shapes.items():
        size = shape.numel() * dtype.itemsize
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= size
    return shards


def rounded(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = tensor.to(dtype)
    if dtype == torch.float16 and tensor.isinf().any():
        raise UserError(f"{name} has values too large for float16; use --dtype bfloat16")
    return tensor


def write_model(folder: Path, weights: Weights, template: Template, dtype: torch.dtype = torch.float32) -> None:
    """Reads each tensor once, in the order of `tensor_shapes`."""
    config = text_only(weights.config)
    shards = plan_shards(tensor_shapes(config), dtype)
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, names in enumerate(shards, start=1):
        tensors: dict[str, Tensor] = {}
        for name in names:
            theirs = to_theirs(config, name, weights.read(name))
            tensors |= {part: rounded(part, tensor, dtype).contiguous() for part, tensor in theirs.items()}
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        write_safetensors(folder / file, tensors)
        weight_map |= dict.fromkeys(tensors, file)
        total_size += sum(tensor.nbytes for tensor in tensors.values())
    if len(shards) > 1:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    write_description(folder, weights, template, dtype)


def rounding_of_update(weights: Weights, dtype: torch.dtype) -> float | None:
    """How far the adapter's update is from what is left of it in this dtype, over the update's norm."""
    if not (adapter := weights.adapter):
        return None
    squared_error = squared_update = 0.0
    for name in tensor_shapes(weights.config):
        if any(part + A in adapter.tensors for part in their_layers(weights.config, name.rpartition(".")[0])):
            base = weights.read(name).float()
            tuned = adapter.merge(weights.config, name, base)
            update, kept = tuned - base, tuned.to(dtype).float() - base.to(dtype).float()
            squared_error += (kept - update).square().sum().item()
            squared_update += update.square().sum().item()
    return math.sqrt(squared_error / squared_update) if squared_update else 0.0


def write_state_dict(path: Path, weights: Weights, layout: dict[str, tuple[str, bool]]) -> None:
    """With the names and the layout of the file that the run started from."""
    tensors = {name: weights.read(name).clone() for name in tensor_shapes(weights.config)}
    tensors.setdefault("lm_head.weight", tensors["transformer.wte.weight"])
    state = {name: (tensors[ours].T if flip else tensors[ours]).contiguous() for name, (ours, flip) in layout.items()}
    with atomic_file(path) as draft, draft.open("wb") as file:
        torch.save(state, file)
