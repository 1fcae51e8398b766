"""--report_to, with offline and local stores only."""

import json
import os
import sys
import threading
from pathlib import Path

import pytest
from stopping import kill_at, stop_at
from tiny import logged, make_model, make_rows, train

from training import sinks
from util import UserError

RUN = "--max_steps 6 --eval_interval 2"


@pytest.fixture(autouse=True)
def nothing_leaves_the_machine(in_a_scratch_folder, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    settings |= {f"WANDB_{kind}_DIR": str(tmp_path / "wandb") for kind in ("CONFIG", "CACHE", "DATA")}
    settings |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    for name, value in (settings | {"DO_NOT_TRACK": "true"}).items():
        monkeypatch.setenv(name, value)
    make_model()
    make_rows()


def interrupted_twice_and_extended(flags, monkeypatch):
    stop_at(2, flags, monkeypatch)  # its validation is left to the next launch
    kill_at(5, flags, monkeypatch)  # steps 3 to 5 are done again
    train(flags)
    return train(f"{flags} --max_steps 8")


def test_mlflow_gets_each_figure_once_in_one_run(monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setattr(sinks, "SECONDS_TO_CATCH_UP", 120)  # it must first make its database
    rows = map(json.loads, Path("rows.jsonl").read_text().splitlines())
    Path("answers.txt").write_text("\n".join(row["output"] for row in rows))
    run = interrupted_twice_and_extended(f"{RUN} --report_to mlflow --candidates answers.txt", monkeypatch)
    client = mlflow.MlflowClient()
    (tracked,) = client.search_runs([client.get_experiment_by_name("nanosft").experiment_id])
    for ours, theirs in (("loss", "loss"), ("val_loss", "val_loss"), ("hits@1", "hits_at_1")):
        history = sorted(client.get_metric_history(tracked.info.run_id, theirs), key=lambda metric: metric.step)
        assert [metric.value for metric in history] == logged(run, ours) != []
    assert (tracked.data.params["max_steps"], tracked.data.tags["max_steps"]) == ("6", "8")
    assert tracked.info.status == "FINISHED"


def test_wandb_gets_each_figure_once_in_one_run_and_no_example(monkeypatch):
    wandb = pytest.importorskip("wandb")
    rows = []
    monkeypatch.setattr(wandb.Run, "log", lambda self, row, log=wandb.Run.log: rows.append(row) or log(self, row))
    run = interrupted_twice_and_extended(f"{RUN} --report_to wandb", monkeypatch)
    wandb.teardown()
    for name in ("step", "loss", "val_loss"):
        assert [row[name] for row in rows if name in row] == logged(run, name)
    files = list(run.glob("trackers/wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    stored = b"".join(file.read_bytes() for file in files)
    assert b"val_loss" in stored and b"learning_rate" in stored and b"Instruction" not in stored


def test_no_tracker_starts_unless_it_is_asked_for():
    for out, flags in enumerate(["", "--report_to none", "--report_to tensorboard"]):
        assert {"tensorboard", "trackers"} & set(os.listdir(train(flags, f"run{out}"))) == {"tensorboard"}


def test_a_missing_or_unknown_tracker_is_refused_before_any_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"):
        train("--report_to wandb")
    with pytest.raises(UserError, match="report_to must be one of"):
        train("--report_to comet")


@pytest.mark.parametrize("method", ["__init__", "send", "close"])
@pytest.mark.parametrize(("hangs", "said"), [(False, "mlflow failed, and the run goes on"), (True, "has not answered")])
def test_a_tracker_that_fails_or_hangs_stops_nothing(method, hangs, said, monkeypatch, capsys):
    def go_wrong(*_, **__):
        if hangs:
            threading.Event().wait()
        raise ConnectionError("refused")

    methods = {name: lambda *_, **__: None for name in ("__init__", "send", "close")} | {method: go_wrong}
    monkeypatch.setattr(sinks, "TRACKERS", {"mlflow": type("Broken", (), methods | {"id": "1"})})
    monkeypatch.setattr(sinks, "SECONDS_TO_CATCH_UP", 0.5)
    monkeypatch.setattr("finetune.check_trackers", lambda options: None)
    assert (train("--report_to mlflow") / "summary.json").exists()
    assert said in capsys.readouterr().err


@pytest.mark.parametrize("method", ["__init__", "figures", "text", "close"])
def test_tensorboard_failing_stops_nothing(method, monkeypatch, capsys):
    monkeypatch.setattr(sinks.TensorBoard, method, lambda *_: 1 / 0)
    assert len(logged(train())) == 4 and capsys.readouterr().err.count("TensorBoard failed") == 1
