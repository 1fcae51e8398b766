"""Stopping, killing and resuming. KILLS=100 makes the random test a long one."""

import itertools
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from stopping import assert_same_updates, stop_at
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import ROOT, command, launch, logged, make_model, make_rows, saved_weights, train, write_rows

import loss
from util import UserError

RUN = "--max_steps 8 --schedule cosine --warmup_steps 2 --eval_interval 2"  # an epoch is 3 updates


@pytest.fixture(autouse=True)
def model_and_data(in_a_scratch_folder):
    make_model()
    make_rows()


def assert_identical(run, unbroken):
    assert_same_updates(run, unbroken)
    for name in ("step", "val_loss"):
        assert logged(run, name) == logged(unbroken, name)
    board = EventAccumulator(f"{run}/tensorboard").Reload()
    assert [event.step for event in board.Scalars("loss")] == list(range(1, len(logged(run)) + 1))
    assert [event.step for event in board.Tensors("answers/text_summary")] == [0, len(logged(run))]


def assert_close(run, unbroken):
    for name in ("step", "loss", "tokens", "val_loss"):
        assert logged(run, name) == pytest.approx(logged(unbroken, name), rel=1e-4)


def checkpoints(run="run"):
    return [int(folder.name.removeprefix("step-")) for folder in sorted(Path(run).glob("checkpoints/step-*"))]


def start(flags, out="run", ranks=1):
    return subprocess.Popen(command(flags, out, ranks), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition() and process.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def has_trained(run="run"):
    return Path(run, "metrics.jsonl").exists() and '"lr"' in Path(run, "metrics.jsonl").read_text()


@pytest.mark.parametrize(
    "flags", ["--dropout 0.1", "--dtype float16", "--use_peft --lora_dropout 0.1 --dtype bfloat16"]
)
def test_a_resume_in_the_second_epoch_is_exact(flags, monkeypatch):
    stop_at(4, f"{RUN} {flags}", monkeypatch)  # a validation is due there, and is abandoned
    assert checkpoints()[-1] == 4 and len(logged("run", "val_loss")) == 2 and not Path("run/model").exists()
    assert_identical(train(f"{RUN} {flags}"), train(f"{RUN} {flags}", "unbroken"))


def test_kills_at_random_moments_change_nothing():
    kills, draw, mid_save = int(os.environ.get("KILLS", "3")), random.Random(0), 0
    flags = f"{RUN} --dropout 0.1 --save_interval 2 --eval_interval 5 --max_steps {10 * kills + 20}"
    for kill in range(kills):
        launched = time.time()
        process = start(flags)

        def is_saving(since=launched):
            events = [path.name.split(".")[3] for path in Path("run").glob("tensorboard/events*")]
            return any(int(made) > since for made in events) and any(Path("run").glob("checkpoints/.*.partial"))

        def is_frozen_in_a_save(process=process, is_saving=is_saving):
            process.send_signal(signal.SIGSTOP)
            time.sleep(0.005)
            return is_saving() or process.send_signal(signal.SIGCONT)

        if kill % 10 == 9:
            time.sleep(draw.uniform(0, 2))  # while it starts up
        else:
            wait_for(is_saving, process)
            if kill % 3:
                time.sleep(draw.uniform(0, 0.08))
            else:
                wait_for(is_frozen_in_a_save, process)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        mid_save += any(Path("run").glob("checkpoints/.*.partial"))
    print(f"{kills} kills, {mid_save} of which left a save half done")
    assert mid_save
    assert_identical(train(flags), train(flags, "unbroken"))


def test_resumes_on_other_rank_counts_and_devices():
    """max_time lets each launch make one update."""
    flags = f"{RUN} --max_time 0s"
    launch(flags, ranks=2)
    launch(f"{flags} --parallel fsdp", ranks=2)
    launch(f"{flags} --parallel fsdp", ranks=3)
    assert checkpoints()[-1] == 3 and len(list(Path("run/checkpoints/step-00000003").glob("*.safetensors"))) == 3
    from_shards = train("--init run/checkpoints/step-00000003 --learning_rate 0", "from_shards")
    torch.testing.assert_close(saved_weights(from_shards), saved_weights("run"), rtol=0, atol=0)
    launch(f"{flags} --device qaic", PYTHONPATH=str(ROOT / "tests/qaic"))
    assert_close(train(RUN), train(RUN, "unbroken"))


def test_max_time_writes_the_model_and_stays_resumable(capsys):
    train(f"{RUN} --max_time 0s")
    assert checkpoints() == [1] and saved_weights("run") and "To go on" in capsys.readouterr().err
    assert_identical(train(RUN), train(RUN, "unbroken"))


def test_a_run_without_a_folder_prints_the_command_that_resumes_it():
    words = command(f"{RUN} --max_time 0s")
    words = words[: words.index("--output_dir")] + words[words.index("--output_dir") + 2 :]
    paused = subprocess.run(words, capture_output=True, text=True)
    printed = paused.stderr.partition("To go on: python ")[2].splitlines()[0]
    subprocess.run([sys.executable, *printed.split(), "--max_time", "1h"], check=True, capture_output=True)
    (run,) = Path("runs").iterdir()
    assert len(logged(run)) == 8


def test_an_error_in_an_update_keeps_those_before_it(monkeypatch):
    forward = loss.Loss.forward

    def forward_and_fail(self, *arguments):
        if len(logged("run")) == 3:
            raise RuntimeError("C++ compile error")
        return forward(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="compile error"):
        patch.setattr(loss.Loss, "forward", forward_and_fail)
        train(RUN)
    assert checkpoints()[-1] == 3
    assert_identical(train(RUN), train(RUN, "unbroken"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, None])
def test_a_closed_pipe_costs_no_work(number):
    """As in `finetune.py 2>&1 | tee log`, where Ctrl-C ends tee first."""
    words = command(f"--max_steps {100_000 if number else 60} --eval_interval 1")
    not_under_nohup = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # which the tests themselves may be
    process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, preexec_fn=not_under_nohup)
    wait_for(has_trained, process)
    process.stdout.close()
    if number:
        process.send_signal(number)
        assert process.wait() == 128 + number and checkpoints()[-1] == len(logged("run"))
    else:
        assert process.wait() == 0 and Path("run/summary.json").exists()


