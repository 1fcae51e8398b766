"""A greater --num_epochs or --max_steps makes a run longer."""

import shlex
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from stopping import Killed, assert_same_updates, die, kill_at, stop_at, summary_of
from tiny import COMMON, ROOT, launch, logged, make_model, make_rows, options_for, reload, saved_weights, train

import finetune
from corpus.open import open_datasets
from data import Loader
from flags import parse
from pretrained.tokenizer import load_tokenizer
from util import UserError


@pytest.fixture(autouse=True)
def model_and_data(in_a_scratch_folder):
    make_model()
    make_rows()


@pytest.mark.parametrize("flags", ["--use_peft", "--save_interval 4 --dropout 0.1"])
def test_with_its_last_checkpoint_a_run_ends_as_if_it_had_always_been_longer(flags, capsys):
    train(flags)
    assert_same_updates(train(f"{flags} --max_steps 7"), train(f"{flags} --max_steps 7", "unbroken"))
    assert "The optimizer's state is kept" in capsys.readouterr().err
    assert len(logged("run", "val_loss")) == 3 and summary_of("run")["before"] == summary_of("unbroken")["before"]


def test_a_paused_run_is_extended(monkeypatch):
    stop_at(2, "", monkeypatch)
    assert_same_updates(train("--max_steps 7"), train("--max_steps 7", "unbroken"))


def test_without_a_checkpoint_it_goes_on_from_the_model_with_a_new_adamw(capsys):
    model = reload(train() / "model")
    assert not Path("run/checkpoints").exists()
    train("--max_steps 34")
    assert "AdamW starts afresh" in capsys.readouterr().err
    rates = logged("run", "lr")[4:]
    assert rates[:4] == pytest.approx([1e-3 / 3, 2e-3 / 3, 1e-3, 1e-3])
    examples = open_datasets(options_for(), load_tokenizer("base"), 512).train
    groups = [{"params": [w], "weight_decay": 0.01 * (w.dim() > 1)} for w in model.parameters()]
    optimizer, expected = torch.optim.AdamW(groups), []
    for step, rate in enumerate(rates[:6], start=4):
        pairs = [map(torch.tensor, examples[index]) for index in Loader(examples, 4, 1337, None, step).indices()]
        outputs = [(model(ids.long()[None]).logits[0, :-1], labels[1:].long()) for ids, labels in pairs]
        loss = F.cross_entropy(*map(torch.cat, zip(*outputs, strict=True)))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert logged("run")[4:10] == pytest.approx(expected, rel=1e-4)


def test_an_adapter_whose_checkpoints_were_deleted_goes_on():
    flags = "--use_peft --add_tokens sky --learning_rate 1e-2"
    shutil.rmtree(train(flags) / "checkpoints")
    extended, unbroken = train(f"{flags} --max_steps 6"), train(f"{flags} --max_steps 6", "unbroken")
    assert logged(extended)[:5] == logged(unbroken)[:5] and len(logged(extended)) == 6


@pytest.mark.parametrize("interrupt", [stop_at, kill_at])
def test_an_interrupted_extension_keeps_the_old_model_and_resumes_exactly(interrupt, monkeypatch):
    old = saved_weights(train("--schedule cosine"))
    shutil.copytree("run", "unbroken")
    flags = "--schedule cosine --max_steps 44"
    interrupt(6, flags, monkeypatch)  # while it warms up again
    torch.testing.assert_close(saved_weights("run"), old, rtol=0, atol=0)
    finetune.main(parse("finetune", ["--output_dir", "run"]))
    assert_same_updates("run", train(flags, "unbroken"))
    assert logged("run", "step") == logged("unbroken", "step")


def test_a_kill_before_the_new_length_is_recorded_changes_nothing(monkeypatch):
    shutil.copytree(train(), "unbroken")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("training.extension.replace", die)
        train("--max_steps 8")
    assert_same_updates(train("--max_steps 8"), train("--max_steps 8", "unbroken"))


