"""Translates between transformers' tensors and ours, by the architecture's record."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from model import GPT, GPTConfig
from pretrained.records import ARCHITECTURES, Architecture

# Other spellings that files have for a record's names.
OTHER_SPELLINGS = {
    r"^(?=(wte|wpe|h|ln_f)\.)": "transformer.",
    r"^language_model\.model\.": "model.language_model.",
    r"^language_model\.lm_head\.": "lm_head.",
}
NOT_WEIGHTS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")
VISION_WEIGHTS = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


def architecture_of(config: GPTConfig) -> Architecture:
    return ARCHITECTURES[config.architecture]


def text_only(config: GPTConfig) -> GPTConfig:
    """The language model of a gemma3 checkpoint, as a model of its own."""
    return replace(config, architecture="gemma3_text") if config.architecture == "gemma3" else config


def usual_spelling(their_name: str) -> str:
    for pattern, usual in OTHER_SPELLINGS.items():
        their_name = re.sub(pattern, usual, their_name)
    return their_name


def tensor_shapes(config: GPTConfig) -> dict[str, torch.Size]:
    """Our tensors. A tied head is not listed."""
    with torch.device("meta"):
        return {name: parameter.shape for name, parameter in GPT(config).named_parameters()}


def their_layers(config: GPTConfig, layer: str) -> list[str]:
    architecture = architecture_of(config)
    if not (inside := re.fullmatch(r"transformer\.(?:h\.(\d+)\.)?(.+)", layer)):
        return [layer]  # the head
    block, name = inside.groups()
    parent = f"{architecture.body}.{architecture.blocks}.{block}" if block else architecture.body
    return [f"{parent}.{part}" for part in architecture.layers.get(name, [name])]


def their_names(config: GPTConfig, name: str) -> list[str]:
    layer, _, kind = name.rpartition(".")
    return [f"{part}.{kind}" for part in their_layers(config, layer)]


def split_rows(config: GPTConfig, layer: str, tensor: Tensor) -> dict[str, Tensor]:
    """The rows of one of our layers, by their layer."""
    parts = their_layers(config, layer)
    if len(parts) == 3:
        heads = (config.n_head, config.n_kv_head, config.n_kv_head)
        return dict(zip(parts, tensor.split([count * config.head_size for count in heads]), strict=True))
    return dict(zip(parts, tensor.chunk(len(parts)), strict=True))


def their_matrices(config: GPTConfig) -> dict[str, tuple[int, int]]:
    """The (out, in) of each of their linear and embedding layers."""
    matrices: dict[str, tuple[int, int]] = {}
    for name, shape in tensor_shapes(config).items():
        if len(shape) == 2:
            parts = split_rows(config, name.removesuffix(".weight"), torch.arange(shape[0]))
            matrices |= {part: (len(rows), shape[1]) for part, rows in parts.items()}
    return matrices


def is_in_a_block(layer: str) -> bool:
    return bool(re.search(r"\.\d+\.", layer))


def is_transposed(config: GPTConfig, name: str) -> bool:
    return architecture_of(config).transposed and name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight"))


def from_theirs(config: GPTConfig, name: str, parts: list[Tensor]) -> Tensor:
    """Our tensor, from those that `their_names` lists."""
    tensor = torch.cat(parts) if len(parts) > 1 else parts[0]
    if (offset := architecture_of(config).norm_offset) and tensor.dim() == 1 and name.endswith("weight"):
        return tensor.float() + offset
    return tensor.T if is_transposed(config, name) else tensor


def to_theirs(config: GPTConfig, name: str, tensor: Tensor) -> dict[str, Tensor]:
    layer, _, kind = name.rpartition(".")
    if (offset := architecture_of(config).norm_offset) and tensor.dim() == 1 and kind == "weight":
        tensor = tensor - offset
    parts = split_rows(config, layer, tensor)
    tensors = {f"{part}.{kind}": rows.T if is_transposed(config, name) else rows for part, rows in parts.items()}
    if config.architecture == "gpt2" and not config.bias and (is_in_a_block(layer) or layer == "transformer.ln_f"):
        tensors[f"{layer}.bias"] = torch.zeros(len(tensor))  # transformers' GPT-2 always has them
    return tensors
