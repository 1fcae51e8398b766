"""Bad numbers, faults of the machine, and users' mistakes."""

import http.server
import json
import resource
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from tiny import ROOT, command, launch, logged, make_model, make_rows, options_for, saved_weights, train

import config
import loss
from device import DataParallel, Device, choose_device, choose_dtype, choose_threads
from flags import parse
from inference.memory import make_layout
from model import GPT, GPTConfig
from util import UserError

FORWARD = loss.Loss.forward


@pytest.fixture(autouse=True)
def model_and_data(in_a_scratch_folder):
    make_model()
    make_rows()


def after_each_forward(monkeypatch, fault):
    """In training, calls fault(model, batch, scale, number of the call)."""
    forward, calls = loss.Loss.forward, []

    def forward_with_fault(self, batch, scale=1.0):
        result = forward(self, batch, scale)
        if torch.is_grad_enabled():
            calls.append(batch)
            fault(self.model, batch, scale, len(calls))
        return result

    monkeypatch.setattr(loss.Loss, "forward", forward_with_fault)


def poison(model):
    weight = model.transformer.ln_f.weight
    weight.grad = torch.full_like(weight, torch.inf)


def test_an_update_with_a_bad_gradient_is_skipped(monkeypatch):
    one_update = train("--max_steps 1", "clean")
    after_each_forward(monkeypatch, lambda model, batch, scale, call: call == 2 and poison(model))
    run = train("--max_steps 2")
    assert logged(run)[1] is None
    torch.testing.assert_close(saved_weights(run), saved_weights(one_update), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_bad_numbers_that_persist_stop_the_run_and_are_not_saved(dtype, monkeypatch):
    after_each_forward(monkeypatch, lambda model, batch, scale, call: call > 1 and poison(model))
    with pytest.raises(UserError, match="gradient is not finite at step 4"):
        train(f"--max_steps 9 --save_interval 1 --dtype {dtype}")
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000001"]
    assert not Path("run/model").exists()


def test_a_float16_overflow_is_done_again_at_a_lower_scale(monkeypatch):
    clean = train("--dtype float16", "clean")
    after_each_forward(monkeypatch, lambda model, batch, scale, call: scale > 20 and poison(model))
    assert logged(train("--dtype float16")) == pytest.approx(logged(clean), rel=1e-3)


@pytest.mark.parametrize(
    "flags", ["--learning_rate 1e30", *(f"--learning_rate {rate} --max_steps 1 --val_size 0" for rate in (1e30, 1e39))]
)
def test_a_run_that_diverges_saves_no_model(flags):
    with pytest.raises(UserError, match="finite"):
        train(flags)
    assert not Path("run/model").exists()


def test_an_activation_too_large_for_float16_stops_the_run():
    model = make_model()
    model.transformer.h[0].mlp.c_fc.bias.data[0] = 1e6
    model.save_pretrained("base")
    with pytest.raises(UserError, match="not finite.*float32"):
        train("--dtype float16")
    assert not Path("run/model").exists()


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_running_out_of_memory_shrinks_the_micro_batch(layout, monkeypatch):
    roomy, limit = train(out="roomy"), 150

    def fault(model, batch, scale, call):
        if batch.tokens.size > limit:
            raise torch.OutOfMemoryError

    after_each_forward(monkeypatch, fault)
    assert logged(train(f"--layout {layout}"), "grad_norm") == pytest.approx(logged(roomy, "grad_norm"), rel=1e-4)
    limit = 10
    with pytest.raises(UserError, match="single example.*--gradient_checkpointing"):
        train(f"--layout {layout}", "tight")


def test_a_validation_that_runs_out_of_memory_shrinks_the_micro_batch_too(monkeypatch):
    roomy, forward = train(out="roomy"), loss.Loss.forward

    def forward_within_a_limit(self, batch, scale=1.0):
        if batch.tokens.size > 150:
            raise torch.OutOfMemoryError
        return forward(self, batch, scale)

    monkeypatch.setattr(loss.Loss, "forward", forward_within_a_limit)
    assert logged(train(), "val_loss") == pytest.approx(logged(roomy, "val_loss"), rel=1e-4)


def test_the_micro_batch_follows_the_free_memory(monkeypatch):
    with torch.device("meta"):
        model, device = GPT(GPTConfig()), Device(options_for())

    def size(gigabytes, checkpoint_every=0, earlier=None):
        monkeypatch.setattr(Device, "free_memory", lambda self: int((gigabytes + 0.5) * 2**30))
        model.checkpoint_every = checkpoint_every
        return make_layout(loss.Loss(model, device), DataParallel(device), options_for(), earlier).budget

    assert 64 < size(1) < size(2) < size(2, 2) < size(2, 1) <= size(100)
    assert size(100, earlier=500) == 500 and size(1, earlier=2048) == size(1)


def test_a_full_disk_keeps_the_last_checkpoint():
    """A limit on file size fails a write part of the way through, as a full disk does."""
    train("--max_time 0s")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    done = subprocess.run(command("--save_interval 1"), capture_output=True, text=True, preexec_fn=limit)
    assert done.returncode == 1 and "cannot save" in done.stderr and "Traceback" not in done.stderr
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000001"]
    assert logged(train()) == logged(train(out="unbroken"))


def test_a_folder_that_cannot_take_the_run_is_found_before_training(monkeypatch):
    with pytest.raises(UserError, match="cannot write to rows.jsonl/run"):
        train(out="rows.jsonl/run")
    with pytest.raises(UserError, match="config.json would be overwritten"):
        train(out="base")
    full = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    with pytest.raises(UserError, match="space left"):
        train()
    assert not Path("run/metrics.jsonl").exists()


def test_defaults_then_files_then_flags():
    Path("a.py").write_text("import math\n_half = 4\nbatch_size = 2 * _half\nseed = 1\nuse_peft = True\ndropout = 0.1")
    Path("b.py").write_text("seed = 2\ndataset = ['x', 'y']\ncompile = False")
    options = parse("finetune", ["--use-peft", "false", "--truncate", "a.py", "b.py", "--dropout=0.2"])
    assert (options.batch_size, options.seed, options.dropout, options.dataset) == (8, 2, 0.2, ("x", "y"))
    assert (options.use_peft, options.truncate, options.compile) == (False, True, "false")
    assert parse("finetune", ["--model-name", "m"]).init == "m"
    assert [config.seconds_in(text) for text in ("45m", "2h", "01:02:03:04")] == [2700, 7200, 93784]


@pytest.mark.parametrize("file", sorted((ROOT / "configs").glob("*.py")), ids=lambda file: file.name)
def test_the_bundled_configs_parse_from_any_folder(file):
    assert parse("finetune", [f"configs/{file.name}"]) == parse("finetune", [str(file)]) != config.Options()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lerning_rate 1", "did you mean learning_rate"),
        ("typo.py", "bach_size in typo.py; did you mean batch_size"),
        ("absent.py", "absent.py"),
        ("--prompt hi", "option of sample"),
        ("--batch_size 0", "at least 1"),
        ("--batch_size 1.5", "whole number"),
        ("--dropout 1", "below 1"),
        ("--learning_rate nan", "must be a number"),
        ("--schedule step", "constant, linear, cosine"),
        ("--max_time soon", "45m"),
        ("--device tpu", "auto, cpu"),
        ("--device qaic:0", "torch_qaic"),
        ("--context_length 513", "512 positions"),
        ("--context_length 8", "no usable example"),
        ("--lora_rank 4", "add --use_peft"),
        ("--n_head 4", "has 2 heads"),
        ("--n_layer 3", "--init scratch"),
        ("--rope_scale 2", "rotary"),
        ("--patience 2 --val_size 0", "validate on"),
    ],
)
def test_a_mistake_names_its_cause_and_leaves_nothing_behind(flags, message):
    Path("typo.py").write_text("bach_size = 4")
    with pytest.raises(UserError, match=message):
        train(flags)
    assert not Path("run").exists()