def test_defaults_that_follow_the_length_do_not_refuse_more_epochs():
    def run(epochs):
        words = [
            *COMMON[: COMMON.index("--batch_size")],
            "--dataset=rows.jsonl",
            "--val_size=3",
            "--max_new_tokens=1",
            "--patience=50",
        ]
        return finetune.main(parse("finetune", [*words, "--batch_size=1", "--output_dir=run", "--num_epochs", epochs]))

    assert [run(epochs)["steps"] for epochs in "2446"] == [20, 40, 40, 60]
    rates = logged("run", "lr")
    assert len(rates) == 60 and rates[20] > 3 * rates[19] and rates[59] == pytest.approx(1e-5)


def test_a_run_that_ran_out_of_patience_goes_on_from_its_last_step_and_keeps_its_best():
    flags = "--learning_rate 0.03 --eval_interval 2 --patience 2"
    first = summary_of(train(f"{flags} --max_steps 200"))
    best_weights = saved_weights("run")
    shutil.copytree("run", "bare")
    shutil.rmtree("bare/checkpoints")
    train(f"{flags} --max_steps 300")
    patient = train(f"{flags} --max_steps {first['steps'] + 4} --patience 99", "patient")
    assert logged("run")[: first["steps"] + 4] == logged(patient)
    for run in ("run", train(f"{flags} --max_steps 300", "bare")):
        assert summary_of(run)["after"]["val_loss"] == min(logged(run, "val_loss")) <= first["after"]["val_loss"]
        if summary_of(run)["after"] == first["after"]:
            torch.testing.assert_close(saved_weights(run), best_weights, rtol=0, atol=0)
    step = first["after"]["step"]  # with model/ alone, it goes on from that model's step
    assert logged("bare")[: step + 1] == logged(patient)[: step + 1]


def test_a_run_on_a_quantized_base_is_extended_and_stays_unmerged():
    pytest.importorskip("bitsandbytes")
    make_model("llama", intermediate_size=64)
    flags = "--use_peft --quantize nf4"
    shutil.rmtree(train(flags) / "checkpoints")
    extended, unbroken = train(f"{flags} --max_steps 6"), train(f"{flags} --max_steps 6", "unbroken")
    assert logged(extended)[:5] == logged(unbroken)[:5] and not (extended / "model").exists()


def test_a_shorter_run_or_another_option_is_refused_with_a_command_that_works():
    make_rows(9, "more rows.jsonl", seed=1)
    words = [*COMMON, "--output_dir", "run", "--dataset", "rows.jsonl", "more rows.jsonl", "--add_tokens", "sky"]
    first = finetune.main(parse("finetune", words))
    with pytest.raises(UserError, match="max_steps was 4 and is now 3"):
        finetune.main(parse("finetune", [*words, "--max_steps", "3"]))
    with pytest.raises(UserError, match="run: learning_rate was 0.001 and is now 0.002[.]") as refusal:
        finetune.main(parse("finetune", [*words, "--max_steps", "5", "--lr", "2e-3"]))
    second = finetune.main(parse("finetune", shlex.split(str(refusal.value).splitlines()[-1])[2:]))
    assert second["folder"] == "run-2" and logged("run-2", "lr") == [2e-3] * 5 and len(logged("run")) == 4
    assert second["before"]["val_loss"] == pytest.approx(first["after"]["val_loss"])


@pytest.mark.parametrize(
    ("name", "flags"), [("llama", ""), ("lora", "--use_peft --lora_rank 2 --add_tokens sky <new>")]
)
def test_a_stored_run_of_format_1_is_extended(name, flags):
    shutil.rmtree("base")
    shutil.copytree(ROOT / "tests/stored/runs-v1", ".", dirs_exist_ok=True)
    train(f"{flags} --max_steps 7 --schedule cosine", name)
    assert len(logged(name)) == 7 and logged(name)[:3] == pytest.approx(logged(f"endings/{name}")[:3], rel=1e-5)


@pytest.mark.parametrize("flags", ["", "--parallel fsdp", "--tensor_parallel 2", "--pipeline_parallel 2"])
def test_two_ranks_extend_a_finished_run_as_one_does(flags):
    shutil.copytree(train(), "alone")
    launch(f"--max_steps 7 {flags}", ranks=2)
    assert logged("run") == pytest.approx(logged(train("--max_steps 7", "alone")), rel=1e-4)
