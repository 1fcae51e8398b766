"""--test_dataset, --merge false and --profile."""

import json
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from stopping import Killed, after_update, die, summary_of
from tiny import launch, logged, make_model, make_rows, reload, saved_weights, summed_loss, train, write_rows

import export
import pretrained.write
import sample
import score
from corpus.open import open_for_scoring
from flags import parse
from pretrained.tokenizer import load_tokenizer
from training.validate import Validator
from util import UserError


@pytest.fixture(autouse=True)
def model_and_data(in_a_scratch_folder):
    make_model()
    make_rows()
    make_rows(5, "test.jsonl", seed=1)


def loss_in_transformers(folder):
    split, _ = open_for_scoring(parse("score", ["--dataset", "test.jsonl"]), load_tokenizer("base"), 512)
    model, examples = reload(folder), [split[index] for index in range(5)]
    return sum(summed_loss(model, *pair).item() for pair in examples) / sum((y != -100).sum() for _, y in examples)


@pytest.mark.parametrize("flags", ["--use_peft", "--learning_rate 0.03 --eval_interval 2 --max_steps 200 --patience 2"])
def test_the_test_set_is_scored_on_the_saved_model(flags, capsys):
    figures = summary_of(train(f"{flags} --test_dataset test.jsonl --metrics loss,f1"))["test"]
    assert figures.keys() == {"test_loss", "f1"}
    assert figures["test_loss"] == pytest.approx(loss_in_transformers("run/model"), rel=1e-4)
    assert f"Test loss: {round(figures['test_loss'], 4)}" in capsys.readouterr().out


def test_the_test_set_on_two_ranks_with_no_validation():
    launch("--test_dataset test.jsonl --val_size 0 --metrics perplexity --parallel fsdp", ranks=2)
    assert summary_of("run")["test"]["test_loss"] == pytest.approx(loss_in_transformers("run/model"), rel=1e-4)


def test_a_bad_test_set_is_refused_before_training():
    write_rows("books.jsonl", [{"text": "the sky"}])
    with pytest.raises(UserError, match="absent.jsonl"):
        train("--test_dataset absent.jsonl")
    with pytest.raises(UserError, match="books: documents have no answers"):
        train("--test_dataset books.jsonl --metrics f1")
    assert not Path("run").exists()


@pytest.mark.parametrize("mishap", [lambda: 1 / 0, lambda: signal.raise_signal(signal.SIGTERM)])
def test_a_failure_in_the_test_loses_no_work(mishap, monkeypatch, capsys):
    def measure(self, sets, loss_name, measure=Validator.measure):
        if loss_name == "test_loss":
            assert Path("run/summary.json").exists() and saved_weights("run")  # so a kill loses none either
            mishap()
        return measure(self, sets, loss_name)

    monkeypatch.setattr(Validator, "measure", measure)
    assert "test" not in summary_of(train("--test_dataset test.jsonl"))
    said = capsys.readouterr().err
    assert "score.py --init run --dataset test.jsonl" in said and "AssertionError" not in said


def test_a_run_finishes_without_its_last_answers(monkeypatch):
    answers = iter([["a", "b", "c"]])
    monkeypatch.setattr("training.validate.generate", lambda *_: next(answers))
    assert summary_of(train())["answers"] == [] and saved_weights("run")


def test_a_kill_during_the_last_answers_finds_the_run_finished(monkeypatch):
    answerers = iter([lambda: ["a", "b", "c"], die])
    monkeypatch.setattr("training.validate.generate", lambda *_: next(answerers)())
    with pytest.raises(Killed):
        train()
    assert summary_of("run")["steps"] == 4 and saved_weights("run")


def test_a_merge_that_fails_names_the_way_to_finish(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="safe in run/adapter.*--merge false"):
        after_update(4, lambda: Path("base/model.safetensors").touch(), patch)
        train("--use_peft")
    monkeypatch.setattr("training.log.Log.update", die)
    assert summary_of(train("--use_peft --merge false"))["steps"] == 4


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_merge_does_not_map_its_base_once_for_each_tensor(monkeypatch):
    """Under `ulimit -v`, each mapping counts as the whole file."""
    mappings, write = [], pretrained.write.write_safetensors

    def count_and_write(*arguments):
        mappings.append(Path("/proc/self/maps").read_text().count(str(Path("base/model.safetensors").resolve())))
        write(*arguments)

    monkeypatch.setattr(pretrained.write, "write_safetensors", count_and_write)
    train("--use_peft")
    assert mappings == [0]


def test_each_validation_set_has_its_own_metrics():
    make_rows(2, "other.jsonl", seed=2)
    after = summary_of(train("--val_dataset test.jsonl other.jsonl --metrics other=accuracy test=perplexity"))["after"]
    assert after.keys() == {"step", "val_loss", "val_loss/test", "val_loss/other", "perplexity/test", "accuracy/other"}


def test_an_unmerged_run_works_wherever_a_merged_one_does(capsys):
    train("--use_peft --max_time 0s")  # leaves a merge that is about to be out of date
    run = train("--use_peft --merge false")
    assert not (run / "model").exists() and "The adapter is in run/adapter" in capsys.readouterr().out
    merged = train("--use_peft", "merged")
    export.main(parse("export", ["--init", "run", "--output_dir", "exported"]))
    torch.testing.assert_close(load_file("exported/model.safetensors"), saved_weights(merged), rtol=0, atol=0)
    asking = ["--prompt", "sky", "--max_new_tokens", "4", "--dtype", "float32"]
    assert len({sample.main(parse("sample", ["--init", init, *asking])) for init in ("run", "merged")}) == 1
    last = logged(run, "val_loss")[-1]
    assert score.main(parse("score", ["--init", "run", "--dtype", "float32"]))["loss"] == pytest.approx(last, rel=1e-4)
    for number, flags in enumerate(["", "--use_peft"]):
        assert logged(train(f"--init run {flags}", f"next{number}"), "val_loss")[0] == pytest.approx(last, rel=1e-4)


def test_an_unmerged_run_needs_room_for_its_adapter_alone(monkeypatch):
    half_a_model = Path("base/model.safetensors").stat().st_size // 2
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=half_a_model))
    with pytest.raises(UserError, match="space left"):
        train("--use_peft --lora_rank 2")
    assert summary_of(train("--use_peft --lora_rank 2 --merge false"))


@pytest.mark.parametrize(("flags", "cure"), [("", "add --use_peft"), ("--use_peft --init scratch", "--merge true")])
def test_merge_false_is_refused_where_it_would_leave_no_model(flags, cure):
    with pytest.raises(UserError, match=cure):
        train(f"--merge false --tokenizer base {flags}")


@pytest.mark.parametrize(("steps", "traced"), [(8, 3), (2, 2)])
def test_the_profile_holds_a_few_updates(steps, traced):
    run = train(f"--profile --max_steps {steps}")
    events = json.loads((run / "profile/rank-0.pt.trace.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "Optimizer.step#AdamW.step" for event in events) == traced
    assert logged(run) == logged(plain := train(f"--max_steps {steps}", "plain")) and not (plain / "profile").exists()
