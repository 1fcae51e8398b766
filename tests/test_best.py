"""best/ holds the model with the least validation loss, when the last is clearly worse."""

import errno
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from stopping import after_update, kill_at, stop_at
from tiny import launch, logged, make_model, make_rows, reload, saved_weights, train

from training.snapshot import Snapshot
from util import UserError

OVERFITS = "--learning_rate 0.03 --eval_interval 5 --max_steps 60"


@pytest.fixture(autouse=True)
def model_and_data(in_a_scratch_folder):
    make_model()
    make_rows()


def best_step(run):
    losses = logged(run, "val_loss")
    step = 5 * losses.index(min(losses))
    summary = json.loads(Path(run, "summary.json").read_text())
    assert summary["best"] == {"step": step, "val_loss": min(losses)} and summary["after"]["val_loss"] == losses[-1]
    return step


def assert_holds_the_best(run, flags=OVERFITS, folder="model", file="model.safetensors"):
    stopped_there = train(f"{flags} --max_steps {best_step(run)}", "short")
    torch.testing.assert_close(load_file(run / "best" / file), load_file(stopped_there / folder / file), rtol=0, atol=0)


def test_a_run_of_a_few_seconds_keeps_its_best(capsys):
    run = train(OVERFITS)
    assert f"clearly worse than that of step {best_step(run)}" in capsys.readouterr().out
    assert not (run / "checkpoints").exists() and reload(run / "best")
    assert f"after step {best_step(run)}" in (run / "best/README.md").read_text()
    assert_holds_the_best(run)


def test_under_lora_it_is_an_adapter():
    make_rows(6)
    flags = f"{OVERFITS} --use_peft --add_tokens sky --max_steps 100"
    assert_holds_the_best(train(flags), flags, "adapter", "adapter_model.safetensors")


def test_a_run_whose_last_is_its_best_has_none(monkeypatch):
    stop_at(3, "--eval_interval 2 --max_steps 8", monkeypatch)
    assert Path("run/best").exists()
    run = train("--eval_interval 2 --max_steps 8")
    assert not (run / "best").exists() and "best" not in json.loads((run / "summary.json").read_text())


def test_the_start_can_be_the_best():
    run = train("--learning_rate 1 --eval_interval 5 --max_steps 5")
    assert best_step(run) == 0
    torch.testing.assert_close(load_file(run / "best/model.safetensors"), load_file("base/model.safetensors"))


def test_it_outlasts_a_stop_and_a_kill(monkeypatch):
    stop_at(47, OVERFITS, monkeypatch)
    kill_at(57, OVERFITS, monkeypatch)
    assert best_step(train(OVERFITS)) < 47
    assert_holds_the_best(Path("run"))


def test_it_is_taken_from_a_checkpoint_that_has_it():
    assert_holds_the_best(train(f"{OVERFITS} --save_interval 20 --keep_checkpoints 1"))


def test_an_extension_that_overfits_keeps_the_earlier_model():
    step = best_step(train(OVERFITS, "probe"))
    flags = f"{OVERFITS} --eval_interval 0"
    earlier = saved_weights(train(f"{flags} --max_steps {step}"))
    torch.testing.assert_close(load_file(train(flags) / "best/model.safetensors"), earlier, rtol=0, atol=0)


def test_a_run_that_diverges_keeps_it(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="not finite"):
        after_update(7, lambda: patch.setattr("training.validate.summed_loss", lambda *_: (float("nan"), 1)), patch)
        train(OVERFITS)
    expected = saved_weights(train(f"{OVERFITS} --max_steps 5", "short"))
    torch.testing.assert_close(load_file("run/best/model.safetensors"), expected, rtol=0, atol=0)


def test_past_its_time_only_a_clearly_better_model_is_copied(monkeypatch):
    def copies(out):
        taken = []
        with monkeypatch.context() as patch:
            patch.setattr(Snapshot, "take", lambda self, take=Snapshot.take: taken.append(take(self)))
            train("--eval_interval 1 --max_steps 20 --learning_rate 5e-4", out)
        return len(taken)

    with_time = copies("first")
    monkeypatch.setattr("training.best.Best.has_time_to_copy", lambda self: False)
    assert 0 < copies("second") < with_time / 2


def test_a_full_disk_costs_the_copy_and_not_the_run(monkeypatch, capsys):
    def fail(self):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Snapshot, "take", fail)
    assert saved_weights(train(OVERFITS)) and "could not be kept: [Errno 28]" in capsys.readouterr().err


@pytest.mark.parametrize(("kind", "in_memory"), [("cpu", False), ("cuda", True)])
def test_a_snapshot_gives_back_the_latest_weights(kind, in_memory):
    weights = {"matrix": torch.randn(3, 4), "empty": torch.zeros(0, 4), "gain": torch.randn(5)}
    snapshot = Snapshot(weights, Path(), SimpleNamespace(kind=kind, local_ranks=1))
    for _ in range(2):
        expected = {name: weight.clone() for name, weight in weights.items()}
        snapshot.take()
        for weight in weights.values():
            weight += 1
    torch.testing.assert_close({name: snapshot.read(name) for name in weights}, expected, rtol=0, atol=0)
    assert bool(snapshot.copies) == in_memory


@pytest.mark.parametrize("flags", ["", "--parallel fsdp", "--tensor_parallel 2", "--pipeline_parallel 2"])
def test_two_ranks_keep_the_best(flags):
    launch(f"{OVERFITS} {flags}", ranks=2)
    assert best_step("run") > 0
    scored = train("--init run/best --max_steps 1", "scored")
    assert logged(scored, "val_loss")[0] == pytest.approx(min(logged("run", "val_loss")), rel=1e-5)
