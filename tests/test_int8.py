"""int8 products against exact ones, and when `--int8 auto` takes them."""

import json
import timeit
from dataclasses import replace
from functools import partial

import pytest
import torch
from test_fast import cpu, needs_cpp
from tiny import logged, make_model, make_rows, options_for, saved_weights, train, write_rows

import fast
from config import Options
from corpus.open import open_datasets
from fast.int8_head import Int8CrossEntropy
from loss import CrossEntropy
from model import GPT, GPTConfig
from pretrained.tokenizer import load_tokenizer
from training.fit import Job
from training.recipe import Recipe, make_recipe
from util import NO_LABEL

pytestmark = pytest.mark.skipif(not fast.int8.has_int8_instructions(), reason="needs AVX2")


@needs_cpp
@pytest.mark.parametrize("with_head", [False, True])
@pytest.mark.parametrize(
    ("architecture", "flags"),
    [("gpt2", ""), ("llama", "--use_peft --dtype bfloat16"), ("qwen2", "--use_peft --quantize nf4 --merge true")],
)
def test_int8_trains_alike_validates_exactly_and_resumes_exactly(architecture, flags, with_head, capsys, monkeypatch):
    if with_head:  # these batches have too few labels for it
        monkeypatch.setattr(fast.int8_head, "LEAST_ROWS", 2)
    make_model(architecture)
    make_rows()
    exact, rounded = train(flags, "exact"), train(f"{flags} --int8 true")
    assert "products are int8" in capsys.readouterr().err
    assert "Int8CrossEntropy" in json.loads((rounded / "config.json").read_text())["accelerations"]
    assert logged(rounded, "val_loss")[0] == logged(exact, "val_loss")[0] and logged(rounded)[0] != logged(exact)[0]
    loss_tolerance = 4e-3 if with_head and "bfloat16" in flags else 2e-3
    for name, tolerance in (("loss", loss_tolerance), ("val_loss", 2e-3), ("grad_norm", 3e-2)):
        assert logged(rounded, name) == pytest.approx(logged(exact, name), rel=tolerance)
    train(f"{flags} --int8 true --max_time 0s", "paused")
    torch.testing.assert_close(
        saved_weights(train(f"{flags} --int8 true", "paused")), saved_weights(rounded), rtol=0, atol=0
    )


def test_integer_products_are_exact_in_any_layout_and_at_the_largest_values():
    largest, generator = fast.int8.LARGEST, torch.Generator().manual_seed(0)
    a, b = torch.randint(-largest, largest + 1, (2, 96, 96), generator=generator, dtype=torch.int8)
    a[0], a[1], b[:, 0], b[:, 1] = largest, -largest, largest, -largest
    for left, right in ((a, b), (a.T, b), (a, b.T), (a[:7], b)):
        assert torch.equal(fast.int8.integer_product(left, right).long(), left.long() @ right.long())


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, True),
        ({"stored": {"int8": "auto"}}, True),  # a new run in a named folder
        ({"dtype": "bfloat16"}, True),
        ({"dtype": "bfloat16", "amx": True}, False),
        ({"gain": 1.0}, False),
        ({"gain": 1.0, "options": Options(int8="true")}, True),
        ({"gain": 1.0, "stored": {"int8": "true"}}, True),
        ({"steps": 10}, False),
        ({"tokens": 100}, False),
        ({"width": 64}, False),
        ({"options": Options(dtype="float32")}, False),
        ({"options": Options(compile="false")}, False),
        ({"options": Options(int8="false")}, False),
        ({"stored": {"format_version": 1}}, False),  # begun before the option existed
        ({"stored": {"int8": "false"}}, False),
        ({"stored": {"int8": "true"}, "steps": 10}, True),
    ],
)
def test_auto_takes_int8_only_where_it_gains_and_a_run_keeps_its_choice(change, expected, monkeypatch):
    job = {"steps": 10**6, "tokens": 2000, "width": 768, "dtype": "float32", "options": Options(), "stored": {}}
    job |= change
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: "amx" in job)
    monkeypatch.setattr(fast.int8, "products_gain", lambda dtype: job.get("gain", 2.0))
    with torch.device("meta"):
        model = GPT(GPTConfig(n_embd=job["width"], n_head=4))
    recipe = Recipe(16, job["steps"], 1e-4, 0, "linear", 0, None, job["tokens"])
    assert fast.wants_int8(model, cpu(job["dtype"]), job["options"], recipe, job["stored"]) == expected


