"""LoRA against PEFT."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from local_hub import local_hub
from safetensors.torch import load_file
from tiny import (
    assert_matches,
    launch,
    load_engine,
    logged,
    logits_of,
    make_model,
    make_rows,
    options_for,
    plain_loop,
    reload,
    saved_weights,
    train,
)
from toy_tokenizer import CHATML

import finetune
from device import DataParallel, Device
from inference.generate import generate
from pretrained.build import build_model
from pretrained.open import open_pretrained
from util import UserError


def load(init):
    engine = load_engine(init, options_for())
    return engine.model, engine.template


@pytest.mark.parametrize(
    ("architecture", "flags"),
    [
        ("gpt2", ""),
        ("gpt2", "--lora_targets attn.c_proj --layout padded"),
        ("llama", "--gradient_checkpointing"),
        ("qwen2", "--lora_targets q_proj,v_proj,up_proj --lora_rank 4"),
        ("qwen3", ""),
    ],
)
def test_updates_match_pefts_from_the_same_start(architecture, flags):
    base = make_model(architecture)
    untuned = logits_of(base)
    make_rows()
    start = train(f"--use_peft --learning_rate 0 {flags}", "start")
    theirs = peft.PeftModel.from_pretrained(base, start / "adapter", is_trainable=True)
    expected, run = plain_loop(theirs), train(f"--use_peft {flags}")
    assert_matches(run, theirs.merge_and_unload(), expected)
    merged = logits_of(reload(run / "model"))
    for other in (peft.PeftModel.from_pretrained(reload("base"), run / "adapter"), load(run / "adapter")[0]):
        torch.testing.assert_close(logits_of(other), merged, atol=1e-4, rtol=0)
    assert (merged - untuned).abs().max() > 0.01


def test_an_adapter_that_peft_wrote_loads_and_goes_on_training():
    make_model("llama")
    settings = peft.LoraConfig(r=2, use_rslora=True, init_lora_weights=False, target_modules=["k_proj", "down_proj"])
    theirs = peft.get_peft_model(reload("base"), settings)
    theirs.save_pretrained("theirs")
    torch.testing.assert_close(logits_of(load("theirs")[0]), logits_of(theirs), atol=1e-4, rtol=0)
    make_rows()
    expected = plain_loop(theirs)
    assert_matches(train("--init theirs --use_peft"), theirs.merge_and_unload(), expected)
    peft.get_peft_model(reload("base"), peft.LoraConfig(use_dora=True)).save_pretrained("dora")
    with pytest.raises(UserError, match="use_dora"):
        load("dora")


def test_the_base_is_held_in_half_precision_and_merging_keeps_a_small_update():
    make_model("llama").to(torch.bfloat16).save_pretrained("base")
    make_rows()
    flags = "--use_peft --dtype bfloat16 --learning_rate 1e-6 --save_interval 4 --lora_rank 2"
    run, name = train(flags), "model.layers.0.mlp.up_proj.weight"
    assert (saved_weights(run)[name] != load_file("base/model.safetensors")[name].float()).float().mean() > 0.9
    stored = load_file(run / "checkpoints/step-00000004/weights.safetensors")
    assert stored and all("lora_" in name for name in stored)
    weights, _ = open_pretrained(str(run / "adapter"), options_for())
    model = build_model(weights, DataParallel(Device(options_for(flags))), options_for(flags), train=True)
    kinds = {(weight.requires_grad, weight.dtype) for weight in model.parameters() if weight.dim() == 2}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "mistral"])
def test_new_tokens_are_trained_and_peft_loads_them(architecture):
    old = make_model(architecture).get_input_embeddings().weight
    make_rows()
    run = train("--use_peft --add_tokens sky")
    merged, base = reload(run / "model"), reload("base")
    new = merged.get_input_embeddings().weight
    assert torch.equal(new[:-1], old) and (new[-1] - old.mean(0)).abs().max() > 1e-3
    base.resize_token_embeddings(len(new))
    idx = torch.tensor([[1, len(old), 2]])
    for other in (peft.PeftModel.from_pretrained(base, run / "adapter"), load(run / "adapter")[0]):
        torch.testing.assert_close(other(idx)[0], merged(idx).logits, atol=1e-4, rtol=0)


def test_a_base_model_learns_to_end_a_chatml_turn():
    base = make_model("llama", chat_template=CHATML)
    base.model.embed_tokens.weight.data[-1] = 0  # <|im_end|>, which pretraining never saw
    base.save_pretrained("base")
    Path("rows.jsonl").write_text(json.dumps({"instruction": "sky?", "output": "Yes"}))
    model, template = load(train("--use_peft --val_size 0 --max_steps 60 --learning_rate 1e-2"))
    prompt = template.prompt_ids([{"role": "user", "content": "sky?"}])
    assert template.stop_ids[0] == base.config.vocab_size - 1
    assert generate(load_engine("run", options_for()), [prompt], options_for("--max_new_tokens 9")) == ["Yes"]


def test_fsdp_gives_the_same_adapter():
    make_model("llama")
    make_rows()
    flags = "--use_peft --add_tokens sky --save_interval 2 --eval_interval 2"
    launch(f"{flags} --parallel fsdp", "sharded", ranks=2)
    assert logged("sharded") == pytest.approx(logged(train(flags)), rel=1e-5)
    torch.testing.assert_close(saved_weights("sharded"), saved_weights("run"), atol=1e-4, rtol=0)
    launch(f"{flags} --parallel fsdp --dtype bfloat16", "half", ranks=2)
    assert logged("half") == pytest.approx(logged("run"), rel=5e-3)


def test_an_unknown_target_lists_the_layers():
    make_model()
    make_rows()
    with pytest.raises(UserError, match="no layer q_proj; it has c_attn, c_fc, c_proj"):
        train("--use_peft --lora_targets q_proj")


def test_an_adapter_refuses_a_base_that_has_changed():
    make_model()
    make_rows()
    run = train("--use_peft")
    make_model(initializer_range=0.2)
    with pytest.raises(UserError, match="has changed since"):
        load(run / "adapter")


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(logits_of(ours), logits_of(theirs), atol=1e-4, rtol=0)


def peft_adapter(folder="theirs", safe_serialization=True, **settings):
    """A PEFT adapter on base/ whose every tensor has moved, as after training."""
    model = peft.get_peft_model(reload("base"), peft.LoraConfig(r=2, **settings))
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder, safe_serialization=safe_serialization, save_embedding_layers=False)
    return model


def test_lora_on_a_finished_lora_run_goes_on_with_its_adapter():
    make_model("llama")
    make_rows()
    first = train("--use_peft", "first")
    second = train("--init first --use_peft --max_steps 1 --learning_rate 0", "second")
    on_the_original_base = peft.PeftModel.from_pretrained(reload("base"), second / "adapter")
    assert_same_logits(on_the_original_base, reload(first / "model"))
    assert json.loads((second / "adapter/adapter_config.json").read_text())["base_model_name_or_path"].endswith("base")


def test_a_run_that_has_only_its_adapter_opens():
    make_model()
    make_rows()
    expected = reload(train("--use_peft") / "model")
    shutil.rmtree("run/model")
    assert_same_logits(load("run")[0], expected)


@pytest.mark.parametrize("init", ["base", "base.pth", "run/checkpoints/step-00000002"])
@pytest.mark.parametrize("fate", ["replaced", "removed"])
def test_a_base_that_changes_while_it_is_open_is_refused(init, fate):
    torch.save(make_model().state_dict(), "base.pth")
    if init.startswith("run"):
        make_rows()
        train("--save_interval 2")
    weights, _ = open_pretrained(init, options_for("--tokenizer base --n_head 2"))
    weights.read("transformer.wte.weight")
    for file in [Path(init)] if init.endswith(".pth") else Path(init).glob("*.safetensors"):
        content = file.read_bytes()
        file.unlink()
        if fate == "replaced":
            file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(UserError, match="replaced or removed"):
        weights.read("transformer.wte.weight")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"bias": "all"}, "bias"),
        ({"trainable_token_indices": {"embed_tokens": [1, 2], "lm_head": [3, 4]}}, "trainable_token_indices"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"use_a_later_invention": True}, "use_a_later_invention"),
    ],
)
def test_an_adapter_that_would_be_another_model_here_is_refused_by_name(settings, named):
    make_model("mistral")
    peft_adapter()
    config = Path("theirs/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(UserError, match=named):
        load("theirs")


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("mistral", {"safe_serialization": False}),
        ("mistral", {"init_lora_weights": "gaussian", "layers_to_transform": [1]}),
        ("mistral", {"trainable_token_indices": [9, 3, 200]}),
        ("llama", {"trainable_token_indices": [9, 3, 200]}),
    ],
)
def test_pefts_files_load_with_a_config_json_beside_them(architecture, settings):
    make_model(architecture)
    theirs = peft_adapter(**settings)
    shutil.copy("base/config.json", "theirs")
    assert_same_logits(load("theirs")[0], theirs)


def test_a_rope_scale_adapter_brings_the_config_that_peft_needs(capsys):
    make_model("llama")
    make_rows()
    run = train("--use_peft --rope_scale 4")
    assert "load the base with the config.json" in capsys.readouterr().err
    config = transformers.AutoConfig.from_pretrained(run / "adapter")
    base = transformers.AutoModelForCausalLM.from_pretrained("base", config=config)
    assert_same_logits(peft.PeftModel.from_pretrained(base, run / "adapter"), reload(run / "model"))
    assert_same_logits(load(run / "adapter")[0], reload(run / "model"))


@pytest.mark.parametrize("portable", [False, True])
def test_a_trained_stop_token_is_announced_and_can_be_declined(portable, capsys):
    make_model("llama", chat_template=CHATML)
    make_rows()
    run = train("--use_peft --max_steps 1" + " --lora_train_stop false" * portable)
    assert ("--lora_train_stop false" not in capsys.readouterr().err) == portable
    assert all("lora_" in name for name in load_file(run / "adapter/adapter_model.safetensors")) == portable


def test_an_adapter_keeps_the_commit_of_its_hub_base(monkeypatch):
    make_model("llama")
    make_rows()
    with local_hub(monkeypatch) as hub:
        commit = hub.publish("org/tiny", "base")
        run = train("--init org/tiny --use_peft")
        settings = peft.PeftConfig.from_pretrained(run / "adapter")
        assert (settings.base_model_name_or_path, settings.revision) == ("org/tiny", commit)
        make_model("llama", initializer_range=0.2)
        hub.publish("org/tiny", "base")
        shutil.rmtree("hub-cache")
        hub.new_launch()
        assert_same_logits(load(run / "adapter")[0], reload(run / "model"))


def test_a_run_whose_base_is_replaced_saves_its_adapter_and_no_wrong_merge(monkeypatch):
    make_model("llama")
    make_rows()
    expected = reload(train("--use_peft", "undisturbed") / "model")

    def build_and_replace_the_base(*arguments, **settings):
        model = build_model(*arguments, **settings)
        make_model("llama", initializer_range=0.2)
        return model

    with monkeypatch.context() as patch, pytest.raises(UserError, match="replaced or removed"):
        patch.setattr(finetune, "build_model", build_and_replace_the_base)
        train("--use_peft")
    assert not Path("run/model").exists()
    make_model("llama")
    assert_same_logits(load("run/adapter")[0], expected)
