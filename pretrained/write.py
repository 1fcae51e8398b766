"""Writes a model as a Hugging Face folder, and as a bare PyTorch state dict."""

import json
from pathlib import Path

import torch
from torch import Tensor

from pretrained.adapter import write_adapter
from pretrained.architectures import tensor_shapes, to_theirs, write_config
from pretrained.read import Weights
from pretrained.template import Template
from pretrained.tensor_files import write_safetensors
from pretrained.tokenizer_files import save_tokenizer
from util import atomic_file

SHARD_BYTES = 2 * 10**9  # the host holds one shard at a time


def write_description(folder: Path, weights: Weights, template: Template) -> None:
    """The tokenizer, template and stop tokens, and either the adapter or the model's config."""
    save_tokenizer(template, folder)
    if weights.adapter:
        return write_adapter(folder, weights.adapter, weights.config)
    stop = template.stop_ids[0]
    config = {"bos_token_id": stop} | write_config(weights.config, weights.hf_config) | {"eos_token_id": stop}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def write_model(folder: Path, weights: Weights, template: Template) -> None:
    config, shapes = weights.config, tensor_shapes(weights.config)
    shards: list[list[str]] = [[]]
    for name in shapes:
        if shards[-1] and 4 * sum(shapes[member].numel() for member in [*shards[-1], name]) > SHARD_BYTES:
            shards.append([])
        shards[-1].append(name)
    index: dict[str, str] = {}
    for number, names in enumerate(shards, start=1):
        tensors: dict[str, Tensor] = {}
        for name in names:
            tensors |= to_theirs(config, name, weights.read(name).float())
            if not config.rope_theta and not config.bias and (".h." in name or "ln_f" in name):
                tensors[name.replace(".weight", ".bias")] = torch.zeros(shapes[name][0])  # transformers' GPT-2 has them
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        write_safetensors(folder / file, tensors)
        index |= dict.fromkeys(tensors, file)
    if len(shards) > 1:
        total = {"total_size": 4 * sum(shape.numel() for shape in shapes.values())}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": total, "weight_map": index}))
    write_description(folder, weights, template)


def write_state_dict(path: Path, weights: Weights, layout: dict[str, tuple[str, bool]]) -> None:
    """With the names and the layout of the file that the run started from."""
    tensors = {name: weights.read(name).clone() for name in tensor_shapes(weights.config)}
    tensors.setdefault("lm_head.weight", tensors["transformer.wte.weight"])
    state = {name: (tensors[ours].T if flip else tensors[ours]).contiguous() for name, (ours, flip) in layout.items()}
    with atomic_file(path) as draft, draft.open("wb") as file:
        torch.save(state, file)
