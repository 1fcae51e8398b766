"""The commands as functions: what they return and raise, and what they leave alone."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from tiny import ROOT, logged, make_model

import nanosft
from flags import parse
from nanosft.arguments import command_line

ROWS = [{"question": f"What is {n}?", "answer": n} for n in range(12)]
PLAIN = {"device": "cpu", "dtype": "float32", "max_new_tokens": 2}


def test_a_whole_job_in_one_process(capsys):
    make_model()
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    job = {"init": "base", "max_steps": 3, "val_size": 2, "output_dir": Path("run")} | PLAIN
    assert nanosft.finetune(dataset=ROWS, max_time="0s", **job)["paused"]
    run = nanosft.finetune(dataset=pd.DataFrame(ROWS), **job)
    assert run == json.loads(Path("run/summary.json").read_text()) | {"folder": "run"}
    printed = capsys.readouterr()  # as in a notebook, these are not the process's own streams
    assert "Resuming" in printed.err and "The model is in" in printed.out
    assert nanosft.score(init="run", **PLAIN)["loss"] == pytest.approx(run["after"]["val_loss"], rel=1e-4)
    shown = run["answers"][0]
    assert nanosft.sample(init="run", prompt=shown["prompt"], **PLAIN) == shown["after"]
    (row,) = nanosft.sample(init="run", prompts=["Hi"], candidates=["1", "2"], **PLAIN)
    assert row["prompt"] == "Hi" and sorted(row["probabilities"]) == ["1", "2"]
    assert Path(nanosft.export(init="run", output_dir="out")["folder"], "model.safetensors").exists()
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


def test_keywords_mean_what_they_say():
    Path("a.yaml").write_text("seed: 5")
    keywords = {"add_tokens": ["--x", "a.py", "<a,b>"], "system": "--help", "columns": {"instruction": "Q"}}
    keywords |= {"dataset": [ROWS, "b.json"], "fast": False, "lr": np.float32(0.5), "max_steps": None}
    options = parse("finetune", command_line((Path("a.yaml"),), keywords))
    assert (options.add_tokens, options.system, options.columns) == (
        ("--x", "a.py", "<a,b>"),
        "--help",
        ("instruction=Q",),
    )
    assert (options.seed, options.fast, options.learning_rate, options.max_steps) == (5, False, 0.5, None)
    assert [json.loads(line) for line in Path(options.dataset[0]).read_text().splitlines()] == ROWS
    assert options.dataset[1:] == ("b.json",)


def test_a_data_frame_keeps_its_values():
    frame = pd.DataFrame({"text": ["é", None], "label": [7, None], "tags": [np.array([1, 2]), []]})
    (stored,) = command_line((frame.assign(day=pd.Timestamp("2020-01-02")),), {})
    assert Path(stored).read_text(encoding="utf-8").splitlines() == [
        '{"text": "é", "label": 7, "tags": [1, 2], "day": "2020-01-02 00:00:00"}',
        '{"text": null, "label": null, "tags": [], "day": "2020-01-02 00:00:00"}',
    ]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"lerning_rate": 1}, "did you mean learning_rate"),
        ({"batch_size": 0}, "^batch_size must be a whole number"),
        ({"prompt": "Hi"}, "option of sample"),
        ({"dataset": []}, "no rows"),
        ({"dataset": {"question": ["a"]}}, "list of dicts"),
        ({"dataset": [{"question": b"a"}]}, "holds the bytes"),
        ({"dataset": ROWS, "init": "no/such/model"}, "does not exist"),
    ],
)
def test_a_mistake_is_an_exception(keywords, message):
    with pytest.raises(nanosft.Error, match=message):
        nanosft.finetune(**keywords)


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize("ending", ["Ctrl-C", "kill"])
def test_a_run_saves_when_its_caller_is_interrupted_or_dies(ending):
    make_model()
    call = f"nanosft.finetune(init='base', dataset={ROWS}, max_steps=10**6, output_dir='run', **{PLAIN})"
    script = f"import nanosft, signal; signal.signal(signal.SIGINT, signal.default_int_handler); {call}"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    words = [sys.executable, "-c", script]
    with subprocess.Popen(words, env=environment, stderr=subprocess.PIPE, start_new_session=True) as caller:
        while caller.poll() is None and not (Path("run/metrics.jsonl").exists() and logged("run")):
            time.sleep(0.05)
        (child,) = psutil.Process(caller.pid).children()
        os.killpg(caller.pid, signal.SIGINT if ending == "Ctrl-C" else signal.SIGKILL)
        printed = caller.communicate(timeout=60)[1].decode()  # the child holds the pipe too
    assert f"Paused after step {len(logged('run'))}" in printed and ("KeyboardInterrupt" in printed) == (
        ending == "Ctrl-C"
    )
    assert Path(f"run/checkpoints/step-{len(logged('run')):08}").exists()
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