def test_metrics_that_a_resume_adds_are_checked():
    write_rows("rows.jsonl", [{"text": f"the sky {n}"} for n in range(9)])
    train("--max_time 0s")
    with pytest.raises(UserError, match="documents have no answers"):
        train("--metrics f1")


def test_a_finished_run_is_left_alone():
    train()
    before = {path: path.stat().st_mtime_ns for path in Path("run").rglob("[!.]*")}
    train()
    assert before == {path: path.stat().st_mtime_ns for path in Path("run").rglob("[!.]*")}


def test_a_changed_option_model_or_file_is_refused_by_name(monkeypatch):
    stop_at(1, "", monkeypatch)
    with pytest.raises(UserError, match="batch_size was 4 and is now 2"):
        train("--batch_size 2")
    make_model(folder="other", initializer_range=0.2)
    with pytest.raises(UserError, match="the model differs; init was base and is now other"):
        train("--init other")
    make_rows(seed=1)
    with pytest.raises(UserError, match="the training data differs"):
        train()
    assert checkpoints() == [1] and len(logged("run")) == 1


@pytest.mark.parametrize("damage", ["cut", "flipped", "missing", "no state"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, monkeypatch, capsys):
    stop_at(5, f"{RUN} --save_interval 2", monkeypatch)
    file = Path("run/checkpoints/step-00000005", "state.json" if damage == "no state" else "means.safetensors")
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]) if damage == "flipped" else content[:100])
    if damage == "missing":
        file.unlink()
    assert_identical(train(RUN), train(RUN, "unbroken"))
    said = capsys.readouterr().err
    assert "step-00000005 is damaged" in said and "Resuming from run/checkpoints/step-00000004" in said