def test_help_and_option_errors_come_before_torch_is_imported():
    for script in ("prepare_alpaca", "finetune", "sample", "score"):
        for flag, status in (("--help", 0), ("--nonsense", 1)):
            done = subprocess.run(
                [sys.executable, "-X", "importtime", ROOT / f"{script}.py", flag], capture_output=True
            )
            assert done.returncode == status and b"numpy" not in done.stderr and b"Traceback" not in done.stderr


def test_devices_under_torchrun(monkeypatch):
    monkeypatch.setattr("device.count_of", lambda kind: 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert choose_device("cuda") == torch.device("cuda", 1)
    with pytest.raises(UserError, match="no index"):
        choose_device("cuda:0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(UserError, match="4 ranks need 4 cuda devices and there are 2"):
        choose_device("cuda")


def test_a_card_without_bfloat16_refuses_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    assert choose_dtype("auto", "cuda") == torch.float16
    with pytest.raises(UserError, match="no bfloat16"):
        choose_dtype("bfloat16", "cuda")


def test_threads_follow_affinity_a_containers_quota_and_the_user(monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16))
    monkeypatch.setattr("util.cgroup_limit", lambda name: [])
    assert choose_threads(2) == torch.get_num_threads()  # the tests set OMP_NUM_THREADS
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "1")  # torchrun sets it too, so its own environment counts
    monkeypatch.setattr("psutil.Process.environ", lambda self: {})
    assert choose_threads(2) == 8
    monkeypatch.setattr("util.cgroup_limit", lambda name: [600_000, 100_000])
    assert choose_threads(2) == 3
    monkeypatch.setattr("psutil.Process.environ", lambda self: {"OMP_NUM_THREADS": "1"})
    assert choose_threads(2) == torch.get_num_threads()


def test_a_failure_after_the_last_update_loses_none(monkeypatch):
    def fail(*_):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(UserError, match="out of memory"):
        patch.setattr("training.ending.write_model", fail)
        train("--use_peft")
    assert Path("run/adapter/adapter_model.safetensors").exists()
    after_each_forward(monkeypatch, fail)  # so the repeat must make no update
    resumed = saved_weights(train("--use_peft"))
    monkeypatch.setattr(loss.Loss, "forward", FORWARD)
    torch.testing.assert_close(resumed, saved_weights(train("--use_peft", "unbroken")), rtol=0, atol=0)


def test_a_run_finishes_without_its_plot_or_its_peak_memory(monkeypatch, capsys):
    read_text = Path.read_text
    monkeypatch.setattr(Path, "read_text", lambda p, **how: "" if p.name == "status" else read_text(p, **how))
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert json.loads((train() / "summary.json").read_text())["peak_memory_bytes"] == [None]
    assert "loss.png was not drawn" in capsys.readouterr().err


def test_a_cpu_without_bfloat16_instructions_gets_float32(monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    for has_them, dtype in ((False, torch.float32), (True, torch.bfloat16)):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda answer=has_them: answer)
        assert choose_dtype("auto", "cpu") == dtype


@pytest.mark.parametrize(("reply", "message"), [("GatedRepo", "hf auth login"), (None, "cannot get org/model")])
def test_a_gated_model_and_an_unreachable_hub(reply, message):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", reply)
            self.end_headers()

    server = http.server.HTTPServer(("127.0.0.1", 0), Hub)
    if reply:
        threading.Thread(target=server.serve_forever, daemon=True).start()
    else:
        server.server_close()
    done = launch("--init org/model", check=False, HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HOME="hub")
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr
