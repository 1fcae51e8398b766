import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from test_generate import PLAIN, load, save_model, their_answer
from tiny import ROOT, write_rows
from toy_tokenizer import CHATML

import prepare_alpaca
import score
from pretrained.template import user_message
from util import UserError

ROWS = [{"question": f"What is {n}{' and 1' * n}?", "answer": f"It is {2 * n}"} for n in range(7)]


def read_rows(name="out.jsonl"):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


@pytest.fixture
def peer(tmp_path):
    write_rows("rows.jsonl", ROWS)
    return save_model(tmp_path / "model", chat_template=CHATML)


@pytest.fixture
def run(peer, capsys):
    def run(**settings):
        capsys.readouterr()
        score.main(replace(PLAIN, **{"init": "model", "dataset": ("rows.jsonl",)} | settings))
        return json.loads(capsys.readouterr().out)

    return run


def their_loss(peer, template, rows, before=()):
    total = labels = 0
    for row in rows:
        prompt = template.prompt_ids([*before, user_message(row["question"])])
        answer = template.tokenizer.encode(row["answer"]) + template.stop_ids[:1]
        loss = peer(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
        total, labels = total + loss.item() * len(answer), labels + len(answer)
    return total / labels


def test_loss_and_perplexity_equal_transformers(peer, run):
    loss = their_loss(peer, load("model").template, ROWS)
    assert run() == pytest.approx({"examples": 7, "loss": loss, "perplexity": math.exp(loss)}, rel=1e-4)


def test_every_prediction_is_written_with_its_marks(peer, run):
    template = load("model").template
    answers = [their_answer(peer, template, template.prompt_ids([user_message(row["question"])])) for row in ROWS]
    write_rows(
        "rows.jsonl", [row | {"answer": [row["answer"], answers[n]]} if n < 2 else row for n, row in enumerate(ROWS)]
    )
    figures = run(metrics=("exact_match",), predictions="new/out.jsonl")
    error = math.sqrt(2 / 7 * 5 / 7 / 6)
    assert figures == pytest.approx({"examples": 7, "exact_match": 2 / 7, "exact_match_stderr": error})
    written = [(row["prompt"], row["prediction"], row["exact_match"]) for row in read_rows("new/out.jsonl")]
    assert written == [(row["question"], answers[n], n < 2) for n, row in enumerate(ROWS)]


def test_predictions_replace_nothing_but_earlier_predictions(run):
    with pytest.raises(UserError, match="did not write it"):
        run(predictions="rows.jsonl")
    assert read_rows("rows.jsonl") == ROWS
    run(predictions="out.jsonl")
    run(predictions="out.jsonl", val_size=3)
    assert len(read_rows()) == 3


def test_the_baseline_is_scored_on_the_same_rows(run):
    save_model(Path("short"), "llama", context=45, chat_template=CHATML)
    both = run(baseline="short", metrics=("loss", "f1"), predictions="out.jsonl")
    assert both.pop("baseline") == run(init="short", metrics=("loss", "f1"), predictions="short.jsonl")
    assert 0 < both["examples"] < 7 and both == run(metrics=("loss", "f1"), val_size=both["examples"])
    assert [row["baseline"]["prediction"] for row in read_rows()] == [r["prediction"] for r in read_rows("short.jsonl")]


def test_shots_come_before_each_prompt_and_are_never_scored(peer, run):
    system = {"role": "system", "content": "Add."}
    write_rows("rows.jsonl", [row | {"system": "Add."} for row in ROWS * 2])
    figures = run(shots=1, predictions="out.jsonl")
    (shot,) = (row for row in ROWS if row["question"] not in [row["prompt"] for row in read_rows()])
    before = [system, user_message(shot["question"]), {"role": "assistant", "content": shot["answer"]}]
    assert figures["examples"] == 12
    assert figures["loss"] == pytest.approx(
        their_loss(peer, load("model").template, [r for r in ROWS if r != shot], before)
    )


def test_a_prepared_folder_takes_its_shots_from_training(run):
    prepare_alpaca.main(replace(PLAIN, init="model", dataset=("rows.jsonl",), output_dir="folder", val_size=5))
    plain, few_shot = run(dataset=("folder",)), run(dataset=("folder",), shots=2)
    assert plain["examples"] == few_shot["examples"] == 5 and plain["loss"] != few_shot["loss"]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (ROWS, {"shots": 7}, "lower --shots"),
        (ROWS, {"shots": 4, "context_length": 70}, "lower --shots"),
        (ROWS, {"baseline": "no/such/model"}, "does not exist"),
        ([{"text": "A document."}], {"metrics": ("f1",)}, "documents have no answers"),
        ([{"question": "Q", "answer": "A"}], {"metrics": ("final_number",)}, "none does"),
    ],
)
def test_mistakes_are_found_before_a_model_is_loaded(run, monkeypatch, rows, settings, message):
    monkeypatch.delattr(score, "build_model")
    write_rows("rows.jsonl", rows)
    with pytest.raises(UserError, match=message):
        run(**settings)


def test_two_ranks_give_the_figures_of_one(run):
    write_rows("rows.jsonl", [row | {"source": f"page {n % 3}"} for n, row in enumerate(ROWS)])
    Path("list.txt").write_text("page 0\npage 1\npage 2\npage 3\n")
    alone = run(metrics=("loss", "f1"), candidates="list.txt", batch_size=3, predictions="alone.jsonl")
    flags = "--init model --dataset rows.jsonl --metrics loss,f1 --candidates list.txt --batch_size 3 --device cpu"
    flags += " --dtype float32 --max_new_tokens 12 --predictions out.jsonl"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = subprocess.run([*torchrun, ROOT / "score.py", *flags.split()], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == pytest.approx(alone, rel=1e-5) and alone["hits@10"] == 1
    assert read_rows() == read_rows("alone.jsonl")
