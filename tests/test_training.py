"""finetune.py against transformers under a plain AdamW loop."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
from tiny import (
    ARCHITECTURES,
    ROOT,
    assert_matches,
    launch,
    logged,
    logits_of,
    make_model,
    make_rows,
    options_for,
    plain_loop,
    reload,
    saved_weights,
    train,
    write_rows,
)

from data import Split
from model import Activation
from training.recipe import make_recipe

QAIC = {"PYTHONPATH": str(ROOT / "tests" / "qaic"), "QAIC_VISIBLE_DEVICES": "0,1"}


@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_updates_match_a_plain_loop(architecture, layout):
    model = make_model(architecture)
    make_rows()  # 10 to train on, so the third update is short and the fourth starts the second epoch
    assert_matches(train(f"--layout {layout}"), model, plain_loop(model))


@pytest.mark.parametrize(
    "flags",
    [
        "--micro_batch_tokens 1",
        "--micro_batch_tokens 150",
        "--micro_batch_tokens 300 --layout padded",
        "--batch_size 2 --gradient_accumulation_steps 2",
        "--gradient_checkpointing",
    ],
)
def test_memory_settings_do_not_change_the_result(flags):
    model = make_model()
    make_rows()
    assert_matches(train(flags), model, plain_loop(model))


@pytest.mark.parametrize(
    ("ranks", "architecture", "flags"),
    [
        (2, "gpt2", "--layout padded --fast false"),
        (4, "gpt2", "--micro_batch_tokens 150"),
        (3, "gpt2", "--parallel fsdp"),  # slices of unequal size
        (2, "llama", "--parallel fsdp --micro_batch_tokens 150"),
        (2, "qwen3", "--parallel fsdp --fast false"),
    ],
)
def test_ranks_do_not_change_the_result(ranks, architecture, flags):
    """Answers of very different lengths, a last update of one example, and one row to validate on."""
    model = make_model(architecture)
    make_rows(9)
    with open("rows.jsonl", "a") as file:
        file.write(json.dumps({"instruction": "long", "output": "sky " * 50}) + "\n")
    assert "returned a view" not in launch(f"--val_size 1 {flags}", ranks=ranks).stderr
    assert logged("run", "examples") == [4, 4, 1, 4]
    assert_matches("run", model, plain_loop(model, "--val_size 1"))


def test_qaic_in_float32_matches_a_plain_loop():
    model = make_model()
    make_rows()
    launch("--device qaic:1", **QAIC)
    assert_matches("run", model, plain_loop(model))


def test_qaic_on_two_ranks_with_lora_in_float16():
    make_model("llama").to(torch.bfloat16).save_pretrained("base")
    make_rows()
    flags = "--use-peft --context_length 256 --batch_size 1 --gradient_accumulation_steps 4 --gradient_checkpointing"
    launch(f"--device qaic --dtype auto --enable_ddp {flags}", ranks=2, **QAIC)
    settings = json.loads(Path("run/config.json").read_text())
    assert (settings["dtype"], settings["layout"], settings["hardware"]["ranks"]) == ("float16", "padded", 2)
    assert logged("run") == pytest.approx(logged(train(flags, "on_cpu")), rel=2e-3)


def each_mlp_output(look):
    hook = torch.nn.modules.module.register_module_forward_hook
    return hook(lambda module, inputs, y: look(y) if isinstance(module, Activation) and module.training else None)


@pytest.mark.parametrize(("flags", "runs"), [("", 4), ("--gradient_checkpointing", 8), ("--checkpoint_every 2", 6)])
def test_gradient_checkpointing_runs_its_blocks_twice(flags, runs):
    make_model(n_layer=4)
    make_rows()
    outputs = []
    with each_mlp_output(outputs.append):
        train(f"--max_steps 1 {flags}")
    assert len(outputs) == runs


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_attention_dropout_acts_in_training_only(layout):
    make_model()
    make_rows()
    plain, dropped = train(), train(f"--attention_dropout 0.3 --layout {layout}", "dropped")
    assert logged(dropped, "val_loss")[0] == pytest.approx(logged(plain, "val_loss")[0], rel=1e-5)
    assert logged(dropped, "grad_norm") != pytest.approx(logged(plain, "grad_norm"), rel=1e-3)


def test_the_progress_bar_shows_a_recent_loss(capsys):
    make_model()
    make_rows()
    run = train("--learning_rate 1e-2 --max_steps 20")
    assert f"loss {logged(run)[-1]:.3f}," in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_follows_float32(dtype):
    make_model()
    make_rows()
    full, seen = train(), set()
    with each_mlp_output(lambda y: seen.add(y.dtype)):
        half = train(f"--dtype {dtype}", "half")
    assert logged(half) == pytest.approx(logged(full), rel=5e-3)
    assert seen == {getattr(torch, dtype)}
    assert logged(half, "grad_norm") == pytest.approx(logged(full, "grad_norm"), rel=3e-2)


def test_small_updates_are_not_lost_in_bfloat16():
    model = make_model()
    model.transformer.ln_f.weight.data.fill_(1.0)
    model.save_pretrained("base")
    make_rows()
    moved = (saved_weights(train("--dtype bfloat16 --learning_rate 1e-5"))["transformer.ln_f.weight"] - 1).abs()
    assert 1e-5 < moved.mean() < 5e-5


def test_dropout_acts_in_training_only_and_follows_the_seed():
    make_model()
    make_rows()
    plain, dropped, again = train(), train("--dropout 0.3", "a"), train("--dropout 0.3 --gradient_checkpointing", "b")
    assert logged(dropped, "val_loss")[0] == logged(plain, "val_loss")[0]
    assert logged(dropped)[0] != pytest.approx(logged(plain)[0], rel=1e-4)
    assert logged(dropped) == pytest.approx(logged(again), rel=1e-6)


def test_an_overfitted_model_answers_and_stops_in_a_transformers_pipeline():
    import transformers

    make_model()
    pairs = {"sky?": "blue", "grass?": "green and tall"}
    write_rows("rows.jsonl", [{"instruction": q, "output": a} for q, a in pairs.items()])
    run = train("--val_size 0 --max_steps 60 --learning_rate 1e-2")
    pipeline = transformers.pipeline("text-generation", str(run / "model"), device="cpu")
    for question, answer in pairs.items():
        reply = pipeline([{"role": "user", "content": question}], do_sample=False)
        assert reply[0]["generated_text"][-1]["content"] == answer


def recipe_for(options, size):
    tokens = pa.array([[1, 2]], pa.list_(pa.int32()))
    train = Split([pa.record_batch({"input_ids": tokens, "labels": tokens})], np.tile([0, 0, 0, 2], (size, 1)))
    return make_recipe(options, SimpleNamespace(train=train, val={}), use_peft=False)


def test_the_schedule_warms_up_and_ends_at_a_tenth():
    def rates(flags):
        recipe = recipe_for(options_for(f"--learning_rate 1 --max_steps 6 --warmup_steps 2 {flags}"), 100)
        return [recipe.lr_at(step) for step in range(1, 7)]

    assert rates("--schedule constant") == [0.5, 1, 1, 1, 1, 1]
    assert rates("--schedule linear") == pytest.approx([0.5, 1, 0.775, 0.55, 0.325, 0.1])
    assert rates("--schedule cosine") == pytest.approx([0.5, 1, 0.8682, 0.55, 0.2318, 0.1], abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "size", "batch_size", "steps"),
    [
        ("", 50_944, 64, 1592),
        ("--gradient_accumulation_steps 4", 6400, 256, 50),
        ("--batch_size 8 --gradient_accumulation_steps 4", 6400, 32, 400),
        ("", 285, 8, 72),
        ("", 10, 4, 6),
        ("--max_steps 500", 6400, 64, 500),
        ("--max_steps 500 --num_epochs 1", 6400, 64, 100),
    ],
)
def test_the_batch_and_the_length_of_a_run(flags, size, batch_size, steps):
    from flags import parse

    recipe = recipe_for(parse("finetune", flags.split()), size)
    assert (recipe.batch_size, recipe.max_steps) == (batch_size, steps)


def test_patience_stops_early_and_keeps_the_best_model():
    make_model()
    make_rows()
    flags = "--learning_rate 0.03 --eval_interval 2"
    run = train(f"{flags} --max_steps 200 --patience 2 --keep_checkpoints 1")
    losses = logged(run, "val_loss")
    best = losses.index(min(losses))
    assert 0 < best == len(losses) - 3 and len(logged(run)) < 200
    stopped_there = train(f"{flags} --max_steps {2 * best}", "short")
    assert torch.equal(logits_of(reload(run / "model")), logits_of(reload(stopped_there / "model")))


def test_a_run_reports_its_figures_everywhere(capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    make_model()
    make_rows()
    make_rows(3, "first.jsonl", seed=1)
    make_rows(2, "second.jsonl", seed=2)
    run = train("--val_dataset first.jsonl second.jsonl --metrics loss,perplexity,f1")
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    for name in ("loss", "val_loss", "val_loss/first", "val_loss/second", "perplexity/first", "f1/second"):
        assert [event.value for event in board.Scalars(name)] == pytest.approx(logged(run, name)) != []
    assert {"answers/text_summary", "options/text_summary"} <= set(board.Tags()["tensors"])
    assert (run / "loss.png").read_bytes().startswith(b"\x89PNG")
    printed, said = capsys.readouterr()
    assert "The first example, in the template alpaca" in said
    assert (
        f"{round(logged(run, 'val_loss')[-1], 4)} after" in printed and "Before:" in printed and "--init run" in printed
    )


def test_instructions_after_documents_get_a_template_with_turns():
    make_model()
    make_rows()
    write_rows("books.jsonl", [{"text": f"the sky {n}"} for n in range(9)])
    train("--dataset books.jsonl", "first")
    assert "### Response:" in (train("--init first") / "model/chat_template.jinja").read_text()


@pytest.mark.parametrize("flags", ["", "--use_peft", "--fast false", "--use_peft --add_tokens sky"])
def test_bfloat16_copes_with_logits_that_all_lie_far_from_zero(flags):
    """As real GPT-2's do."""
    model = make_model()
    model.transformer.wte.weight.data[:, 0] += 8
    model.transformer.wpe.weight.data[:, 0] -= 8
    model.transformer.ln_f.bias.data[0] = -30
    model.save_pretrained("base")
    make_rows()
    half, full = train(f"--dtype bfloat16 --learning_rate 1e-5 {flags}", "half"), train(f"--learning_rate 1e-5 {flags}")
    assert logged(half) == pytest.approx(logged(full), rel=3e-3)
    torch.testing.assert_close(saved_weights(half), saved_weights(full), atol=1e-4, rtol=0)


def test_a_model_learns_to_cite_far_above_chance():
    """Forty made-up facts, each with a source of its own, so chance is 0.025."""
    make_model("llama")
    rows = [{"question": f"Item {n}?", "answer": f"shelf {n % 7}", "source": f"doc/{n * 37 % 101}"} for n in range(40)]
    write_rows("rows.jsonl", rows)
    Path("sources.txt").write_text("\n".join(row["source"] for row in rows))
    scoring = "--columns source=source --val_dataset rows.jsonl --candidates sources.txt --max_new_tokens 12"
    run = train(f"--template plain --batch_size 20 --max_steps 200 --learning_rate 5e-3 --schedule linear {scoring}")
    before, after = logged(run, "hits@1")
    assert before < 0.1 and after > 0.8