def test_the_newest_and_the_best_checkpoints_are_kept():
    run = train("--learning_rate 0.03 --max_steps 120 --eval_interval 5 --save_interval 20 --keep_checkpoints 2")
    losses = logged(run, "val_loss")
    assert checkpoints() == [5 * losses.index(min(losses)), 100, 120]


def test_the_clock_saves_checkpoints(monkeypatch):
    assert checkpoints(train(out="short")) == []
    minutes = itertools.count(time.monotonic(), 60)  # each look at the clock takes a minute
    monkeypatch.setattr("training.checkpoint.time", SimpleNamespace(monotonic=minutes.__next__))
    assert checkpoints(train("--max_steps 14"))[0] in (10, 11, 12)


def test_a_run_stands_for_its_newest_work_not_for_an_earlier_pause(monkeypatch):
    train(f"{RUN} --max_time 0s")
    stop_at(5, RUN, monkeypatch)
    by_run, by_checkpoint = train("--init run", "a"), train("--init run/checkpoints/step-00000005", "b")
    assert logged(by_run) == logged(by_checkpoint)


def test_patience_never_keeps_a_damaged_best(monkeypatch, capsys):
    flags = "--learning_rate 0.03 --eval_interval 2 --max_steps 200 --patience 2"
    unbroken = train(flags, "unbroken")
    best, last = json.loads((unbroken / "summary.json").read_text())["after"]["step"], len(logged(unbroken))
    stop_at(last - 1, flags, monkeypatch)
    Path(f"run/checkpoints/step-{best:08d}/generation_config.json").write_text("{}")
    assert json.loads((train(flags) / "summary.json").read_text())["after"]["step"] != best
    assert f"Step {best} validated better, but its checkpoint is damaged" in capsys.readouterr().err


def test_fsdp_does_not_hang_when_the_model_cannot_be_written():
    Path("run").mkdir()
    Path("run/.model.partial").touch()
    assert "error: [Errno 17] File exists" in launch("--parallel fsdp", ranks=2, check=False).stderr


def test_a_resume_keeps_its_micro_batch_size(monkeypatch):
    stop_at(1, "--micro_batch_tokens 100", monkeypatch)
    sizes, forward = [], loss.Loss.forward
    monkeypatch.setattr(
        loss.Loss, "forward", lambda self, b, *rest: sizes.append(len(b.paths)) or forward(self, b, *rest)
    )
    train()
    assert max(sizes) < 3


def test_sigterm_stops_all_ranks_together_and_a_second_job_is_refused():
    process = start("--max_steps 100000", ranks=2)
    wait_for(has_trained, process)
    with pytest.raises(UserError, match="another job is running"):
        train("--max_steps 100000")
    process.terminate()
    assert "Paused after step" in process.communicate(timeout=25)[1]
    assert checkpoints() == [len(logged("run"))]


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_saves_and_a_second_one_quits_at_once(presses):
    make_rows(2000)  # an update takes long enough for both presses to land in it
    process = start("--max_steps 100000 --batch_size 2000")
    wait_for(has_trained, process)
    time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    if presses == 2:
        next(line for line in process.stderr if "Stopping" in line)
        process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.stderr.read()
    assert process.wait() == (130 if presses == 1 else -signal.SIGINT)
    assert presses == 2 or checkpoints() == [len(logged("run"))]


