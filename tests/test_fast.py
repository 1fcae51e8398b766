"""Each layout and acceleration against its plain twin. Without a GPU, the kernels run in Triton's interpreter."""

import copy
import json
import random
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny import (
    ROOT,
    command,
    launch,
    load_engine,
    logged,
    make_model,
    make_rows,
    needs_cuda,
    options_for,
    train,
)

import fast
import score
from config import Options
from data import Example, Layout, Loader
from device import Device
from fast import attention_tiles, check, layers
from fast.attention_tiles import SDPATiles, TiledAttention
from fast.head import ChunkedCrossEntropy
from inference.generate import generate
from loss import CrossEntropy, Loss, MaskedAttention
from model import GPT, GPTConfig, Layer
from training.recipe import Recipe
from util import NO_LABEL

needs_cpp = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on a CPU")
KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LLAMA = {"norm": "rms", "activation": "swiglu", "bias": False, "rope_theta": 1e4, "n_kv_head": 1, "n_hidden": 40}
CONFIGS = {
    "gpt2": {},
    "nanogpt": {"activation": "gelu", "bias": False},
    "llama": LLAMA,
    "qwen3": LLAMA | {"qk_norm": True},
    "windowed": LLAMA | {"activation": "geglu", "window": 3, "window_layers": (0,)},
}


def make_gpt(name="gpt2", where="cpu", **sizes):
    torch.manual_seed(0)
    model = GPT(GPTConfig(block_size=256, vocab_size=37, n_layer=2, n_head=3, n_embd=48, **CONFIGS[name] | sizes))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model.to(where)


