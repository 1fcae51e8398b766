"""One record for each of transformers' architectures that we load: its config keys and its tensor names."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from model import GPT, GPTConfig

Settings = dict[str, Any]  # a config.json


@dataclass(frozen=True)
class Architecture:
    model_class: str
    keys: dict[str, str]  # a field of GPTConfig -> its key in config.json
    defaults: Settings  # what transformers takes for a key that is left out
    always: dict[str, Any]  # the fields of GPTConfig that have no key
    activations: dict[str, str]  # their name -> ours
    only_values: Settings = field(default_factory=dict)  # keys that we implement in this one value
    other_keys: str = ""  # read in model_config.py or rope.py, or of no effect on the model's output
    rope_types: tuple[str, ...] = ()  # none: learned positions
    has_window: Callable[[Settings, int], bool] = lambda settings, layer: True  # where no layer_types are given
    # Our layer -> theirs. Where ours is several of theirs, its rows are theirs in this order.
    layers: dict[str, list[str]] = field(default_factory=dict)
    body: str = "transformer"
    blocks: str = "h"
    transposed: bool = False  # the blocks' matrices are stored as (in, out)
    norm_offset: float = 0.0  # a norm multiplies by its stored weight plus this


GPT2 = Architecture(
    "GPT2LMHeadModel",
    keys={
        "block_size": "n_positions",
        "vocab_size": "vocab_size",
        "n_layer": "n_layer",
        "n_head": "n_head",
        "n_embd": "n_embd",
        "n_hidden": "n_inner",
        "norm_eps": "layer_norm_epsilon",
        "activation": "activation_function",
        "tied_head": "tie_word_embeddings",
    },
    defaults={
        "n_inner": None,
        "layer_norm_epsilon": 1e-5,
        "activation_function": "gelu_new",
        "tie_word_embeddings": True,
    },
    always={},
    activations={"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu": "gelu"},
    only_values={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    other_keys="""n_ctx n_special predict_special_tokens reorder_and_upcast_attn summary_activation summary_type
        summary_first_dropout summary_proj_to_labels summary_use_proj""",
    transposed=True,
)
LLAMA = Architecture(
    "LlamaForCausalLM",
    keys={
        "block_size": "max_position_embeddings",
        "vocab_size": "vocab_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_embd": "hidden_size",
        "n_kv_head": "num_key_value_heads",
        "head_size": "head_dim",
        "n_hidden": "intermediate_size",
        "bias": "mlp_bias",
        "norm_eps": "rms_norm_eps",
        "activation": "hidden_act",
        "tied_head": "tie_word_embeddings",
    },
    defaults={
        "max_position_embeddings": 2048,
        "num_key_value_heads": None,
        "head_dim": None,
        "mlp_bias": False,
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "rope_theta": 10000.0,
    },
    always={"norm": "rms"},
    activations={"silu": "swiglu", "swish": "swiglu"},
    only_values={"partial_rotary_factor": 1.0, "rope_interleaved": False},
    other_keys="attention_bias layer_types is_llama_config max_sequence_length",
    rope_types=("default", "linear", "llama3", "yarn"),
    layers={
        "wte": ["embed_tokens"],
        "ln_f": ["norm"],
        "ln_1": ["input_layernorm"],
        "ln_2": ["post_attention_layernorm"],
        "attn.c_attn": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "attn.c_proj": ["self_attn.o_proj"],
        "attn.q_norm": ["self_attn.q_norm"],
        "attn.k_norm": ["self_attn.k_norm"],
        "mlp.c_fc": ["mlp.gate_proj", "mlp.up_proj"],
        "mlp.c_proj": ["mlp.down_proj"],
    },
    body="model",
    blocks="layers",
)
MISTRAL = replace(
    LLAMA,
    model_class="MistralForCausalLM",
    defaults=LLAMA.defaults | {"max_position_embeddings": 131072, "sliding_window": 4096},
)
QWEN2 = replace(
    LLAMA,
    model_class="Qwen2ForCausalLM",
    defaults=LLAMA.defaults
    | {"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28},
    always={"norm": "rms", "qkv_bias": True},
    only_values=LLAMA.only_values | {"use_mrope": False},
    other_keys="attention_bias layer_types seq_length",
    has_window=lambda settings, layer: layer >= settings["max_window_layers"],
)
QWEN3 = replace(
    QWEN2,
    model_class="Qwen3ForCausalLM",
    defaults=QWEN2.defaults | {"head_dim": 128},
    always={"norm": "rms", "qk_norm": True},
)
SMOLLM3 = replace(
    LLAMA,
    model_class="SmolLM3ForCausalLM",
    defaults=LLAMA.defaults
    | {"max_position_embeddings": 32768, "tie_word_embeddings": True, "rope_theta": 2e6}
    | {"use_sliding_window": False, "sliding_window": None, "no_rope_layers": None, "no_rope_layer_interval": 4},
    other_keys="attention_bias layer_types max_window_layers",
    has_window=lambda settings, layer: not has_rope(settings, layer),
)
PHI3 = replace(
    LLAMA,
    model_class="Phi3ForCausalLM",
    defaults=LLAMA.defaults
    | {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    | {"partial_rotary_factor": 1.0, "sliding_window": None},
    only_values={"lm_head_bias": False, "full_attn_mod": 1, "interpolate_factor": 1},
    rope_types=("default", "longrope"),
    layers=LLAMA.layers | {"attn.c_attn": ["self_attn.qkv_proj"], "mlp.c_fc": ["mlp.gate_up_proj"]},
)
GEMMA3_TEXT = replace(
    LLAMA,
    model_class="Gemma3ForCausalLM",
    keys=LLAMA.keys | {"activation": "hidden_activation"},
    # The text_config of a gemma3 checkpoint leaves out every key that has its default.
    defaults={
        "max_position_embeddings": 131072,
        "vocab_size": 262208,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "hidden_size": 2304,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "intermediate_size": 9216,
        "mlp_bias": False,
        "rms_norm_eps": 1e-6,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    },
    always={"norm": "rms", "qk_norm": True, "post_norms": True, "scaled_embedding": True},
    activations={"gelu_pytorch_tanh": "geglu"},
    only_values=LLAMA.only_values | {"use_bidirectional_attention": False},
    other_keys="attention_bias layer_types hidden_act",
    rope_types=("default", "linear"),
    has_window=lambda settings, layer: (layer + 1) % settings["sliding_window_pattern"] != 0,
    layers=LLAMA.layers
    | {
        "post_ln_1": ["post_attention_layernorm"],
        "ln_2": ["pre_feedforward_layernorm"],
        "post_ln_2": ["post_feedforward_layernorm"],
    },
    norm_offset=1.0,
)
ARCHITECTURES = {
    "gpt2": GPT2,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "smollm3": SMOLLM3,
    "phi3": PHI3,
    "gemma3_text": GEMMA3_TEXT,
    "gemma3": replace(GEMMA3_TEXT, body="model.language_model"),  # beside a vision model, which we leave out
}
# The spellings that files have for the names above.
OTHER_SPELLINGS = {
    r"^(?=(wte|wpe|h|ln_f)\.)": "transformer.",
    r"^language_model\.model\.": "model.language_model.",
    r"^language_model\.lm_head\.": "lm_head.",
}
NOT_WEIGHTS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")
VISION_WEIGHTS = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


def has_rope(settings: Settings, layer: int) -> bool:
    if settings.get("no_rope_layers"):
        return bool(settings["no_rope_layers"][layer])  # despite its name, 1 marks a layer that rotates
    return "no_rope_layer_interval" not in settings or (layer + 1) % settings["no_rope_layer_interval"] != 0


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
