"""Every kind of `--init`, and the folder that comes out, against transformers."""

import json
import os
import sys
import types
from dataclasses import make_dataclass
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import (
    ARCHITECTURES,
    ROOT,
    load_engine,
    logged,
    logits_of,
    make_model,
    make_rows,
    options_for,
    reload,
    saved_weights,
    train,
)

import pretrained.write
from device import Device
from inference.decoder import Decoder
from model import GPT, GPTConfig
from pretrained.read import open_weights
from util import UserError, strip_state_prefix

LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64, "rope_theta": 500.0}


def load(init="base", flags=""):
    options = options_for(f"--tokenizer base {flags}")
    return load_engine(init, options).model


def assert_same_logits(ours, theirs, length=500):
    torch.testing.assert_close(logits_of(ours, length), logits_of(theirs, length), atol=2e-4, rtol=0)


def edit_config(drop=(), **changes):
    settings = json.loads(Path("base/config.json").read_text()) | changes
    Path("base/config.json").write_text(json.dumps({key: settings[key] for key in settings if key not in drop}))


def in_nanogpt_layout(model, prefix=""):
    state = model.state_dict().items()
    return {prefix + name: weight.T if ".h." in name and weight.dim() == 2 else weight for name, weight in state}


def test_the_model_is_gpt2_with_nanogpts_names():
    with torch.device("meta"):
        model = GPT(GPTConfig(vocab_size=50304))
    assert sum(weight.numel() for weight in model.parameters()) == 124_475_904
    theirs = make_model()
    ours = GPT(GPTConfig(block_size=512, vocab_size=theirs.config.vocab_size, n_layer=2, n_head=2, n_embd=32))
    ours.load_state_dict(in_nanogpt_layout(theirs))
    idx = torch.randint(256, (2, 9))
    assert ours(idx)[1] is None
    assert ours(idx[:, :-1], idx[:, 1:])[1].item() == pytest.approx(theirs(idx, labels=idx).loss.item())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_match_transformers_with_and_without_the_cache(architecture):
    theirs = make_model(architecture)
    ours = load()
    assert_same_logits(ours, theirs)
    idx, decoder = torch.randint(256, (2, 9)), Decoder(ours, Device(options_for()), 2, 9)
    logits = torch.stack([decoder.start(idx[:, :8].tolist()), decoder.step(idx[:, 8].tolist())], dim=1)
    torch.testing.assert_close(logits, theirs(idx).logits[:, 7:], atol=2e-4, rtol=0)


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("rope", [LLAMA3, {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}])
def test_rope_settings_are_read_and_written_in_both_layouts(rope, version):
    theirs = make_model("llama", rope_parameters=dict(rope))
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    if version == 4:
        edit_config(drop=["rope_parameters"], rope_theta=500.0, rope_scaling=scaling)
    assert_same_logits(load(), theirs)
    make_rows()
    saved = train("--learning_rate 0") / "model"
    assert_same_logits(reload(saved), theirs)
    written = json.loads((saved / "config.json").read_text())
    assert (written["rope_parameters"], written["rope_scaling"], written["rope_theta"]) == (rope, scaling, 500)


def test_rope_scale_stretches_the_context():
    stretched = make_model("llama", "other", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4})
    make_model("llama")
    make_rows()
    saved = reload(train("--learning_rate 0 --rope_scale 2 --context_length 1024") / "model")
    assert saved.config.max_position_embeddings == 512  # vLLM multiplies it by the factor
    assert load("run").config.block_size == 1024
    assert_same_logits(saved, stretched)


def test_sharded_folders_are_read_and_written(monkeypatch):
    theirs = make_model("qwen2")
    Path("base/model.safetensors").unlink()
    theirs.save_pretrained("base", max_shard_size="100KB")
    make_rows()
    monkeypatch.setattr(pretrained.write, "SHARD_BYTES", 100_000)
    saved = train("--learning_rate 0") / "model"
    assert len(list(saved.glob("model-*.safetensors"))) > 1
    assert_same_logits(reload(saved), theirs)
    next(saved.glob("model-00002*")).unlink()
    with pytest.raises(UserError, match="lacks model-00002"):
        load(saved)


def test_gpt2_files_without_the_prefix_and_with_mask_buffers():
    theirs = make_model()
    stored = {name.removeprefix("transformer."): tensor for name, tensor in load_file("base/model.safetensors").items()}
    save_file(stored | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, "base/model.safetensors")
    assert_same_logits(load(), theirs)


@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "module._orig_mod.", "_orig_mod.module.", None])
def test_a_bare_checkpoint_keeps_its_names_and_its_padded_rows(prefix, capsys):
    """None: a state dict of transformers' own GPT-2, whose matrices are transposed."""
    theirs = make_model(n_embd=128, vocab_size=448)
    state = theirs.state_dict() if prefix is None else in_nanogpt_layout(theirs, prefix)
    torch.save(state, "pretrain.pth")
    assert_same_logits(load("pretrain.pth"), theirs)
    assert "head size of 64" in capsys.readouterr().err
    make_rows()
    run = train("--init pretrain.pth --tokenizer base")
    tuned, saved = torch.load(run / "model_finetune.pth"), reload(run / "model")
    assert {name: tensor.shape for name, tensor in tuned.items()} == {
        name: tensor.shape for name, tensor in strip_state_prefix(state).items()
    }
    assert tuned["lm_head.weight"].data_ptr() == tuned["transformer.wte.weight"].data_ptr()
    assert "lm_head.weight" not in saved_weights(run) and saved.lm_head.weight is saved.transformer.wte.weight
    assert_same_logits(load(run / "model_finetune.pth"), saved)


def test_a_nanogpt_checkpoint_has_exact_gelu_and_maybe_no_biases():
    theirs = make_model(activation_function="gelu", n_head=4, n_positions=256, initializer_range=0.3)
    for name, weight in theirs.named_parameters():
        weight.data *= not name.endswith("bias")
    state = {name: tensor for name, tensor in in_nanogpt_layout(theirs, "_orig_mod.").items() if "bias" not in name}
    torch.save({"model": state, "model_args": {"n_head": 4, "bias": False}, "config": {"n_head": 12}}, "ckpt.pt")
    assert_same_logits(load("ckpt.pt"), theirs, 256)
    make_rows()
    assert_same_logits(reload(train("--init ckpt.pt --tokenizer base --learning_rate 0") / "model"), theirs, 256)


def test_a_build_nanogpt_checkpoint_with_its_pickled_config(monkeypatch):
    theirs = make_model(n_head=4)
    pickled = make_dataclass("GPTConfig", ["n_head"])
    pickled.__module__ = "__main__"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "__main__", types.SimpleNamespace(GPTConfig=pickled))
        torch.save({"model": in_nanogpt_layout(theirs), "config": pickled(4), "step": 5}, "model_00005.pt")
    assert_same_logits(load("model_00005.pt"), theirs)


def test_a_checkpoint_never_runs_code():
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"model": in_nanogpt_layout(make_model()), "extra": MakesAFolder()}, "odd.pth")
    with pytest.raises(UserError, match="could run code"):
        load("odd.pth")
    assert not Path("ran").exists()


def test_scratch_follows_its_sizes_and_its_seed():
    make_model()
    make_rows()
    flags = "--init scratch --tokenizer base --n_layer 1 --n_head 2 --n_embd 16 --block_size 200"
    first, again, other = train(flags), train(flags, "again"), train(f"{flags} --seed 1", "other")
    assert logged(first) == logged(again) and logged(first, "val_loss")[0] != logged(other, "val_loss")[0]
    sizes = reload(first / "model").config
    assert (sizes.n_layer, sizes.n_head, sizes.n_embd, sizes.n_positions) == (1, 2, 16, 200)


@pytest.mark.parametrize("flags", ["", "--use_peft"])
def test_a_run_and_its_checkpoints_work_as_init(flags):
    make_model("llama")
    make_rows()
    run = train(f"--save_interval 2 --eval_interval 2 {flags}")
    losses = logged(run, "val_loss")
    for index, (init, loss) in enumerate([(run, losses[2]), (run / "checkpoints/step-00000002", losses[1])]):
        assert logged(train(f"--init {init} --max_steps 1", f"next{index}"), "val_loss")[0] == pytest.approx(loss)


@pytest.mark.parametrize("architecture", ["gpt2", "qwen2"])
def test_new_tokens_start_at_the_mean_row_and_are_saved(architecture):
    theirs = make_model(architecture)
    make_rows()
    folder = train("--learning_rate 0 --add_tokens <a> <b>") / "model"
    saved, size = reload(folder), theirs.config.vocab_size
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("<a><b>") == [size, size + 1]
    for table in ("get_input_embeddings", "get_output_embeddings"):
        old, new = getattr(theirs, table)().weight, getattr(saved, table)().weight
        torch.testing.assert_close(new, torch.cat([old, old.mean(0).expand(2, -1)]))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4}}, "dynamic"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_hidden_layers": 3}, "lacks tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "unknown tensor model.layers.1"),
        ({"intermediate_size": 40}, "mlp.c_fc.weight is"),
        ({"vocab_size": 65}, "65 tokens.*--tokenizer"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused_by_name(changes, named):
    make_model("mistral")
    edit_config(**changes)
    with pytest.raises(UserError, match=named):
        load()


def test_a_saved_model_keeps_the_context_beyond_its_window():
    make_model("mistral", sliding_window=200)
    make_rows()
    saved = reload(train("--context_length 200 --max_steps 1") / "model").config
    assert (saved.max_position_embeddings, saved.sliding_window) == (512, 200)


def test_missing_cut_and_foreign_checkpoints():
    torch.save(in_nanogpt_layout(make_model()), "whole.pth")
    Path("cut.pth").write_bytes(Path("whole.pth").read_bytes()[:5000])
    Path("text.pth").write_text("hello")
    torch.save(torch.nn.Linear(2, 2).state_dict(), "foreign.pth")
    os.truncate("base/model.safetensors", 5000)
    Path("empty").mkdir()
    cases = {"model/pretrain.pth": "does not exist", "cut.pth": "cut short", "text.pth": "not a PyTorch checkpoint"}
    for init, cause in (cases | {"foreign.pth": "lacks GPT-2's", "base": "cut short", "empty": "not a model"}).items():
        with pytest.raises(UserError, match=cause):
            load(init)


@pytest.mark.parametrize("run", ["llama", "fsdp"])
def test_what_0_2_0_stored_opens_and_its_base_has_the_same_fingerprint(run):
    stored = ROOT / "tests/stored/runs-v1"
    base = open_weights(str(stored / "base"), options_for())
    assert base.fingerprint == json.loads((stored / run / "config.json").read_text())["fingerprints"]["model"]
    checkpoint = open_weights(str(stored / run), options_for())
    assert checkpoint.config == base.config
    change = checkpoint.read("lm_head.weight") - base.read("lm_head.weight")
    assert 0 < change.abs().max() < 3e-3  # two updates at a rate of 1e-3
