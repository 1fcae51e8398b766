"""The memory that is worked out before the weights load, against what a real step holds."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tiny import logged, make_model, make_rows, options_for, train, write_rows

import finetune
from corpus.open import open_datasets
from device import Device
from model import GPTConfig
from pretrained.tokenizer import load_tokenizer
from training import fit
from training.recipe import make_recipe
from util import UserError

LLAMA_8B = GPTConfig(8192, 128256, 32, 32, 4096, 8, 128, 14336, bias=False, activation="swiglu", tied_head=False)
LLAMA_8B = replace(LLAMA_8B, rope_theta=5e5, norm="rms", architecture="llama")
LONG_ROW = {"instruction": "long", "output": "red sky " * 50}


@pytest.fixture
def set_memory(monkeypatch):
    def set_to(size):
        monkeypatch.setattr(Device, "free_memory", lambda self: int(size))
        monkeypatch.setattr(fit, "most_memory", lambda device: size)

    return set_to


def job_of(flags, monkeypatch):
    """Trains, and returns the job that was worked out."""
    jobs, least_bytes = [], fit.Job.least_bytes
    monkeypatch.setattr(fit.Job, "least_bytes", lambda job: jobs.append(job) or least_bytes(job))
    train(flags, "measured")
    return jobs[0]


def long_rows():
    write_rows("rows.jsonl", [LONG_ROW | {"instruction": f"{n} long"} for n in range(8)])


def peak_of_tensors(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        result = work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return result, torch.tensor(changes).cumsum(0).max().item()


@pytest.mark.parametrize("flags", ["", "--use_peft", "--use_peft --quantize nf4 --fast false"])
def test_the_lower_bound_is_one_and_the_estimate_is_near(flags, monkeypatch):
    make_model("llama", num_hidden_layers=4, hidden_size=256, intermediate_size=768, head_dim=64)
    long_rows()
    flags += " --gradient_checkpointing --micro_batch_tokens 1 --max_steps 1 --batch_size 2 --val_size 0"
    job, peak = peak_of_tensors(lambda: job_of(flags, monkeypatch))
    assert job.least_bytes() < peak
    assert job.likely_bytes() == pytest.approx(peak, rel=0.5)


def test_checkpointing_comes_on_only_when_needed_and_changes_nothing(monkeypatch, set_memory, capsys):
    make_model("llama", num_hidden_layers=4)
    long_rows()
    job, models, build = job_of("--dropout 0.1", monkeypatch), [], finetune.build_model
    monkeypatch.setattr(finetune, "build_model", lambda *a, **k: models.append(build(*a, **k)) or models[-1])
    set_memory(job.likely_bytes() + 1)
    roomy = train("--dropout 0.1 --micro_batch_tokens 64", "roomy")
    assert "checkpointing" not in capsys.readouterr().err
    set_memory(job.least_bytes())  # no more than the lower bound is never refused
    tight = train("--dropout 0.1 --micro_batch_tokens 64")
    assert "Turning on gradient checkpointing" in capsys.readouterr().err
    assert [model.checkpoint_every for model in models] == [0, 1]
    assert json.loads((tight / "config.json").read_text())["checkpoint_every"] == 1
    assert logged(tight) == pytest.approx(logged(roomy), rel=1e-6)


def test_what_cannot_fit_is_refused_before_the_weights_load_with_flags_that_do(monkeypatch, set_memory):
    make_model("llama", hidden_size=256, intermediate_size=1024)
    make_rows()
    set_memory(job_of("", monkeypatch).least_bytes() * 0.8)
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"needs at least [\d.]+ MiB") as refusal:
        patch.setattr(finetune, "build_model", None)
        train()
    assert not Path("run").exists()
    advice = re.findall(r"  (--.*) \(about", str(refusal.value))
    assert "--use_peft --quantize nf4" in advice
    for number, flags in enumerate(advice):
        train(f"{flags} --max_steps 1", f"run{number}")


def test_an_example_that_a_short_run_never_meets_does_not_count():
    make_model("llama")
    write_rows("rows.jsonl", [LONG_ROW, *({"instruction": f"{n}", "output": "red"} for n in range(40))])

    def longest(flags):
        options = options_for(f"--val_size 0 {flags}")
        data = open_datasets(options, load_tokenizer("base"), 512)
        return fit.longest_example(data.train, make_recipe(options, data, False), options.seed)[1]

    assert longest("--max_steps 1") < 10 < 100 <= longest("--max_steps 11")


def test_llama_8b_needs_4_bits_and_checkpointing_on_12_gib():
    whole = fit.Job(LLAMA_8B, torch.bfloat16, 2048, 2048)
    lora = replace(whole, adapter_size=41_943_040)
    qlora = replace(lora, quantized=True)
    assert replace(whole, shards=8).least_bytes() == pytest.approx(16 * 8.03e9 / 8, rel=0.01)
    assert lora.least_bytes() > 2 * 8.03e9
    assert replace(qlora, checkpoint_every=1).likely_bytes() < 11 * 2**30 < qlora.likely_bytes()
