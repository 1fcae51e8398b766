import json
import math
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score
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


def test_labels_get_scikit_learns_figures_and_a_table(peer, capsys):
    labels = ["Yes", "No", "a", "No", "Yes", "No", "a"]
    write_rows(
        "rows.jsonl", [{"text": row["question"], "label": label} for row, label in zip(ROWS, labels, strict=True)]
    )
    Path("list.txt").write_text("Yes\nNo\na\n")
    asked = {"metrics": ("accuracy", "macro_f1"), "candidates": "list.txt", "predictions": "out.jsonl"}
    figures = score.main(replace(PLAIN, init="model", dataset=("rows.jsonl",), **asked))
    said = [row["prediction"] for row in read_rows()]
    assert figures["accuracy"] == figures["hits@1"] == pytest.approx(accuracy_score(labels, said))
    assert figures["macro_f1"] == pytest.approx(f1_score(labels, said, average="macro"))
    (truth, wrong), count = Counter((a, b) for a, b in zip(labels, said, strict=True) if a != b).most_common()[0]
    table = capsys.readouterr().err
    assert f"{count}  {truth!r} answered as {wrong!r}" in table and re.search(r"'No'( +[\d.]+){3} +3\n", table)


def test_several_sets_each_have_their_own_figures_metrics_and_list(run):
    write_rows("votes.jsonl", [{"question": f"Is {n}?", "answer": ["Yes", "No"][n % 2]} for n in range(4)])
    Path("list.txt").write_text("Yes\nNo\n")
    rows = run(metrics=("loss", "f1", "final_number"))
    votes = run(dataset=("votes.jsonl",), metrics=("loss", "f1", "macro_f1"), candidates="list.txt")
    metrics, sets = ("loss", "f1", "rows=final_number", "votes=macro_f1"), ("rows.jsonl", "votes.jsonl")
    both = run(dataset=sets, metrics=metrics, candidates="votes=list.txt", predictions="out.jsonl")
    own = {f"{name}/rows": value for name, value in rows.items()}
    own |= {f"{name}/votes": value for name, value in votes.items()}
    assert {name: value for name, value in both.items() if "/" in name} == pytest.approx(own)
    assert both["examples"] == 11 and both["f1"] == pytest.approx((7 * rows["f1"] + 4 * votes["f1"]) / 11)
    assert [(row["set"], "ranking" in row) for row in read_rows()] == [("rows", False)] * 7 + [("votes", True)] * 4
    with pytest.raises(UserError, match="no set is named vote; .* rows, votes"):
        run(dataset=sets, candidates="vote=list.txt")
    with pytest.raises(UserError, match="rows: list.txt holds no row's answer.*SET=FILE"):
        run(dataset=sets, candidates="list.txt")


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
    asked = {"metrics": ("loss", "f1"), "candidates": "list.txt", "columns": ("source=source",)}
    alone = run(**asked, batch_size=3, predictions="alone.jsonl")
    flags = "--init model --dataset rows.jsonl --metrics loss,f1 --candidates list.txt --batch_size 3 --device cpu"
    flags += " --dtype float32 --max_new_tokens 12 --predictions out.jsonl --columns source=source"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = subprocess.run([*torchrun, ROOT / "score.py", *flags.split()], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    (figures,) = [json.loads(line) for line in done.stdout.splitlines() if "{" in line]  # torch 2.9's gloo prints too
    assert figures == pytest.approx(alone, rel=1e-5) and alone["hits@10"] == 1
    assert read_rows() == read_rows("alone.jsonl")