def test_auto_stays_exact_and_says_so_if_the_integer_product_fails(monkeypatch, capsys):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    monkeypatch.setattr(fast.int8, "HAS_AVX512_VNNI", True)
    monkeypatch.delattr(torch, "_int_mm")
    with torch.device("meta"):
        model = GPT(GPTConfig())
    assert not fast.wants_int8(model, cpu(), Options(), Recipe(16, 10**6, 1e-4, 0, "linear", 0, None, 2000), {})
    assert "Int8Linear does not work here" in capsys.readouterr().err


def test_the_gain_is_that_of_each_products_quickest_round(monkeypatch):
    clock, calls = [0.0], []

    def taking(seconds, dtype):
        def product(a, b):
            calls.append(a.dtype == b.dtype == dtype)
            clock[0] += seconds + 50 * (len(calls) % 3 == 0)  # another program disturbs every third

        return product

    monkeypatch.setattr(torch, "mm", taking(6, torch.bfloat16))
    monkeypatch.setattr(fast.int8, "integer_product", taking(2, torch.int8))
    monkeypatch.setattr(timeit, "timeit", partial(timeit.timeit, timer=lambda: clock[0]))
    assert fast.int8.products_gain(torch.bfloat16) == 3 and all(calls)


@needs_cpp
@pytest.mark.parametrize("is_trained", [True, False])
def test_the_int8_head_is_near_the_plain_one_where_logits_are_peaked_and_far_from_zero(is_trained, monkeypatch):
    """As GPT-2's are. It misses these bounds if the head is not centred, or if no row is exact."""
    torch.manual_seed(0)
    head = torch.nn.Linear(64, 4000, bias=False).requires_grad_(is_trained)
    head.weight.data = 0.2 * torch.randn(4000, 64) + 3
    head.weight.data[:100] += 0.6 * torch.randn(100, 64)  # the common tokens
    hidden, targets = torch.randn(600, 64) - 0.3, torch.randint(100, (600,))
    targets[::7], targets[1::50] = NO_LABEL, 3999

    def through(cross_entropy):
        x, head.weight.grad = hidden.clone().requires_grad_(), None
        loss = cross_entropy(head, x, targets, torch.tensor(0.5))
        loss.backward()
        return [loss, x.grad, *([head.weight.grad, head.weight.grad[100:3999]] if is_trained else [])]

    monkeypatch.setattr(fast.int8_head, "MOST_ROWS", 300)  # a second chunk adds to the weight's gradient
    rounded, exact = through(Int8CrossEntropy(torch.float32)), through(CrossEntropy())
    for got, expected, bound in zip(rounded, exact, (1e-4, 2e-3, 2e-3, 4e-2), strict=False):
        assert (got - expected).norm() < bound * expected.norm()
    assert not torch.equal(rounded[1], exact[1]) and (head.weight.grad is not None) == is_trained


def test_a_run_begun_without_fast_stays_exact_when_resumed_with_it(monkeypatch):
    make_model(n_embd=512)
    make_rows(40)
    monkeypatch.setattr(fast, "INT8_FROM", 0)
    monkeypatch.setattr(fast, "LEAST_INT8_GAIN", 0)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    monkeypatch.setattr(fast.int8, "compiled", lambda function: function)
    flags = "--dtype auto --batch_size 32 --max_steps 2 --dropout 0.1"
    train(f"{flags} --fast false --max_time 0s", "resumed")
    monkeypatch.setattr(fast.check, "int8_head", lambda *_: False)
    runs = train(flags, "resumed"), train(flags, "new")
    assert [json.loads((run / "config.json").read_text())["int8"] for run in runs] == ["false", "true"]


def test_a_system_prompt_that_is_computed_once_counts_once_towards_a_jobs_length():
    make_model()
    write_rows("rows.jsonl", [{"instruction": f"{n}", "output": "red"} for n in range(40)])

    def positions(system):
        options = replace(options_for("--batch_size 16 --val_size 0"), system=system)
        return make_recipe(options, open_datasets(options, load_tokenizer("base"), 512), False).positions_an_update

    assert 20 <= positions("red " * 20) - positions(None) < 100  # of up to 82 tokens


def test_the_memory_estimate_counts_the_rounded_weights():
    job = Job(GPTConfig(), torch.float32, 100, 100)
    assert replace(job, int8=True).likely_bytes() - job.likely_bytes() > 124e6