def random_examples(seed, longest=12):
    """Few distinct tokens, so that prompts and answers share prefixes. One is a duplicate, and one a prefix."""
    draw = random.Random(seed)
    sequences = [draw.choices([1, 2, 4], k=draw.randint(2, longest)) for _ in range(draw.randint(1, 6))]
    sequences += [sequences[0], sequences[0][: max(2, len(sequences[0]) // 2)], sequences[0] + [5, 6]]
    examples = []
    for ids in sequences:
        labels = [token if draw.random() < 0.7 else NO_LABEL for token in ids[1:-1]] + ids[-1:]
        examples.append(Example(np.array(ids[:-1], np.int32), np.array(labels, np.int32)))
    return examples


def cpu(dtype="float32"):
    return Device(Options(device="cpu", dtype=dtype))


def loss_with(model, device, attention=None, cross_entropy=None):
    criterion = Loss(model, device)
    criterion.attention = attention or criterion.attention
    criterion.cross_entropy = cross_entropy or criterion.cross_entropy
    return criterion


def loss_and_gradient(criterion, batches, scale=0.25):
    criterion.zero_grad()
    total = 0
    for batch in batches:
        loss = criterion(batch, scale)
        loss.backward()
        total += loss.item()
    return total, {name: weight.grad.clone() for name, weight in criterion.model.named_parameters()}


def assert_same(got, expected, tolerance=2e-5):
    assert got[0] == pytest.approx(expected[0], rel=tolerance)
    for name, gradient in expected[1].items():
        assert (got[1][name] - gradient).norm() <= tolerance * gradient.norm(), name


@pytest.mark.parametrize("seed", range(25))
def test_every_layout_gives_the_gradient_of_one_example_at_a_time(seed, monkeypatch):
    device, draw = cpu(), random.Random(seed)
    model, examples = make_gpt(draw.choice(list(CONFIGS))), random_examples(seed)
    plain = Loss(model, device)
    expected = loss_and_gradient(plain, Layout(packed=False, budget=1).micro_batches(examples))
    budget, ranks = draw.choice([1, 15, 1000]), draw.choice([1, 2, 16])
    monkeypatch.setattr(attention_tiles, "TILE", draw.choice([3, 16]))
    monkeypatch.setattr(attention_tiles, "GPU_TILE", draw.choice([3, 16]))
    monkeypatch.setattr(attention_tiles, "MOST_KEYS_KEPT", draw.choice([0, 384]))
    model.checkpoint_every = draw.choice([0, 1, 2])
    cached = copy.deepcopy(model)
    layers.cache_weights(cached, device.dtype)
    tiled = loss_with(cached, device, TiledAttention(device.dtype), ChunkedCrossEntropy(device.dtype))
    for packed, criterion in (
        (False, plain),
        (True, plain),
        (True, tiled),
        (True, loss_with(model, device, SDPATiles())),
    ):
        by_rank = [Layout(packed, budget, rank, ranks).micro_batches(examples) for rank in range(ranks)]
        assert len({len(batches) for batches in by_rank}) == 1
        batches = sum(by_rank, [])
        assert max(batch.tokens.size for batch in batches) <= max(budget, *(len(e.inputs) for e in examples))
        assert_same(loss_and_gradient(criterion, batches), expected)


def test_a_shared_prefix_is_stored_once_unless_dropout_is_on():
    examples = [Example(np.array(ids), np.array(ids)) for ids in ([1, 2, 3], [4], [1, 2, 5, 6], [1, 2])]
    (batch,) = Layout(packed=True, budget=99).micro_batches(examples)
    assert batch.tokens.tolist() == [[1, 2, 3, 5, 6, 4]]
    assert batch.positions.tolist() == [[0, 1, 2, 2, 3, 0]]
    assert batch.end.tolist() == [5, 5, 3, 5, 5, 6]
    assert Layout(True, 99, share_prefixes=False).micro_batches(examples)[0].tokens.size == 10


def test_an_epoch_uses_each_example_once_in_an_order_of_its_own():
    epochs = [sum((Loader(range(10), 4, 7, None, 3 * epoch + n).indices() for n in range(3)), []) for epoch in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10)) and epochs[0] != epochs[1]


@pytest.mark.parametrize("key_bias", [0, 200, -200])
def test_bfloat16_attention_stays_right_when_scores_reach_thousands(key_bias):
    """As in Qwen2, whose queries and keys have large biases. Scores rounded to bfloat16 would be off by 8."""
    (batch,) = Layout(packed=True, budget=9999).micro_batches(random_examples(0, longest=500))
    positions, end = torch.from_numpy(batch.positions[0]), torch.from_numpy(batch.end)
    torch.manual_seed(0)
    q, k, v, d_mixed = (torch.randn(1, len(end), heads, 64).bfloat16() for heads in (4, 2, 2, 4))
    q[..., 0], k[..., 0] = 64, key_bias

    def through(attention, dtype):
        inputs = [x.to(dtype, copy=True).requires_grad_() for x in (q, k, v)]
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            mixed = attention(positions, end)(*inputs, Layer())
        return mixed, *torch.autograd.grad(mixed, inputs[1:], d_mixed.to(dtype))

    for attention in (TiledAttention(torch.bfloat16), TiledAttention(torch.float32), SDPATiles()):
        for got, exact in zip(
            through(attention, torch.bfloat16), through(MaskedAttention(), torch.float32), strict=True
        ):
            assert (got - exact).norm() < 0.015 * exact.norm()


@pytest.mark.parametrize("window", [None, 256])
def test_a_long_examples_masks_grow_with_its_length_and_not_its_square(window):
    positions, end = torch.arange(8192), torch.full((8192,), 8192)
    tiles = [attention_tiles.make_tile(start, positions, end, window) for start in range(0, 8192, 128)]
    assert sum(tile.mask.numel() for tile in tiles) < 8192 * 512


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_shared_prefix_costs_attention_its_memory_once(dtype):
    def kept_bytes(count):
        sequences = [np.r_[np.arange(200) % 37, n, np.zeros(3, int)] for n in range(count)]
        (batch,) = Layout(packed=True, budget=999).micro_batches(
            [Example(ids, np.r_[[NO_LABEL] * 203, 1]) for ids in sequences]
        )
        criterion, sizes = Loss(make_gpt(), cpu(dtype)), []
        fast.accelerate_loss(criterion, Options())
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            criterion(batch)
        return sum(sizes)

    assert kept_bytes(32) < 2 * kept_bytes(2)  # for 1.6 times the positions


def test_the_loss_of_a_target_whose_probability_underflows_is_exact():
    logits, targets = torch.tensor([[0.0, -500, -1], [3, 2, 1]]), torch.tensor([1, NO_LABEL])
    expected = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    assert ChunkedCrossEntropy(torch.float32).softmax_gradient(logits, targets, None) == pytest.approx(expected.item())


def kernel_device(dtype="auto"):
    pytest.importorskip("triton")
    # The interpreter's bfloat16 is wrong, and a GPU's float32 dot is TF32.
    return Device(Options(device=KERNEL_DEVICE, dtype=dtype if KERNEL_DEVICE == "cuda" else "float32"))


@pytest.mark.parametrize("path", ["mask", "sdpa", "tiles", "kernel"])
def test_packed_examples_do_not_see_each_other(path):
    device = kernel_device() if path == "kernel" else cpu()
    attention = {"mask": MaskedAttention(), "sdpa": SDPATiles(), "tiles": TiledAttention(torch.float32)}.get(path)
    attention = attention or pytest.importorskip("fast.kernels.attention").TritonAttention()
    criterion = loss_with(make_gpt(where=device.where), device, attention)
    second = Example(np.array([7, 8, 9]), np.array([8, 9, 10]))

    def loss_after(first):
        unlabelled = [Example(np.array(first), np.full(len(first), NO_LABEL))] if first else []
        return criterion(Layout(packed=True, budget=99).micro_batches([*unlabelled, second])[0]).item()

    assert loss_after([1, 2, 3, 4]) == loss_after([2, 5, 5, 5]) == pytest.approx(loss_after([]), rel=1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"] if KERNEL_DEVICE == "cuda" else ["float32"])
@pytest.mark.parametrize(("name", "head_size"), [*zip(CONFIGS, (64, 16, 128, 32, 16), strict=True)])
def test_the_kernels_give_the_plain_gradient(name, head_size, dtype):
    device = kernel_device(dtype)
    from fast.kernels import attention, cross_entropy

    model = make_gpt(name, device.where, head_size=head_size)
    plain = Loss(copy.deepcopy(model), Device(Options(device=KERNEL_DEVICE, dtype="float32")))
    layers.cache_weights(model, device.dtype)
    for module in model.modules():
        module.__class__ = fast.fused_classes().get(type(module), type(module))
    criterion = loss_with(model, device, attention.TritonAttention(), cross_entropy.TritonCrossEntropy(device.dtype))
    batches = Layout(packed=True, budget=1000).micro_batches(random_examples(0, longest=70))
    assert batches[0].tokens.size > 64
    tolerance = {"bfloat16": 4e-2, "float16": 5e-3, "float32": 2e-5}[dtype]
    assert_same(loss_and_gradient(criterion, batches), loss_and_gradient(plain, batches), tolerance)


@pytest.mark.parametrize("use_kernel", [False, True])
def test_the_chunked_head_has_the_plain_gradient_and_sums_in_float32(use_kernel, monkeypatch):
    where, chunked = "cpu", ChunkedCrossEntropy(torch.bfloat16)
    if use_kernel:
        where = kernel_device().where
        chunked = pytest.importorskip("fast.kernels.cross_entropy").TritonCrossEntropy(torch.float32)
    rows, vocab_size = (48, 9001) if use_kernel else (4096, 50)
    torch.manual_seed(0)
    hidden, head = torch.randn(rows, 16, device=where), torch.nn.Linear(16, vocab_size, bias=False, device=where)
    targets = torch.randint(vocab_size, (rows,), device=where)
    targets[::5] = NO_LABEL

    def through(cross_entropy):
        x, head.weight.grad = hidden.clone().requires_grad_(), None
        loss = cross_entropy(head, x, targets, torch.tensor(8.0, device=where))
        loss.backward()
        return loss.item(), {"hidden": x.grad, "weight": head.weight.grad}

    monkeypatch.setattr(fast.head, "MOST_ROWS", 16)  # 256 chunks summed in bfloat16 are off by 2%
    assert_same(through(chunked), through(CrossEntropy()), 2e-5 if use_kernel else 9e-3)


def test_an_accelerated_model_still_does_what_torch_says():
    device, model = cpu("bfloat16"), make_gpt()
    other = GPT(model.config)
    layers.cache_weights(model, device.dtype)
    assert "CachedLinear" in str(model) and model.state_dict().keys() == other.state_dict().keys()
    model.load_state_dict(other.state_dict())
    batches = Layout(packed=True, budget=15).micro_batches(random_examples(0))
    for _ in range(2):  # with zero_grad between
        assert_same(*(loss_and_gradient(Loss(twin, device), batches) for twin in (model, other)), 2e-2)


def break_with(fault, original):
    def broken(*arguments, **settings):
        if fault == "raises":
            raise RuntimeError("PTXAS error\nand pages more")
        return original(*arguments, **settings) * 1.2

    return broken


@pytest.mark.parametrize("fault", ["wrong", "raises"])
@pytest.mark.parametrize(
    ("name", "owner", "function"),
    [
        ("TiledAttention", attention_tiles, "probs_of"),
        ("ChunkedCrossEntropy", ChunkedCrossEntropy, "softmax_gradient"),
        ("CachedLinear", layers.CachedLinear, "working"),
        ("CompiledActivation", fast.compiled, "activate"),
        ("PooledCache", torch.nn.functional, "embedding_bag"),
    ],
)
def test_an_acceleration_that_fails_its_check_gives_way_to_its_twin(name, owner, function, fault, monkeypatch, capsys):
    make_model()
    make_rows()
    plain = train("--fast false", "plain")
    monkeypatch.setattr(fast.compiled, "compiled", lambda function: function)
    monkeypatch.setattr(owner, function, break_with(fault, getattr(owner, function)))
    run = train("--compile true")
    assert logged(run) == pytest.approx(logged(plain), rel=1e-5)
    assert len({str(json.loads((r / "summary.json").read_text())["answers"]) for r in (run, plain)}) == 1
    (notice,) = [line for line in capsys.readouterr().err.splitlines() if "plain twin" in line]
    assert notice.startswith(name) and notice.endswith("PTXAS error)." if fault == "raises" else "wrong).")
    used = json.loads((run / "config.json").read_text())["accelerations"]
    assert name not in used and {"CompiledActivation", "TiledAttention"} - {name} <= set(used)


def test_sampling_and_scoring_check_their_accelerations_too(monkeypatch, capsys):
    make_model()
    make_rows()
    options = options_for("--dtype bfloat16")
    monkeypatch.setattr(fast, "is_bfloat16_cpu", lambda device: True)
    monkeypatch.setattr(fast.onednn, "product", break_with("raises", None))
    monkeypatch.setattr(attention_tiles, "probs_of", break_with("wrong", attention_tiles.probs_of))
    engines = [load_engine("base", replace(options, fast=is_fast)) for is_fast in (True, False)]
    assert generate(engines[0], [[1, 2, 3]], options) == generate(engines[1], [[1, 2, 3]], options)
    said = capsys.readouterr().err
    assert "OneDNNLinear does not work" in said and "TiledAttention does not work" in said
    losses = [score.main(replace(options, fast=is_fast))["loss"] for is_fast in (True, False)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_results_that_are_not_finite_fail_the_check():
    assert not check.are_close([torch.tensor([1, torch.nan])], [torch.ones(2)], torch.bfloat16)


def test_the_commands_give_the_same_with_fast_deleted():
    make_model()
    make_rows()
    shutil.copytree(ROOT, "copy", ignore=shutil.ignore_patterns("fast", "tests", "runs", "finetune_data", ".*"))

    def run(script, *flags):
        words = [sys.executable, f"copy/{script}", "--dtype", "float32", "--max_new_tokens", "2", *flags]
        return subprocess.run(words, capture_output=True, text=True, check=True).stdout

    subprocess.run(command(out="bare", script="copy/finetune.py"), check=True, capture_output=True)
    assert logged("bare") == pytest.approx(logged(train()), rel=1e-5)
    scored = json.loads(run("score.py", "--init", "bare", "--dataset", "rows.jsonl", "--val_size", "3"))
    assert scored["loss"] == pytest.approx(score.main(options_for("--init run"))["loss"], rel=1e-5)
    engine = load_engine("run", options_for())
    answer = generate(engine, [engine.template.prompt_ids([{"role": "user", "content": "sky"}])], options_for())
    assert run("sample.py", "--init", "bare", "--prompt", "sky") == answer[0] + "\n"


@needs_cuda
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--compile false",
        "--layout padded",
        "--dtype float16",
        "--dtype float32 --compile false",
        "--micro_batch_tokens 150",
        "--gradient_checkpointing",
        "--use_peft",
        "--use_peft --add_tokens sky",
    ],
)
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_cuda_run_follows_the_cpu(architecture, flags, capsys):
    make_model(architecture)
    make_rows(40)
    on_cpu = train(f"--max_steps 12 {flags} --dtype float32 --compile false", "cpu")
    on_cuda = train(f"--max_steps 12 --device cuda --dtype auto --compile true {flags}")
    for name, tolerance in (("loss", 5e-3), ("val_loss", 5e-3), ("grad_norm", 5e-2)):
        assert logged(on_cuda, name) == pytest.approx(logged(on_cpu, name), rel=tolerance)
    assert not re.search("plain twin|without CUDA graphs", capsys.readouterr().err)


@needs_cuda
def test_a_replayed_graph_draws_dropout_from_the_seed_and_the_step():
    make_model()
    make_rows(1)
    flags = "--device cuda --dtype auto --compile true --dropout 0.2 --learning_rate 0 --val_size 0"
    first, again = logged(train(flags)), logged(train(flags, "again"))
    assert first == again and len(set(first)) == 4


@needs_cpp
@pytest.mark.parametrize(("architecture", "compiled"), [("gpt2", 1), ("qwen3", 2)])
def test_compiling_on_a_cpu_changes_nothing(architecture, compiled):
    make_model(architecture)
    make_rows()
    torch.compiler.reset()
    run = train("--compile true")
    assert (run / "config.json").read_text().count("Compiled") == compiled
    assert logged(run, "grad_norm") == pytest.approx(logged(train("--fast false", "plain"), "grad_norm"), rel=1e-4)


def test_a_cpu_compiles_by_itself_for_a_long_job_alone():
    with torch.device("meta"):
        model = GPT(GPTConfig())
    short, long = (Recipe(8, steps, 1e-4, 0, "linear", 0, None, 1000) for steps in (10, 100_000))
    assert [fast.is_worth_compiling(model, cpu(), Options(), recipe) for recipe in (short, long)] == [False, True]


def test_a_compiler_that_fails_costs_only_speed(tmp_path):
    make_model()
    make_rows()
    done = launch("--compile true", CXX="false", TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
    assert "CompiledActivation does not work here" in done.stderr and len(logged("run")) == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_emulated_products_sum_in_float32_and_round_once(dtype, monkeypatch):
    monkeypatch.setattr(fast.emulated, "is_emulated", lambda *_: True)
    generator = torch.Generator().manual_seed(0)
    a, b, bias = (torch.randint(-4, 5, shape, generator=generator) for shape in ((3, 2**14), (2**14, 600), (600,)))
    with torch.autocast("cpu", dtype):
        got = fast.emulated.mm(a.to(dtype), b.to(dtype), bias=bias.to(dtype))  # three pieces of b
    assert torch.equal(got, (a @ b + bias).to(dtype))
