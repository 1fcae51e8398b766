"""The CUDA path's host logic, with tape.py in place of a card, against the plain path."""

import json
from pathlib import Path

import numpy as np
import pytest
import tape
import torch
from test_fast import cpu, make_gpt
from tiny import logged, make_model, make_rows, train

from data import Example, Layout
from fast import graphs
from loss import Loss

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the card itself is tested, in test_fast.py")


def assert_same_run(run, plain):
    for name in ("loss", "val_loss", "grad_norm"):
        assert logged(run, name) == pytest.approx(logged(plain, name), rel=1e-4)
    answers = [json.loads((folder / "summary.json").read_text())["answers"] for folder in (run, plain)]
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    ("architecture", "flags"),
    [
        ("gpt2", "--micro_batch_tokens 150 --eval_interval 2"),
        ("llama", "--use_peft --add_tokens sky"),
        ("qwen3", "--metrics f1 --eval_interval 2"),
    ],
)
def test_replayed_updates_and_answers_equal_the_plain_ones(architecture, flags, monkeypatch, capsys):
    make_model(architecture)
    make_rows(20)
    flags += " --max_new_tokens 6"
    plain, counts = train(f"{flags} --fast false", "plain"), tape.install(monkeypatch)
    assert_same_run(train(f"{flags} --compile true"), plain)
    assert counts["replays"] > counts["captures"] > 3
    assert "GraphedLoss" in Path("run/config.json").read_text() and "CUDA graphs" not in capsys.readouterr().err


def test_half_precision_replays_see_each_steps_new_weights(monkeypatch):
    make_model()
    make_rows()
    flags = "--dtype bfloat16 --learning_rate 1e-2"
    plain = train(f"{flags} --fast false", "plain")
    tape.install(monkeypatch)
    assert logged(train(f"{flags} --compile true")) == pytest.approx(logged(plain), rel=5e-3)


def test_a_replay_draws_dropout_from_the_seed_and_the_step(monkeypatch):
    make_model()
    make_rows(1)
    counts, flags = tape.install(monkeypatch), "--compile true --dropout 0.2 --learning_rate 0 --val_size 0"
    first, again = logged(train(flags)), logged(train(flags, "again"))
    assert first == again and len(set(first)) == 4 and counts["replays"] >= 8


def test_a_wrong_kernel_and_one_that_raises_give_way_inside_a_graph(monkeypatch, capsys):
    pytest.importorskip("triton")
    from fast.kernels import activation, rotate

    make_model("llama", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, hidden_size=32)
    make_rows(6)
    flags = "--max_steps 2 --batch_size 2 --val_size 1 --template plain"
    plain, counts, turn = train(f"{flags} --fast false", "plain"), tape.install(monkeypatch, True), rotate.turn
    monkeypatch.setattr(rotate, "turn", lambda x, cos, sin, direction: turn(x, cos, sin, 1.0))  # backwards too
    monkeypatch.setattr(activation, "activation_kernel", None)
    run = train(f"{flags} --compile true")
    assert_same_run(run, plain)
    said, used = capsys.readouterr().err, json.loads((run / "config.json").read_text())["accelerations"]
    assert "FusedRotate does not work here, so its plain twin runs instead (its results are wrong)" in said
    assert "FusedActivation does not work here, so its plain twin runs instead (TypeError" in said
    assert {"TritonAttention", "TritonCrossEntropy", "FusedNorm", "GraphedLoss"} <= set(used) and counts["replays"]


def test_graphs_that_replay_wrongly_are_not_used(monkeypatch, capsys):
    make_model()
    make_rows()
    plain = train("--fast false", "plain")
    tape.install(monkeypatch)
    monkeypatch.setattr(tape.TapeGraph, "replay", lambda graph: [x.zero_() for x in graph.pool_tensors])
    assert_same_run(train("--compile true"), plain)
    said = capsys.readouterr().err
    assert "GraphedLoss does not work here" in said and said.count("Decoding without CUDA graphs") == 1


def test_running_out_of_memory_in_a_capture_goes_on_without_graphs(monkeypatch, capsys):
    make_model()
    make_rows()
    flags = "--micro_batch_tokens 150"
    plain, counts, run = train(f"{flags} --fast false", "plain"), tape.install(monkeypatch), graphs.GraphedLoss.run

    def run_in_little_memory(self, *arguments):
        if tape.TapeGraph.capturing and self.graphs:  # a second size, when the first has already added gradients
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(self, *arguments)

    monkeypatch.setattr(graphs.GraphedLoss, "run", run_in_little_memory)
    monkeypatch.setattr(graphs, "SLACK", 0)  # no graph is close enough to use twice
    assert_same_run(train(f"{flags} --compile true"), plain)
    assert capsys.readouterr().err.count("Going on without CUDA graphs") == 1 and counts["replays"]


def test_batches_of_every_size_need_a_bounded_number_of_graphs(monkeypatch):
    tape.install(monkeypatch)
    graphed, draw = graphs.GraphedLoss(Loss(make_gpt(), cpu())), np.random.default_rng(0)
    monkeypatch.setattr(graphed, "capture", lambda batch: graphs.Graph(batch.tokens.size, len(batch.rows), *[None] * 4))
    for size in draw.integers(1, 8192, 600):
        targets = np.where(draw.random(size) < draw.random(), 1, -100)
        (batch,) = Layout(packed=True, budget=8192).micro_batches([Example(np.zeros(size, int), targets)])
        graph = graphed.graph_for(batch)
        assert graph.tokens >= size and graph.labels >= len(batch.rows)
    assert len(graphed.graphs) < 2 * graphs.CLOSE_FITS
