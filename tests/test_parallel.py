"""Tensor, sequence and pipeline parallelism against one process. MOST_RANKS=8 adds the launches of 6 and 8 ranks."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from test_architectures import MODELS
from test_resume import has_trained, start_hosts, wait_for
from tiny import ROOT, logged, make_model, make_rows, options_for, saved_weights, train, words_for

from data import Example, Layout
from model import GPTConfig
from parallel import choose_parallelism
from parallel.pipeline import Pipeline, blocks_by_stage
from parallel.tensor import TensorParallel
from util import UserError

TP, PP, FSDP, NO_SP = "--tensor_parallel 2", "--pipeline_parallel 2", "--parallel fsdp", "--sequence_parallel false"
PP3 = "--pipeline_parallel 3"
RUN = "--max_steps 2 --batch_size 6 --max_new_tokens 3"
LORA = "--use_peft --lora_rank 2 --learning_rate 1e-2 --add_tokens sky <new>"
PADDED = "--layout padded"
METRICS = "--metrics loss f1 hits@3 --candidates candidates.txt"


def make_base(name):
    """Three blocks, where the model allows it, and a vocabulary that two ranks do not divide."""
    architecture, settings = MODELS.get(name, (name, {"n_layer" if name == "gpt2" else "num_hidden_layers": 3}))
    if not Path(name).exists():
        make_model(architecture, name, vocab_size=377, **json.loads(json.dumps(settings)))


def write_data():
    make_rows(45)
    answers = [json.loads(line)["output"] for line in Path("rows.jsonl").read_text().splitlines()]
    Path("candidates.txt").write_text("\n".join(answers))


def launch_all(ranks, runs):
    write_data()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    flags = [" ".join(words_for(f"{RUN} {run}")) for run in runs]
    done = subprocess.run(
        [*launcher, ROOT / "tests/several_runs.py", *flags], capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr


def assert_same_run(run, alone):
    for name in ("loss", "grad_norm", "val_loss"):
        assert logged(run, name) == pytest.approx(logged(alone, name), rel=2e-5), (run, name)
    ours, expected = saved_weights(run), saved_weights(alone)
    assert ours.keys() == expected.keys()
    for name in expected:
        # A key bias has no true gradient, so AdamW moves it by rounding noise alone.
        if not name.endswith(("c_attn.bias", "k_proj.bias")):
            assert (ours[name] - expected[name]).abs().mean() < 1e-6, (run, name)
    summaries = [json.loads(Path(folder, "summary.json").read_text()) for folder in (run, alone)]
    assert summaries[0]["answers"] == summaries[1]["answers"], run
    assert summaries[0]["after"] == pytest.approx(summaries[1]["after"], rel=2e-5), run


def compare(ranks, cases):
    """Each case is a model, the flags that one process gets too, and those that split the model."""
    folders = ["_".join(f"{model} {flags} {split}".split()) for model, flags, split in cases]
    for model, _, _ in cases:
        make_base(model)
    launch_all(ranks, [f"--init {m} {f} {s} --output_dir {out}" for (m, f, s), out in zip(cases, folders, strict=True)])
    for (model, flags, split), folder in zip(cases, folders, strict=True):
        for rank in range(ranks):
            shares = json.loads(Path(folder, f"shares-{rank}.json").read_text())
            assert shares["weights"] < 0.7 and shares["tokens"] == (0.5 if TP in split and NO_SP not in split else 1)
        assert_same_run(folder, train(f"{RUN} --init {model} {flags}", "_".join(f"{model} {flags} alone".split())))


def test_tensor_parallelism_matches_one_process():
    cases = [(model, "", TP) for model in ("llama", "qwen2", "phi4-mini", "smollm3", "gemma3_text")]
    cases += [("gpt2", METRICS, TP), ("gpt2", LORA, TP), ("qwen3", f"{LORA} {PADDED}", f"{TP} {NO_SP}")]
    # With the whole stream on every rank, the residual dropout is the first rank's, and so one process's.
    cases += [("gemma3_text", "--dropout 0.2", f"{TP} {NO_SP}"), ("qwen3", PADDED, f"{TP} --gradient_checkpointing")]
    compare(2, cases)


def test_a_pipeline_matches_one_process():
    cases = [("gpt2", METRICS, PP), ("llama", "", PP), ("gpt2", LORA, PP), ("qwen3", f"{LORA} {PADDED}", PP)]
    many = ("llama", "--batch_size 40", f"{PP} --micro_batch_tokens 1")  # more than one run of the schedule takes
    compare(2, [*cases, ("gemma3_text", "--fast false", f"{PP} --gradient_checkpointing"), many])


def test_three_stages_match_one_process():
    compare(3, [("gpt2", "", PP3), ("llama", "--batch_size 2", PP3)])  # fewer examples than stages


def test_two_kinds_together_match_one_process():
    cases = [("gpt2", "", split) for split in (f"{TP} {PP}", f"{TP} {FSDP}", PP)]
    cases += [("llama", "", split) for split in (f"{TP} {PP}", TP, f"{PP} {FSDP}")]
    compare(4, [*cases, ("llama", f"{LORA} {PADDED}", f"{TP} {FSDP}")])


@pytest.mark.parametrize(("ranks", "split"), [(6, PP3), (8, f"{TP} {PP}")])
def test_the_largest_meshes_match_one_process(ranks, split):
    if ranks > int(os.environ.get("MOST_RANKS", "4")):
        pytest.skip("needs MOST_RANKS")
    compare(ranks, [(model, "", f"{split} {data}") for model in ("gpt2", "llama") for data in ("", FSDP)])


def test_a_run_moves_from_any_split_to_any_other():
    """max_time lets each launch make one update."""
    make_base("llama")
    splits = [f"{TP} {PP}", f"{PP} {FSDP}", f"{TP} {FSDP}", "", TP]
    runs = {"full": "--init llama --max_steps 7", "lora": f"--init llama --max_steps 4 {LORA}"}
    write_data()
    for out, flags in runs.items():
        train(f"{RUN} {flags} --max_time 0s", out)
    plan = [("full", split) for split in splits] + [("lora", split) for split in splits[:2]]
    launch_all(4, [f"{runs[out]} {split} --max_time 0s --output_dir {out}" for out, split in plan])
    from_checkpoint = train("--init full/checkpoints/step-00000006 --learning_rate 0 --max_steps 1", "from_checkpoint")
    torch.testing.assert_close(saved_weights(from_checkpoint), saved_weights("full"), rtol=0, atol=0)
    for out, flags in runs.items():
        assert len(logged(out)) == len(logged(unbroken := train(f"{RUN} {flags}", f"{out}_unbroken"))) - 1
        assert_same_run(train(f"{RUN} {flags}", out), unbroken)


def test_half_precision_and_dropout():
    make_base("gpt2")
    dropout = "--dropout 0.2 --attention_dropout 0.2"
    recipes = {"float16": "--dtype float16", "bfloat16": "--dtype bfloat16", "dropout": dropout}
    recipes["recomputed"] = f"{dropout} --gradient_checkpointing"
    runs = {
        f"{kind}-{name}": f"{split} {recipes[name]}" for kind, split in (("tp", TP), ("pp", PP)) for name in recipes
    }
    launch_all(2, [f"--init gpt2 {flags} --output_dir {out}" for out, flags in runs.items()])
    plain = train(f"{RUN} --init gpt2")
    for kind in ("tp", "pp"):
        for dtype, name in product(("float16", "bfloat16"), ("loss", "grad_norm", "val_loss")):
            assert logged(f"{kind}-{dtype}", name) == pytest.approx(logged(plain, name), rel=2e-2), (kind, dtype, name)
        assert_same_run(f"{kind}-recomputed", f"{kind}-dropout")
        assert logged(f"{kind}-dropout", "val_loss")[0] == pytest.approx(logged(plain, "val_loss")[0], rel=1e-5)
        assert logged(f"{kind}-dropout", "grad_norm")[0] != pytest.approx(logged(plain, "grad_norm")[0], rel=1e-2)


@pytest.mark.parametrize(("split", "fault"), [(PP, "kill"), (f"{TP} --timeout 15s", "suspend")])
def test_a_host_that_dies_or_hangs_ends_the_other(split, fault):
    make_model()
    make_rows()
    near, far = start_hosts(f"--max_steps 100000 {split}", (".", "."))
    wait_for(has_trained, near)
    (rank,) = psutil.Process(far.pid).children()
    try:
        getattr(rank, fault)()
        assert "lost touch with another rank" in near.communicate(timeout=90)[1] and near.returncode
    finally:
        if fault == "suspend":
            rank.kill()
        far.communicate(timeout=60)


@pytest.mark.parametrize(
    ("flags", "kind", "ranks", "message"),
    [
        (TP, "cpu", 1, "--tensor_parallel 2 needs 2 ranks.*torchrun"),
        (f"{TP} {PP3}", "cuda", 8, "--tensor_parallel 2 with --pipeline_parallel 3 needs 6 ranks"),
        *((flags, "qaic", 2, f"{flags} needs collectives that qaic") for flags in (TP, PP, FSDP)),
    ],
)
def test_what_the_ranks_cannot_do_is_refused(flags, kind, ranks, message):
    device = SimpleNamespace(kind=kind, is_mainstream=kind != "qaic", world_size=ranks, splits_model=ranks > 1)
    with pytest.raises(UserError, match=message):
        choose_parallelism(device, options_for(flags))


def test_a_pipeline_is_refused_on_a_torch_whose_own_is_broken(monkeypatch):
    options = options_for(PP)
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.1"))
    with pytest.raises(UserError, match="needs torch 2.10"):
        choose_parallelism(SimpleNamespace(is_mainstream=True, world_size=2), options)


def test_a_split_that_the_model_does_not_allow_is_refused():
    mesh = SimpleNamespace(size=lambda: 4, get_group=lambda: None, get_local_rank=lambda: 0)
    with pytest.raises(UserError, match="--tensor_parallel 4 .* would work: 2, 3, 6$"):
        TensorParallel(mesh, GPTConfig(n_head=12, n_kv_head=6), True, torch.float32)
    with pytest.raises(UserError, match="no size does"):
        TensorParallel(mesh, GPTConfig(n_head=4, n_kv_head=1), True, torch.float32)
    with pytest.raises(UserError, match="--pipeline_parallel 4 .* has 3"):
        Pipeline(mesh, GPTConfig(n_layer=3))


def test_the_head_counts_when_stages_are_balanced():
    assert blocks_by_stage(GPTConfig(), 2) == [8, 4]  # GPT-2's head is as large as 5 blocks
    assert blocks_by_stage(GPTConfig(vocab_size=100), 3) == [4, 4, 4]
    for stages in range(1, 13):
        blocks = blocks_by_stage(GPTConfig(), stages)
        assert len(blocks) == stages and sum(blocks) == 12 and min(blocks) >= 1


@pytest.mark.parametrize("packed", [True, False])
def test_micro_batches_fill_the_pipeline(packed):
    examples = [Example(ids, ids) for ids in np.random.default_rng(0).integers(1, 999, (64, 20))]
    assert len(Layout(packed, 8192).micro_batches(examples)) == 1
    assert 12 <= len(Layout(packed, 8192, stages=3).micro_batches(examples)) <= 16
    assert len(Layout(packed, 8192, stages=3).micro_batches(examples[:1])) == 3
