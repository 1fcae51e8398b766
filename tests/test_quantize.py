"""A 4-bit base against transformers and PEFT on bitsandbytes."""

import json
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tiny import (
    OWN_DTYPE,
    launch,
    load_engine,
    logged,
    logits_of,
    make_model,
    make_rows,
    options_for,
    plain_loop,
    reload,
    train,
)

import export
import score
from device import cpu_has_bfloat16
from flags import parse
from inference.generate import stream
from pretrained import quantize
from util import UserError

QLORA = "--use_peft --quantize nf4"


def their_4bit(folder="base", **settings):
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} | settings
    config = transformers.BitsAndBytesConfig(**settings)
    return exact(transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, **OWN_DTYPE))


def exact(model):
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False  # or else bitsandbytes evaluates in bfloat16
    return model


def save_ready_made(folder="packed", **settings):
    model = their_4bit(**settings)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("base").save_pretrained(folder)
    return model


def ours(init, flags=""):
    return load_engine(init, options_for(flags)).model


def assert_same_logits(one, other):
    torch.testing.assert_close(logits_of(one), logits_of(other), atol=2e-4, rtol=0)


def scored_loss(flags):
    figures = score.main(parse("score", f"--device cpu --dtype float32 {flags}".split()))
    return figures["loss"]


@pytest.mark.parametrize(("architecture", "flags"), [("gpt2", ""), ("qwen2", "--gradient_checkpointing")])
def test_updates_match_pefts_on_bitsandbytes(architecture, flags):
    base = make_model(architecture)
    make_rows()
    start = train(f"{QLORA} --learning_rate 0", "start")
    theirs = peft.PeftModel.from_pretrained(their_4bit(), start / "adapter", is_trainable=True)
    assert (logits_of(theirs) - logits_of(base)).abs().max() > 0.05
    expected, run = plain_loop(theirs), train(f"{QLORA} {flags}")
    for name, values in expected.items():
        assert logged(run, name) == pytest.approx(values, rel=1e-4), name
    assert not (run / "model").exists()
    assert_same_logits(peft.PeftModel.from_pretrained(their_4bit(), run / "adapter"), theirs)
    assert_same_logits(ours(run), theirs)  # with no --quantize


def test_all_that_is_written_is_the_model_that_was_validated():
    make_model("llama")
    make_rows()
    run = train(f"{QLORA} --merge true --save_interval 4")
    export.main(parse("export", ["--init", "run/adapter", "--output_dir", "exported"]))
    for init in ("run", "run --quantize nf4", "run/adapter", "run/checkpoints/step-00000004"):
        assert scored_loss(f"--init {init}") == pytest.approx(logged(run, "val_loss")[-1], rel=1e-5), init
    for folder in ("run/model", "exported"):
        assert_same_logits(reload(folder), ours("run/adapter"))


def test_the_blocks_are_held_in_4_bits():
    base = make_model("llama")
    blocks = ours("base", "--quantize nf4 --dtype bfloat16 --fast false").transformer.h
    assert all(weight.dim() == 1 for weight in blocks.parameters())
    layers = [layer for layer in blocks.modules() if hasattr(layer, "state")]
    held = sum(layer.weight.nbytes + layer.state.absmax.nbytes for layer in layers)
    assert held == 4.5 / 8 * sum(weight.numel() for weight in base.model.layers.parameters() if weight.dim() == 2)


@pytest.mark.skipif(not cpu_has_bfloat16(), reason="needs AVX512-BF16")
@pytest.mark.parametrize("length", [1, 40])
def test_generation_reads_the_4_bits_directly(length):
    make_model("qwen2")  # its down projection does not fit the kernel
    make_rows()
    run = train(QLORA)
    fast, plain = ours(run, "--dtype bfloat16"), ours(run, "--fast false")
    assert "DirectLinear4bit" in str(fast) and " Linear4bit" in str(fast)
    with torch.autocast("cpu", torch.bfloat16):
        logits = logits_of(fast, length)
    assert (logits - logits_of(plain, length)).norm() < 0.03 * logits.norm()


