"""A run's options carry over: to its resume, to a new run from its config.json, and to score.py and sample.py."""

import json
import shutil
from pathlib import Path

import pytest
from tiny import ROOT, logged, make_model, make_rows, write_rows

import finetune
import prepare_alpaca
import sample
import score
from flags import parse
from util import UserError

START = "--init base --dataset rows.jsonl --device cpu --dtype float32 --max_new_tokens 2 --num_epochs 1"
PLAIN = "--device cpu --dtype float32 --max_new_tokens 2"
GERMAN = [{"Frage": f"What is {n}?", "Antwort": f"It is {n}"} for n in range(40)]
COLUMNS = "--columns instruction=Frage,output=Antwort"


@pytest.fixture(autouse=True)
def inputs():
    make_model()
    make_rows(40)


def run_finetune(words):
    return finetune.main(parse("finetune", words.split()))


def run_score(words):
    return score.main(parse("score", f"{PLAIN} {words}".split()))


def test_the_folder_alone_resumes_a_run_from_anywhere(monkeypatch):
    words = f"{START} --use_peft --lora_rank 2 --lr 0.01 --gradient_accumulation_steps 2 --seed 3"
    run_finetune(f"{words} --output_dir unbroken")
    assert run_finetune(f"{words} --output_dir run --max_time 0s")["paused"]
    for changed in ("--output_dir run --seed 4", f"{words.replace('--seed 3', '')} --output_dir run"):
        with pytest.raises(UserError, match="seed was 3"):
            run_finetune(changed)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    run_finetune("--output_dir ../run")
    assert logged("../run") == logged("../unbroken")


def test_the_folder_and_a_greater_length_in_either_unit_extend_a_run():
    assert run_finetune(f"{START} --use_peft --output_dir run")["steps"] == 10
    assert run_finetune("--output_dir run --max_steps 12")["steps"] == 12
    assert run_finetune("--output_dir run --num_epochs 2 --max_time 0s")["paused"]
    assert run_finetune("--output_dir run")["steps"] == len(logged("run")) == 20


def test_a_project_that_has_moved_still_resumes(tmp_path, monkeypatch):
    Path("old").mkdir()
    for name in ("base", "rows.jsonl"):
        shutil.move(name, "old")
    monkeypatch.chdir("old")
    run_finetune(f"{START} --output_dir run --max_time 0s")
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    assert run_finetune("--output_dir run")["steps"] == 10


@pytest.mark.parametrize("name", ["lora", "llama"])
def test_the_folder_alone_resumes_and_scores_a_run_of_an_earlier_release(name):
    shutil.rmtree("base")
    shutil.copytree(ROOT / "tests/stored/runs-v1", ".", dirs_exist_ok=True)
    run_finetune(f"--output_dir {name}")
    assert logged(name) == pytest.approx(logged(f"endings/{name}"), rel=1e-5)
    assert run_score(f"--init {name}")["loss"] == pytest.approx(logged(name, "val_loss")[-1], rel=1e-4)


@pytest.mark.parametrize("extra", ["", "--dataset more.jsonl rows.jsonl --system Hello --use_peft"])
def test_a_runs_config_json_is_a_config_file(extra):
    make_rows(40, "more.jsonl", seed=1)
    run_finetune(f"{START.replace('--dataset rows.jsonl', extra or '--dataset rows.jsonl')} --output_dir first")
    run_finetune("first/config.json --output_dir second")
    assert logged("second") == logged("first") and logged("second", "val_loss") == logged("first", "val_loss")
    longer = parse("finetune", ["first/config.json", "--num_epochs", "3"])
    assert (longer.num_epochs, longer.max_steps) == (3, None)
    Path("edited.json").write_text(json.dumps(json.loads(Path("first/config.json").read_text()) | {"batch_size": 7}))
    assert parse("finetune", ["edited.json"]).batch_size == 7


@pytest.mark.parametrize(
    "words",
    [
        f"--dataset german.jsonl {COLUMNS} --system Hello --template plain --val_size 5",
        "--dataset rows.jsonl more.jsonl --use_peft",
        "--dataset rows.jsonl --val_dataset more.jsonl --train_on_prompt",
        "--dataset folder",
    ],
)
def test_a_run_alone_is_scored_on_its_validation_set(words):
    write_rows("german.jsonl", GERMAN)
    make_rows(40, "more.jsonl", seed=1)
    prepare_alpaca.main(parse("prepare", f"german.jsonl {COLUMNS} --init base --output_dir folder".split()))
    after = run_finetune(f"--init base {PLAIN} --max_steps 2 {words} --output_dir runs/x")["after"]
    expected = {name.removeprefix("val_"): value for name, value in after.items() if name != "step"}
    for init in ("--init runs/x", "--init runs/x/model", "", "--init runs/x --baseline base"):
        figures = run_score(init)
        assert {name: figures[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert run_score("--init runs/x --val_size 1")["examples"] == 1 + ("rows.jsonl more" in words)


def test_each_validation_set_has_the_metrics_and_list_that_score_gives_it():
    make_rows(3, "free.jsonl", seed=1)
    write_rows("votes.jsonl", [{"question": f"Is {n}?", "answer": ["Yes", "No"][n % 2]} for n in range(4)])
    Path("list.txt").write_text("Yes\nNo\n")
    asked = "--metrics free=f1 votes=accuracy votes=macro_f1 --candidates votes=list.txt"
    after = run_finetune(f"{START} --val_dataset free.jsonl votes.jsonl {asked} --output_dir run")["after"]
    assert {"f1/free", "accuracy/votes", "macro_f1/votes"} <= after.keys() and "accuracy/free" not in after
    figures = run_score(f"--init run {asked}")
    assert all(figures[name] == value for name, value in after.items() if "val_loss" not in name and name != "step")


def test_score_never_takes_trained_rows_for_the_validation_set():
    run_finetune(f"{START} --val_size 3 --output_dir run")
    assert run_score("--init run --val_size 20")["examples"] == run_score("--init run --shots 1")["examples"] == 3
    assert run_score("--init run --system Hello")["loss"] != run_score("--init run")["loss"]
    make_rows(60, seed=5)
    with pytest.raises(UserError, match="no longer gives the validation set"):
        run_score("--init run")


def test_columns_and_the_system_message_carry_over_to_files_that_they_suit(monkeypatch):
    write_rows("german.jsonl", GERMAN)
    write_rows("usual.jsonl", [{"question": row["Frage"], "answer": row["Antwort"]} for row in GERMAN])
    write_rows("prompts.jsonl", [{"Frage": "Why?"}])
    run_finetune(f"--init base {PLAIN} --max_steps 1 --dataset german.jsonl {COLUMNS} --system Hello --output_dir run")
    explicit = run_score(f"--init run --dataset german.jsonl {COLUMNS} --system Hello")
    assert run_score("--init run --dataset german.jsonl") == run_score("--init run --dataset usual.jsonl") == explicit
    monkeypatch.setattr(sample, "generate", lambda engine, prompts, _: [engine.template.tokenizer.decode(prompts[0])])
    (row,) = sample.main(parse("sample", f"{PLAIN} --init run --prompts prompts.jsonl".split()))
    assert row["Frage"] == "Why?" and "Hello" in row["answer"] and "Why?" in row["answer"]