def start_hosts(flags, folders):
    """Two torchrun nodes on the loopback address, each working in its own folder."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = [
            "--nnodes=2",
            "--nproc-per-node=1",
            "--master-addr=127.0.0.1",
            f"--master-port={probe.getsockname()[1]}",
        ]
    launcher = [sys.executable, "-m", "torch.distributed.run", *meeting]
    return [
        subprocess.Popen(
            [*launcher, f"--node-rank={rank}", *command(flags)[1:]], cwd=folder, stderr=subprocess.PIPE, text=True
        )
        for rank, folder in enumerate(folders)
    ]


def on_two_hosts(flags, folders=(".", "far")):
    return [(host.communicate(timeout=120)[1], host.returncode) for host in start_hosts(flags, folders)]


def test_two_hosts_that_see_different_checkpoints(monkeypatch):
    shutil.copytree("base", "far/base")
    shutil.copy("rows.jsonl", "far")
    stop_at(1, RUN, monkeypatch)
    stop_at(5, RUN, monkeypatch, out="far/run")
    assert all("do not share it" in said and status for said, status in on_two_hosts(f"{RUN} --parallel fsdp"))
    assert [status for _, status in on_two_hosts(RUN)] == [0, 0]
    assert_close("run", train(RUN, "unbroken"))


def test_two_hosts_that_share_a_folder(monkeypatch):
    stop_at(4, RUN, monkeypatch)
    assert [status for _, status in on_two_hosts(f"{RUN} --parallel fsdp", (".", "."))] == [0, 0]
    assert_close("run", train(RUN, "unbroken"))


def test_when_one_of_two_hosts_dies_the_other_exits():
    import psutil

    near, far = start_hosts("--max_steps 100000 --parallel fsdp", (".", "."))
    wait_for(has_trained, near)
    psutil.Process(far.pid).children()[0].kill()
    assert "lost touch with another rank" in near.communicate(timeout=60)[1] and near.returncode
    far.communicate(timeout=60)


def test_a_stored_run_of_format_1_resumes_and_a_newer_format_is_refused():
    shutil.copytree(ROOT / "tests/stored/run-v1", ".", dirs_exist_ok=True)
    flags = "--init scratch --tokenizer base --n_layer 1 --n_embd 4 --block_size 200 --max_steps 3"
    shutil.copytree("run", "newer")
    assert logged(train(flags)) == pytest.approx(logged(train(flags, "unbroken")), rel=1e-5)
    for file in ("checkpoints/step-00000001/state.json", "config.json"):
        path = Path("newer", file)
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
        with pytest.raises(UserError, match="format version 99.*upgrade"):
            train(flags, "newer")


@pytest.mark.parametrize(
    ("name", "flags", "ranks"),
    [("llama", "", 1), ("lora", "--use_peft --lora_rank 2 --add_tokens sky <new>", 1), ("fsdp", "--parallel fsdp", 2)],
)
def test_stored_runs_end_as_the_release_that_wrote_them_ended_them(name, flags, ranks):
    shutil.rmtree("base")
    shutil.copytree(ROOT / "tests/stored/runs-v1", ".", dirs_exist_ok=True)
    flags += " --max_steps 5 --schedule cosine"
    launch(flags, name, ranks) if ranks > 1 else train(flags, name)
    assert logged(name, "seconds")[:2] == logged(f"endings/{name}", "seconds")[:2]  # it did not start again
    for figure in ("loss", "lr", "grad_norm", "val_loss"):
        assert logged(name, figure) == pytest.approx(logged(f"endings/{name}", figure), rel=1e-5)
    torch.testing.assert_close(saved_weights(name), saved_weights(f"endings/{name}"), rtol=0, atol=2e-6)


def test_a_stored_run_whose_data_now_reads_otherwise_is_refused_and_still_works_as_init():
    shutil.rmtree("base")
    shutil.copytree(ROOT / "tests/stored/runs-v1", ".", dirs_exist_ok=True)
    make_rows(seed=1)
    with pytest.raises(UserError, match="(?s)training data differs.*0.2.0 began it.*--init llama"):
        train("--max_steps 5 --schedule cosine", "llama")
    assert len(logged(train("--init llama"))) == 4


def test_a_resume_on_three_ranks_is_exact():
    """The order in which DDP sums three gradients must not depend on when the job was launched."""
    launch("--max_time 0s", ranks=3)
    launch(ranks=3)
    launch(out="unbroken", ranks=3)
    assert_identical("run", "unbroken")