def test_packing_in_pieces_changes_nothing(monkeypatch):
    monkeypatch.setattr(quantize, "PIECE", 640)
    matrix = torch.randn(37, 50, generator=torch.Generator().manual_seed(0))
    functional = quantize.bitsandbytes().functional
    expected = functional.dequantize_4bit(*functional.quantize_4bit(matrix, quant_type="nf4"))
    assert torch.equal(quantize.pack(matrix, "nf4").unpack(), expected)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"bnb_4bit_use_double_quant": True}),
        ("gpt2", {"bnb_4bit_quant_type": "fp4"}),
        ("qwen2", {"llm_int8_skip_modules": ["lm_head", "model.layers.0.self_attn.k_proj", "model.layers.1.mlp"]}),
        ("qwen3", {"bnb_4bit_quant_storage": torch.bfloat16, "llm_int8_skip_modules": ["o_proj"]}),  # a packed head
    ],
)
def test_a_ready_made_checkpoint_loads_and_exports(architecture, settings):
    make_model(architecture)
    theirs, model = save_ready_made(**settings), ours("packed")
    assert isinstance(model.transformer.h[1].attn.c_attn, quantize.Linear4bit)
    assert_same_logits(model, theirs)
    export.main(parse("export", ["--init", "packed", "--output_dir", "exported"]))
    assert_same_logits(reload("exported"), theirs)


def test_a_ready_made_checkpoint_trains_as_its_original_does():
    make_model("llama")
    save_ready_made()
    make_rows()
    run = train("--init packed --use_peft")
    assert logged(run) == logged(train(QLORA, "original"))
    assert json.loads((run / "config.json").read_text())["quantize"] == "nf4" and not (run / "model").exists()
    with pytest.raises(UserError, match="add --use_peft"):
        train("--init packed", "whole")


def test_an_adapter_goes_on_training_on_its_4bit_base():
    make_model("llama")
    make_rows()
    first, second = train(QLORA), train("--init run --use_peft", "second")
    assert logged(second, "val_loss")[0] == pytest.approx(logged(first, "val_loss")[-1], rel=1e-6)


def test_a_resume_is_exact_and_must_repeat_the_option():
    make_model("llama")
    make_rows()
    run = train(f"{QLORA} --save_interval 2 --lora_dropout 0.1")
    adapter = (run / "adapter/adapter_model.safetensors").read_bytes()
    (run / "summary.json").unlink()
    Path(run, "checkpoints/step-00000004").rename("aside")
    Path(run, "adapter").rename("first")
    with pytest.raises(UserError, match="quantize was nf4"):
        train("--use_peft --lora_dropout 0.1")
    train(f"{QLORA} --save_interval 2 --lora_dropout 0.1")
    tensors = slice(8 + int.from_bytes(adapter[:8], "little"), None)  # after the header
    assert (run / "adapter/adapter_model.safetensors").read_bytes()[tensors] == adapter[tensors]


def test_two_ranks_match_one():
    make_model("llama")
    make_rows()
    launch(QLORA, "two", ranks=2)
    assert logged("two") == pytest.approx(logged(train(QLORA)), rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--quantize nf4", "add --use_peft"),
        (f"{QLORA} --parallel fsdp", "--parallel fsdp"),
        ("--use_peft --quantize int8", "must be one of"),
    ],
)
def test_what_cannot_work_is_refused_before_a_run_is_made(flags, message):
    make_model("llama")
    make_rows()
    with pytest.raises(UserError, match=message):
        train(flags)
    assert not Path("run").exists()


def test_without_bitsandbytes_the_message_says_how_to_get_it(monkeypatch):
    make_model("llama")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    quantize.bitsandbytes.cache_clear()
    with pytest.raises(UserError, match="pip install bitsandbytes"):
        train(QLORA)


def test_a_model_whose_attention_has_no_parameter_left_still_answers():
    """Llama has no biases, so its packed layers hold no nn.Parameter."""
    make_model("llama")
    engine = load_engine("base", options := options_for("--quantize nf4 --max_new_tokens 5"))
    expected = their_4bit().generate(torch.tensor([[1, 2, 3]]), max_new_tokens=5, do_sample=False)[0, 3:]
    assert [token for _, token in stream(engine, {0: [1, 2, 3]}, options)] == expected.tolist()
