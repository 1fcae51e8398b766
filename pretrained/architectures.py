"""Translates between transformers' configs and tensor names and ours."""

import re
from typing import Any

import torch
from torch import Tensor

from model import GPT, GPTConfig
from util import UserError

LLAMA_FAMILY = ("llama", "mistral", "qwen2", "qwen3")
GELUS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")  # the first is exact, and the others use tanh
# Settings that we implement in their usual value only.
USUAL = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "hidden_act": "silu",
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
}
# Where we hold several of their layers as one matrix, its rows are theirs in this order.
LLAMA_LAYERS = {
    "transformer.wte": ["model.embed_tokens"],
    "transformer.ln_f": ["model.norm"],
    "lm_head": ["lm_head"],
    "ln_1": ["input_layernorm"],
    "ln_2": ["post_attention_layernorm"],
    "attn.c_attn": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attn.c_proj": ["self_attn.o_proj"],
    "attn.q_norm": ["self_attn.q_norm"],
    "attn.k_norm": ["self_attn.k_norm"],
    "mlp.c_fc": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.c_proj": ["mlp.down_proj"],
}


def unsupported(what: str) -> UserError:
    return UserError(f"{what} is not implemented; nanoSFT loads unquantised gpt2, {', '.join(LLAMA_FAMILY)} models")


def read_config(theirs: dict[str, Any]) -> GPTConfig:
    if theirs.get("model_type") not in ("gpt2", *LLAMA_FAMILY):
        raise unsupported(f"the architecture {theirs.get('model_type')}")
    for name, usual in USUAL.items():
        if theirs.get(name) not in (usual, None):
            raise unsupported(f"{name} = {theirs[name]}")
    return read_gpt2_config(theirs) if theirs["model_type"] == "gpt2" else read_llama_config(theirs)


def read_gpt2_config(theirs: dict[str, Any]) -> GPTConfig:
    if (activation := theirs.get("activation_function", "gelu_new")) not in GELUS:
        raise unsupported(f"the activation {activation}")
    return GPTConfig(
        block_size=theirs["n_positions"],
        vocab_size=theirs["vocab_size"],
        n_layer=theirs["n_layer"],
        n_head=theirs["n_head"],
        n_embd=theirs["n_embd"],
        n_hidden=theirs.get("n_inner") or 0,
        norm_eps=theirs.get("layer_norm_epsilon", 1e-5),
        activation="gelu" if activation == "gelu" else "gelu_tanh",
        tied_head=theirs.get("tie_word_embeddings", True),
    )


def read_llama_config(theirs: dict[str, Any]) -> GPTConfig:
    # transformers 4 writes rope_theta and rope_scaling; transformers 5 writes rope_parameters.
    rope: dict[str, Any] = {"rope_theta": theirs.get("rope_theta") or 10000.0}
    rope |= (theirs.get("rope_parameters") or {}) | (theirs.get("rope_scaling") or {})
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ("default", "linear", "llama3"):
        raise unsupported(f"the RoPE type {kind}")
    if rope.get("partial_rotary_factor", 1.0) != 1.0:
        raise unsupported("partial_rotary_factor")
    if bool(theirs.get("attention_bias")) != bool(theirs.get("mlp_bias")):
        raise unsupported("attention_bias without mlp_bias, or the reverse,")
    band = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    return GPTConfig(
        block_size=theirs["max_position_embeddings"],
        vocab_size=theirs["vocab_size"],
        n_layer=theirs["num_hidden_layers"],
        n_head=theirs["num_attention_heads"],
        n_embd=theirs["hidden_size"],
        n_kv_head=theirs.get("num_key_value_heads") or 0,
        head_size=theirs.get("head_dim") or 0,
        n_hidden=theirs["intermediate_size"],
        bias=bool(theirs.get("mlp_bias")),
        qkv_bias=theirs["model_type"] == "qwen2",
        norm="rms",
        norm_eps=theirs.get("rms_norm_eps", 1e-6),
        qk_norm=theirs["model_type"] == "qwen3",
        activation="swiglu",
        tied_head=theirs.get("tie_word_embeddings", False),
        rope_theta=rope["rope_theta"],
        rope_scale=1.0 if kind == "default" else rope["factor"],
        rope_band=(rope[band[0]], rope[band[1]], rope[band[2]]) if kind == "llama3" else None,
    )


def sliding_window(theirs: dict[str, Any]) -> int | None:
    if theirs.get("model_type") == "mistral":
        return theirs.get("sliding_window", 4096)
    return theirs.get("sliding_window") if theirs.get("use_sliding_window") else None


def write_config(config: GPTConfig, original: dict[str, Any]) -> dict[str, Any]:
    """`original` is the config that the model came with, if any; what we do not use of it is kept."""
    stale = ("task_specific_params", "auto_map", "transformers_version", "_name_or_path")
    theirs = {name: value for name, value in original.items() if name not in stale}
    theirs |= {"vocab_size": config.vocab_size, "tie_word_embeddings": config.tied_head}
    theirs |= {"dtype": "float32", "torch_dtype": "float32", "use_cache": True}
    if not config.rope_theta:
        return theirs | {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "n_positions": config.block_size,
            "n_ctx": config.block_size,
            "n_layer": config.n_layer,
            "n_head": config.n_head,
            "n_embd": config.n_embd,
            "n_inner": config.n_hidden,
            "layer_norm_epsilon": config.norm_eps,
            "activation_function": "gelu" if config.activation == "gelu" else "gelu_new",
        }
    scaling: dict[str, Any] = {"rope_type": "linear", "factor": config.rope_scale} if config.rope_scale != 1 else {}
    if config.rope_band:
        low, high, context = config.rope_band
        scaling = {"rope_type": "llama3", "factor": config.rope_scale, "low_freq_factor": low, "high_freq_factor": high}
        scaling["original_max_position_embeddings"] = context
    return theirs | {
        "max_position_embeddings": config.block_size,
        "rope_theta": config.rope_theta,
        "rope_scaling": scaling or None,
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta} | scaling,
    }


def tensor_shapes(config: GPTConfig) -> dict[str, torch.Size]:
    """Our tensors. A tied head is not listed."""
    with torch.device("meta"):
        return {name: parameter.shape for name, parameter in GPT(config).named_parameters()}


def their_layers(config: GPTConfig, layer: str) -> list[str]:
    if not config.rope_theta:
        return [layer]
    if inside := re.fullmatch(r"transformer\.h\.(\d+)\.(.+)", layer):
        return [f"model.layers.{inside[1]}.{part}" for part in LLAMA_LAYERS[inside[2]]]
    return LLAMA_LAYERS[layer]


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


def is_in_a_block(their_layer: str) -> bool:
    return their_layer.startswith(("transformer.h.", "model.layers."))


def is_transposed(config: GPTConfig, name: str) -> bool:
    """transformers' GPT-2 stores the blocks' matrices as (in, out)."""
    return not config.rope_theta and name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight"))


def to_theirs(config: GPTConfig, name: str, tensor: Tensor) -> dict[str, Tensor]:
    layer, _, kind = name.rpartition(".")
    parts = split_rows(config, layer, tensor)
    tensors = {f"{part}.{kind}": rows.T if is_transposed(config, name) else rows for part, rows in parts.items()}
    if config.norm == "layer" and not config.bias and (is_in_a_block(layer) or layer == "transformer.ln_f"):
        tensors[f"{layer}.bias"] = torch.zeros(len(tensor))  # transformers' GPT-2 always has them
    return tensors
