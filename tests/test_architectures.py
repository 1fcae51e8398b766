"""Each architecture, window and kind of rotary scaling, against transformers and PEFT."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tiny import (
    assert_matches,
    load_engine,
    logits_of,
    make_model,
    make_rows,
    needs_transformers_5,
    options_for,
    plain_loop,
    reload,
    train,
    write_rows,
)

from inference.generate import stream
from pretrained.model_config import read_config
from util import UserError, read_json

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1, 2, 3, 5, 8, 13]}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
GEMMA = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"], "tie_word_embeddings": True}
GEMMA |= {"head_dim": 32, "query_pre_attn_scalar": 20, "rope_parameters": GEMMA_ROPE}
PHI = {"pad_token_id": None, "sliding_window": 30}
MODELS = {
    "mistral": ("mistral", {"sliding_window": 9}),
    "qwen2 with a window": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3 with yarn": ("qwen3", {"rope_parameters": YARN}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "pad_token_id": None, "tie_word_embeddings": True}),
    "phi3": ("phi3", PHI),
    "phi4-mini": ("phi3", PHI | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 24}),
    "gemma3_text": ("gemma3_text", GEMMA | {"pad_token_id": None}),
}


def make(name):
    architecture, settings = MODELS[name]
    return make_model(architecture, **json.loads(json.dumps(settings)))  # a copy, since transformers edits its dicts


def load(init="base"):
    return load_engine(init, options_for())


def assert_same_logits(ours, theirs):
    for length in (20, 500):
        torch.testing.assert_close(logits_of(ours, length), logits_of(theirs, length), atol=3e-4, rtol=0)


def edit_config(folder="base", drop=(), **changes):
    settings = read_json(Path(folder, "config.json")) | changes
    Path(folder, "config.json").write_text(json.dumps({key: settings[key] for key in settings if key not in drop}))


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_greedy_answers_match(name):
    theirs = make(name)
    engine = load()
    assert_same_logits(engine.model, theirs)
    generator = torch.Generator().manual_seed(0)
    prompts = {length: torch.randint(256, (length,), generator=generator).tolist() for length in (30, 45)}
    answers = list(stream(engine, prompts, options_for("--max_new_tokens 12")))
    for length, prompt in prompts.items():
        expected = theirs.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)[0, length:].tolist()
        assert [token for number, token in answers if number == length] == expected


@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.parametrize("name", MODELS)
def test_updates_match_and_transformers_loads_the_result(name, layout):
    theirs = make(name)
    make_rows()
    expected = plain_loop(theirs)
    run = train(f"--layout {layout} --save_interval 4")
    assert_matches(run, theirs, expected)
    assert_same_logits(load(run / "checkpoints/step-00000004").model, reload(run / "model"))


@pytest.mark.parametrize("name", MODELS)
def test_what_we_save_means_the_same_in_transformers_4s_keys(name):
    theirs = make(name)
    make_rows()
    folder = train("--learning_rate 0 --max_steps 1") / "model"
    edit_config(folder, drop=["rope_parameters"])
    assert_same_logits(reload(folder), theirs)
    assert_same_logits(load(folder).model, theirs)


@pytest.mark.parametrize("name", ["smollm3", "phi4-mini", "gemma3_text"])
def test_peft_loads_the_adapter(name):
    untuned = logits_of(make(name))
    make_rows()
    run = train("--use_peft --add_tokens sky")
    base, merged = reload("base"), reload(run / "model")
    base.resize_token_embeddings(merged.config.vocab_size, mean_resizing=False)
    adapted, idx = peft.PeftModel.from_pretrained(base, run / "adapter"), torch.tensor([[1, untuned.size(2), 2]])
    torch.testing.assert_close(adapted(idx).logits, merged(idx).logits, atol=1e-4, rtol=0)
    assert (logits_of(merged)[..., :-1] - untuned).abs().max() > 0.01


def test_the_language_model_inside_a_gemma3_checkpoint():
    text = make("gemma3_text").config
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    theirs = transformers.Gemma3ForConditionalGeneration(config).eval()
    theirs.save_pretrained("base")
    # As in Google's own files, keys that have their default are left out.
    sparse = read_json(Path("base/config.json"))["text_config"]
    edit_config(text_config={key: sparse[key] for key in sparse if key not in ("rms_norm_eps", "hidden_activation")})
    assert_same_logits(load().model, theirs)
    make_rows()
    run = train("--use_peft")
    merged = reload(run / "model")
    assert isinstance(merged, transformers.Gemma3ForCausalLM)
    assert (logits_of(merged) - logits_of(theirs)).abs().max() > 0.01
    assert_same_logits(peft.PeftModel.from_pretrained(theirs, run / "adapter"), merged)
    assert_same_logits(load(run / "adapter").model, merged)
    full = train("--save_interval 4", "full")
    assert_same_logits(load(full / "checkpoints/step-00000004").model, reload(full / "model"))


def test_windows_and_layers_without_rope_follow_from_older_configs():
    """They have no layer_types or no_rope_layers."""
    sizes = {"vocab_size": 9, "num_hidden_layers": 13, "num_attention_heads": 4, "hidden_size": 8}
    sizes |= {"intermediate_size": 8, "sliding_window": 5}
    for settings in (
        {"model_type": "gemma3_text"},
        {"model_type": "gemma3_text", "sliding_window_pattern": 4},
        {"model_type": "qwen2", "max_window_layers": 7},
        {"model_type": "qwen3", "max_window_layers": 7, "use_sliding_window": True},
        {"model_type": "smollm3", "use_sliding_window": True},
    ):
        ours, theirs = read_config(sizes | settings), transformers.AutoConfig.for_model(**sizes | settings)
        assert [layer in ours.window_layers for layer in range(13)] == ["slid" in kind for kind in theirs.layer_types]
        rotates = [layer not in ours.no_rope_layers for layer in range(13)]
        assert rotates == getattr(theirs, "no_rope_layers", [1] * 13)


@pytest.mark.parametrize(
    ("architecture", "notes"),
    [
        ("gpt2", {"n_ctx": 512, "_num_labels": 1, "n_special": 0, "task_specific_params": {"text-generation": {}}}),
        ("llama", {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {"a": 1}}),
        ("qwen2", {"use_mrope": False, "sliding_window": 8, "unsloth_fixed": True, "unsloth_version": "2025.3"}),
        ("smollm3", {"max_window_layers": 28, "pretraining_tp": 2}),
        ("phi3", {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "attention_bias": False}),
        ("gemma3_text", {"cache_implementation": "hybrid", "_sliding_window_pattern": 6}),
    ],
)
def test_the_harmless_keys_of_published_configs_are_accepted(architecture, notes):
    theirs = make_model(architecture, pad_token_id=None)
    edit_config(**notes)
    assert_same_logits(load().model, theirs)


@pytest.mark.parametrize(
    ("architecture", "named"),
    [
        ("mixtral", "mixture of experts"),
        ("qwen3_moe", "mixture of experts"),
        pytest.param("qwen3_5", "linear attention", marks=needs_transformers_5),
        ("mamba2", "linear attention"),
        ("qwen2_vl", "images"),
        ("gemma2", "architecture"),
    ],
)
def test_other_kinds_of_model_are_refused_by_name(architecture, named):
    with pytest.raises(UserError, match=rf"{named} \({architecture}\)"):
        read_config(transformers.AutoConfig.for_model(architecture).to_dict())


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {"logit_scale": 0.5}),
        ("llama", {"use_rope": False}),
        ("llama", {"rope_interleaved": True}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}),
        ("llama", {"rope_scaling": YARN | {"mscale": 0.7}}),
        ("gemma3_text", {"final_logit_softcapping": 30.0}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("qwen3", {"layer_types": ["linear_attention"] * 32}),
    ],
)
def test_a_setting_that_we_do_not_know_is_refused(architecture, changes):
    settings = transformers.AutoConfig.for_model(architecture).to_dict()
    read_config(settings)
    with pytest.raises(UserError, match="|".join([*changes, "dynamic", "mscale", "linear_attention"])):
        read_config(settings | changes)


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_longrope_goes_by_each_examples_own_length(layout):
    settings = PHI | {"rope_parameters": dict(LONGROPE), "original_max_position_embeddings": 100}
    theirs = make_model("phi3", **settings)
    rows = [{"instruction": f"sky {n}", "output": "Yes" if n % 2 else "red sky " * 12} for n in range(13)]
    write_rows("rows.jsonl", rows)
    expected = plain_loop(theirs)
    assert_matches(train(f"--layout {layout}"), theirs, expected)


@pytest.mark.parametrize("fast", [True, False])
def test_longrope_answers_that_grow_past_the_short_context(fast):
    theirs = make("phi4-mini")
    generator = torch.Generator().manual_seed(0)
    prompts = {length: torch.randint(256, (length,), generator=generator).tolist() for length in (5, 18, 21, 24, 30)}
    options = options_for(f"--max_new_tokens 12 --fast {fast}")
    answers = list(stream(load_engine("base", options), prompts, options))
    for length, ids in prompts.items():
        for _ in range(12):
            ids = [*ids, theirs(torch.tensor([ids])).logits[0, -1].argmax().item()]
        assert [token for number, token in answers if number == length] == ids[length:]
