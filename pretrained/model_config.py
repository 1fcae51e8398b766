"""config.json -> GPTConfig and back, by the architecture's record. A setting that we do not know is refused."""

from dataclasses import replace
from typing import Any

from model import GPTConfig
from pretrained import rope
from pretrained.architectures import architecture_of
from pretrained.records import (
    ARCHITECTURES,
    Architecture,
    Settings,
    has_rope,
    language_model_of,
    unsupported,
    with_defaults,
)
from util import UserError

# These do not change a model's output: they are for training, generation or other programs. So are _private keys.
HARMLESS = """architectures model_type auto_map dtype torch_dtype transformers_version transformers.js_config
    unsloth_fixed unsloth_version model_name name_or_path finetuning_task task_specific_params problem_type
    id2label label2id num_labels tokenizer_class prefix custom_pipelines attn_implementation use_flash_attention
    initializer_range pretraining_tp gradient_checkpointing chunk_size_feed_forward torchscript tf_legacy_loss
    use_bfloat16 is_decoder attention_dropout attn_pdrop embd_pdrop resid_pdrop classifier_dropout
    return_dict output_attentions output_hidden_states output_past output_scores use_cache cache_implementation
    bos_token_id eos_token_id pad_token_id sep_token_id unk_token_id decoder_start_token_id
    do_sample temperature top_k top_p typical_p max_length min_length max_new_tokens num_beams num_beam_groups
    early_stopping diversity_penalty repetition_penalty length_penalty no_repeat_ngram_size bad_words_ids
    encoder_no_repeat_ngram_size num_return_sequences return_dict_in_generate remove_invalid_values
    forced_bos_token_id forced_eos_token_id suppress_tokens begin_suppress_tokens"""
ONLY_VALUES: Settings = dict.fromkeys(("add_cross_attention", "is_encoder_decoder", "tie_encoder_decoder"), False)
ONLY_VALUES |= {"is_causal": True, "pruned_heads": {}}
# These name code or a release that a saved model does not have, or cut a pipeline's answers to 50 tokens.
STALE = ("auto_map", "transformers_version", "_name_or_path", "task_specific_params")


def check_settings(settings: Settings, architecture: Architecture) -> None:
    only_values = ONLY_VALUES | architecture.only_values
    known = {*HARMLESS.split(), *architecture.other_keys.split(), *architecture.keys.values(), *architecture.defaults}
    known |= {*only_values, *(rope.ROPE_KEYS if architecture.rope_types else ())}
    for name, value in settings.items():
        if value is not None and name not in known and not name.startswith("_"):
            raise UserError(
                f"config.json has {name} = {value}, which nanoSFT does not implement for {settings['model_type']}; if "
                "it does not change the model's output, delete it from a local copy of the model"
            )
        if value is not None and only_values.get(name, value) != value:
            raise unsupported(f"{name} = {value}")
    if (activation := settings[architecture.keys["activation"]]) not in architecture.activations:
        raise unsupported(f"{architecture.keys['activation']} = {activation}")
    if others := set(settings.get("layer_types") or ()) - {"full_attention", "sliding_attention"}:
        raise unsupported(f"the layer type {min(others)}")
    if "qkv_bias" not in architecture.always and bool(settings.get("attention_bias")) != bool(settings.get("mlp_bias")):
        raise unsupported("attention_bias without mlp_bias, or the reverse,")


def check_rope(parameters: Settings, types: tuple[str, ...], may_be_partial: bool) -> None:
    if (kind := parameters["rope_type"]) not in types:
        raise unsupported(f"the RoPE type {kind}")
    known = (*rope.KEYS_OF_ANY_TYPE, *rope.KEYS_OF_TYPE[kind])
    if others := [name for name, value in parameters.items() if value is not None and name not in known]:
        raise unsupported(f"the RoPE setting {others[0]}")
    if parameters.get("partial_rotary_factor", 1.0) != 1.0 and not may_be_partial:
        raise unsupported("partial_rotary_factor")


def window_fields(settings: Settings, architecture: Architecture, config: GPTConfig) -> dict[str, Any]:
    window = settings.get("sliding_window") if settings.get("use_sliding_window", True) else None
    if types := settings.get("layer_types"):
        layers = [layer for layer, kind in enumerate(types) if kind == "sliding_attention"]
    else:
        layers = [layer for layer in range(config.n_layer) if architecture.has_window(settings, layer)]
    # Phi's is longer than its context. Without it, every fast attention can be used.
    is_never_reached = window and window >= config.block_size and not config.window_rope_theta
    return {"window": window, "window_layers": tuple(layers)} if window and layers and not is_never_reached else {}


def read_config(settings: Settings) -> GPTConfig:
    settings = with_defaults(settings)
    architecture = ARCHITECTURES[settings["model_type"]]
    check_settings(settings, architecture)
    fields = {ours: settings[key] for ours, key in architecture.keys.items()}
    fields = {name: value for name, value in fields.items() if value is not None}  # GPTConfig derives those
    fields |= {
        "activation": architecture.activations[fields["activation"]],
        "block_size": rope.context_length(settings),
    }
    config = GPTConfig(architecture=settings["model_type"], **fields | architecture.always)
    if not architecture.rope_types:
        return config
    check_rope(rope.rope_of(settings), architecture.rope_types, "partial_rotary_factor" in architecture.defaults)
    if "rope_local_base_freq" in settings:
        check_rope(rope.rope_of(settings, "sliding_attention"), ("default",), may_be_partial=False)
    no_rope_layers = tuple(layer for layer in range(config.n_layer) if not has_rope(settings, layer))
    config = replace(config, no_rope_layers=no_rope_layers, **rope.rope_fields(settings, config.head_size))
    return replace(config, **window_fields(settings, architecture, config))


def with_linear_rope(settings: Settings, factor: float) -> Settings:
    """max_position_embeddings stays, since vLLM multiplies it by the factor."""
    full = with_defaults(settings) if settings else {}
    is_plain = "rope_theta" in full and "rope_local_base_freq" not in full and full["model_type"] != "phi3"
    if not is_plain or rope.rope_of(full)["rope_type"] not in ("default", "linear"):
        raise UserError("rope_scale needs plain rotary positions, and this model's are learned or of another kind")
    scaled = {"rope_scaling": {"rope_type": "linear", "factor": factor}}
    return settings | rope.in_both_layouts(full | scaled)


def write_config(config: GPTConfig, original: Settings) -> Settings:
    """The config.json that the model came with, if any, changed only where `config` now differs from it."""
    architecture = architecture_of(config)
    settings = {name: value for name, value in language_model_of(original).items() if name not in STALE}
    settings |= {"model_type": config.architecture, "architectures": [architecture.model_class]}
    before = read_config(original) if original else None
    for ours, key in architecture.keys.items():
        value = getattr(config, ours)
        if before is None or getattr(before, ours) != value:
            names = [theirs for theirs, name in architecture.activations.items() if name == value]
            settings[key] = names[0] if ours == "activation" else value
    if not architecture.rope_types:
        return settings | {"n_ctx": config.block_size}  # the name that llama.cpp reads
    if original["model_type"] == "gemma3":  # it leaves out keys that other programs expect of a text model
        settings = architecture.defaults | settings
    return settings | rope.in_both_layouts(with_defaults(settings))
