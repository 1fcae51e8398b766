"""export.py, the model card, and the base's files in a saved model."""

import io
import json
import shutil
from pathlib import Path

import huggingface_hub
import peft
import pytest
import sentencepiece
import torch
import transformers
from local_hub import local_hub
from safetensors.torch import load_file
from tiny import logits_of, make_model, make_rows, reload, saved_weights, train

import export
from flags import parse
from pretrained.model_card import write_model_card
from util import UserError, read_json


def exported(flags, out="out"):
    return export.main(parse("export", f"--output_dir {out} {flags}".split()))


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(logits_of(ours), logits_of(theirs), atol=1e-4, rtol=0)


def update_json(path, **changes):
    Path(path).write_text(json.dumps(read_json(Path(path)) | changes))


@pytest.mark.parametrize("flags", ["", "--use_peft"])
def test_a_checkpoint_becomes_the_model_of_its_step(flags):
    make_model("qwen2")
    make_rows()
    train(f"--save_interval 2 {flags}")
    exported("--init run/checkpoints/step-00000002")
    assert_same_logits(reload("out"), reload(train(f"--max_steps 2 {flags}", "short") / "model"))
    assert Path("out/chat_template.jinja").read_text() == Path("run/model/chat_template.jinja").read_text()


def test_a_pth_has_the_settings_that_llama_cpp_reads():
    theirs = make_model(n_embd=128)
    torch.save(theirs.state_dict(), "model.pth")
    assert exported("--init model.pth --tokenizer base")["dtype"] == "float32"
    assert_same_logits(reload("out"), theirs)
    assert read_json(Path("out/config.json"))["n_ctx"] == 512


@pytest.mark.parametrize(
    ("init", "rate", "warns"), [("run", 1e-6, True), ("run/adapter", 1e-6, True), ("run", 1e-2, False)]
)
def test_half_precision_says_when_it_rounds_a_lora_update_away(init, rate, warns, capsys):
    make_model("llama").to(torch.bfloat16).save_pretrained("base")
    make_rows()
    train(f"--use_peft --learning_rate {rate}")
    result = exported(f"--init {init} --dtype bfloat16")
    assert ("rounds away much" in capsys.readouterr().err) == warns
    base, tuned, half = load_file("base/model.safetensors"), saved_weights("run"), load_file("out/model.safetensors")
    assert all(torch.equal(half[name], tuned[name].bfloat16()) for name in tuned)
    error, update = (torch.cat([(tuned[name] - other[name]).flatten() for name in tuned]) for other in (half, base))
    assert result["update_rounding"] == pytest.approx(float(error.norm() / update.norm()), rel=1e-3)
    assert reload("out").dtype == torch.bfloat16


def test_pefts_adapter_is_merged():
    make_model("llama")
    theirs = peft.get_peft_model(reload("base"), peft.LoraConfig(init_lora_weights=False))
    theirs.save_pretrained("theirs")
    exported("--init theirs")
    assert_same_logits(reload("out"), theirs)
    assert not Path("out/README.md").exists()


def test_a_weight_that_float16_cannot_hold_is_refused():
    model = make_model()
    model.transformer.ln_f.weight.data[0] = 1e5
    model.save_pretrained("base")
    with pytest.raises(UserError, match="too large for float16"):
        exported("--init base --dtype float16")
    assert [path.name for path in Path().iterdir()] == ["base"]


def test_only_an_earlier_export_is_replaced():
    make_model()
    exported("--init base")
    exported("--init base --dtype float16")
    assert reload("out").dtype == torch.float16
    Path("out/model.gguf").write_text("mine")
    Path("file").write_text("mine")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for taken in ("out", "base", "file", "."):
        with pytest.raises(UserError, match="--output_dir"):
            exported("--init base", taken)
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_the_card_has_the_recipe_and_figures_and_no_local_path(tmp_path):
    make_model()
    make_rows()
    run = train(f"--init {tmp_path}/base --dataset {tmp_path}/rows.jsonl --use_peft --lora_rank 3")
    settings, summary = read_json(run / "config.json"), read_json(run / "summary.json")
    exported("--init run/adapter")
    card = huggingface_hub.ModelCard.load("out/README.md")
    assert tmp_path.name not in card.content and card.data.base_model is None
    for fact in ("`base`", "`rows.jsonl`", "| lora_rank | `3` |", f"{summary['after']['val_loss']:.4g}"):
        assert fact in card.text
    write_model_card(run / "model", settings | {"init": "org/tiny@v1", "dataset": [r"C:\Users\me\a|b.csv"]}, summary)
    card = huggingface_hub.ModelCard.load(run / "model/README.md")
    assert card.data.base_model == "org/tiny" and "| `a b.csv` |" in card.text


@pytest.mark.parametrize("flags", ["", "--use_peft"])
def test_the_bases_files_and_settings_carry_over(flags):
    make_model("mistral")
    make_rows()
    model = io.BytesIO()
    lines = iter(Path("rows.jsonl").read_text().splitlines())
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, vocab_size=40, minloglevel=2)
    files = {"tokenizer.model": model.getvalue(), "LICENSE": b"terms"}
    for name, content in files.items():
        Path("base", name).write_bytes(content)
    update_json("base/generation_config.json", do_sample=True, temperature=0.6, top_p=0.9)
    update_json("base/tokenizer_config.json", padding_side="left")
    run = train(f"--save_interval 2 {flags}")
    exported("--init run/checkpoints/step-00000002")
    for folder in (run / "model", Path("out")):
        assert {name: (folder / name).read_bytes() for name in files} == files
        sampling = transformers.GenerationConfig.from_pretrained(folder)
        assert (sampling.do_sample, sampling.temperature, sampling.top_p) == (True, 0.6, 0.9)
        assert transformers.AutoTokenizer.from_pretrained(folder).padding_side == "left"
        saved, base = read_json(folder / "config.json"), read_json(Path("base/config.json"))
        assert [name for name in base if saved.get(name) != base[name]] == ["transformers_version"]
    make_model("mistral", "other")
    exported("--init base --tokenizer other")
    assert not Path("out/tokenizer.model").exists() and Path("out/LICENSE").exists()


@pytest.mark.parametrize("offline_mode", [False, True])
def test_a_cached_sharded_model_opens_with_no_hub(offline_mode, monkeypatch):
    theirs = make_model("qwen2")
    Path("base/model.safetensors").unlink()
    theirs.save_pretrained("base", max_shard_size="100KB")
    with local_hub(monkeypatch) as hub:
        hub.publish("org/tiny", "base")
        for file in Path("base").iterdir():  # as `hf download` does, which leaves no record of what is absent
            huggingface_hub.hf_hub_download("org/tiny", file.name)
        shutil.rmtree("base")
        hub.stop()
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline_mode)
        exported("--init org/tiny")
    assert_same_logits(reload("out"), theirs)
