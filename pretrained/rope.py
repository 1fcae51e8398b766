"""A config.json's rotary positions. Each kind of scaling comes down to a slowdown for each pair, and one gain."""

import math
from typing import Any

from pretrained.records import ARCHITECTURES, Settings, with_defaults

ROPE_KEYS = ("rope_parameters", "rope_scaling", "original_max_position_embeddings")
ORIGINAL = "original_max_position_embeddings"  # the context before it was stretched
KEYS_OF_TYPE = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "truncate", "finetuned"),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
}
KEYS_OF_ANY_TYPE = ("rope_type", "rope_theta", "partial_rotary_factor", ORIGINAL)


def rope_of(settings: Settings, layer_type: str = "full_attention") -> Settings:
    """One dict, from transformers 4's rope_theta and rope_scaling or from transformers 5's rope_parameters."""
    parameters = settings.get("rope_parameters") or {}
    if "full_attention" in parameters:  # Gemma's are by the type of the layer
        parameters = parameters.get(layer_type) or {}
    if layer_type == "sliding_attention":
        rope = {"rope_theta": settings["rope_local_base_freq"]} | parameters
    else:
        rope = {name: settings[name] for name in ("rope_theta", "partial_rotary_factor") if settings.get(name)}
        rope |= {name: value for name, value in parameters.items() if value is not None}
        if scaling := settings.get("rope_scaling"):
            rope |= scaling | {"rope_type": scaling.get("rope_type") or scaling.get("type")}
    older_name = rope.pop("type", None)
    kind = rope.get("rope_type") or older_name or "default"
    is_early_phi = settings["model_type"] == "phi3" and kind in ("su", "yarn")
    return rope | {"rope_type": "longrope" if is_early_phi else kind}


def in_both_layouts(settings: Settings) -> Settings:
    """The keys that transformers 4 reads and the one that transformers 5 reads, to the same effect."""
    rope = rope_of(settings)
    keys: Settings = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    scaling = {name: value for name, value in rope.items() if name not in keys}
    keys["rope_scaling"] = settings.get("rope_scaling") or (None if rope["rope_type"] == "default" else scaling)
    if "rope_local_base_freq" not in settings:
        return keys | {"rope_parameters": rope}
    local = rope_of(settings, "sliding_attention")
    by_layer_type = {"full_attention": rope, "sliding_attention": local}
    return keys | {"rope_parameters": by_layer_type, "rope_local_base_freq": local["rope_theta"]}


def original_context(settings: Settings) -> int:
    return settings.get(ORIGINAL) or rope_of(settings).get(ORIGINAL) or settings["max_position_embeddings"]


def context_length(settings: Settings) -> int:
    """The most tokens that a config.json's model can read. Its key may give the context before it was stretched."""
    settings = with_defaults(settings)
    rope, positions = rope_of(settings), settings[ARCHITECTURES[settings["model_type"]].keys["block_size"]]
    if rope["rope_type"] == "linear" and "rope_local_base_freq" not in settings:  # Gemma's is stretched already
        return round(positions * rope["factor"])
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        return max(positions, round(original_context(settings) * rope["factor"]))
    return positions


def blend(factor: float, unscaled_share: float) -> float:
    """The slowdown of a frequency that is part its own, and part slowed by `factor`."""
    share = min(max(unscaled_share, 0.0), 1.0)
    return 1 / (share + (1 - share) / factor)


def llama3_slowdowns(rope: Settings, pairs: int, context: int) -> list[float]:
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    turns = [context / (2 * math.pi * rope["rope_theta"] ** (pair / pairs)) for pair in range(pairs)]
    return [blend(rope["factor"], (count - low) / (high - low)) for count in turns]


def yarn_slowdowns(rope: Settings, pairs: int, context: int, factor: float) -> list[float]:
    def pair_that_turns(times: float) -> float:
        return pairs * math.log(context / (2 * math.pi * times)) / math.log(rope["rope_theta"])

    fast, slow = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    return [blend(factor, 1 - (pair - fast) / ((slow - fast) or 0.001)) for pair in range(pairs)]


def rope_fields(settings: Settings, head_size: int) -> dict[str, Any]:
    """Those of GPTConfig."""
    rope, context = rope_of(settings), original_context(settings)
    kind, pairs = rope["rope_type"], int(head_size * rope.get("partial_rotary_factor", 1.0)) // 2
    factor = rope.get("factor") or settings["max_position_embeddings"] / context
    fields, slowdowns, gain = {"rope_theta": rope["rope_theta"]}, [1.0] * pairs, 1.0
    if kind == "linear":
        slowdowns = [rope["factor"]] * pairs
    elif kind == "llama3":
        slowdowns = llama3_slowdowns(rope, pairs, context)
    elif kind == "yarn":
        slowdowns = yarn_slowdowns(rope, pairs, context, factor)
        gain = 1 + 0.1 * math.log(max(factor, 1))
    elif kind == "longrope":
        slowdowns = rope["short_factor"]
        gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(context))
        fields |= {"short_context": context, "long_rope_slowdowns": tuple(rope["long_factor"])}
    if "rope_local_base_freq" in settings:
        fields["window_rope_theta"] = rope_of(settings, "sliding_attention")["rope_theta"]
        # Gemma divides scores by the root of this number and not of the head size. Queries and keys share the change.
        gain = (head_size / settings["query_pre_attn_scalar"]) ** 0.25
    return fields | {"rope_slowdowns": tuple(slowdowns), "rope_gain": rope.get("attention_factor") or gain}
