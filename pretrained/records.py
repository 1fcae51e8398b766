"""One record for each of transformers' architectures that we load: its config keys and its tensor names.

It imports no torch, so that preparing data can read a model's config and still start at once."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from util import UserError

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
VISION_KEYS = "text_config vision_config boi_token_index eoi_token_index image_token_index mm_tokens_per_image"


def has_rope(settings: Settings, layer: int) -> bool:
    if settings.get("no_rope_layers"):
        return bool(settings["no_rope_layers"][layer])  # despite its name, 1 marks a layer that rotates
    return "no_rope_layer_interval" not in settings or (layer + 1) % settings["no_rope_layer_interval"] != 0


def unsupported(what: str) -> UserError:
    return UserError(f"{what} is not implemented; nanoSFT loads {', '.join(ARCHITECTURES)} models")


def kind_of_model(settings: Settings) -> str:
    """Names what we lack, for an architecture that has no record."""
    text = settings | (settings.get("text_config") or {})
    if any("expert" in name and value for name, value in text.items()):
        return "a mixture of experts"
    if {"linear_attention", "mamba", "conv"} & set(text.get("layer_types") or ()) or "state_size" in text:
        return "linear attention"
    return "a model for images" if "vision_config" in settings else "the architecture"


def language_model_of(settings: Settings) -> Settings:
    if settings.get("model_type") != "gemma3":
        return settings
    outer = {name: value for name, value in settings.items() if name not in VISION_KEYS.split()}
    inner = settings.get("text_config") or {}
    tokens = {name: value for name, value in outer.items() if name.endswith("_token_id") and value is not None}
    return outer | inner | tokens | {"model_type": "gemma3"}


def with_defaults(settings: Settings) -> Settings:
    if settings.get("model_type") not in ARCHITECTURES:
        raise unsupported(f"{kind_of_model(settings)} ({settings.get('model_type')})")
    return ARCHITECTURES[settings["model_type"]].defaults | language_model_of(settings)
