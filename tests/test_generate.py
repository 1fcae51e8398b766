"""The generator, against transformers and against probabilities worked out apart from it."""

import copy
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from tiny import ROOT, load_engine, needs_cuda
from toy_tokenizer import make_tokenizer

from config import Options
from fast import onednn
from fast.pooled_cache import PooledCache
from inference import decoder, generate
from util import UserError

PLAIN = Options(device="cpu", dtype="float32", max_new_tokens=12)


def save_model(folder, family="gpt2", padding=0, context=256, chat_template=None, seed=0):
    """A tiny random model, with weights large enough that its answer depends on the whole prompt."""
    size = make_tokenizer(folder, chat_template)
    shared = {"vocab_size": size + padding, "initializer_range": 0.3, "bos_token_id": None, "eos_token_id": size - 3}
    if family == "gpt2":
        settings = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, n_positions=context, **shared)
    else:
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": context}
        settings = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes, **shared)
    torch.manual_seed(seed)
    peer = transformers.AutoModelForCausalLM.from_config(settings).eval()
    peer.save_pretrained(folder)
    return peer


def load(folder, options=PLAIN):
    return load_engine(folder, options)


def mixed_prompts(count=9):
    """Of mixed length, some with a common prefix, one a prefix of another, and one twice."""
    random = np.random.default_rng(0)
    prompts = [[7, 8, 9] * (n % 2) + random.integers(256, size=random.integers(1, 90)).tolist() for n in range(count)]
    return [*prompts, prompts[1][:2], prompts[2], [5]]


def their_answer(peer, template, prompt, new_tokens=12, **settings):
    ids, stops = torch.tensor([prompt]), template.stop_ids
    settings |= {"attention_mask": torch.ones_like(ids), "eos_token_id": stops, "pad_token_id": stops[0]}
    tokens = peer.generate(ids, max_new_tokens=new_tokens, do_sample=False, **settings)[0, len(prompt) :].tolist()
    return template.tokenizer.decode([token for token in tokens if token not in stops])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_greedy_answers_equal_transformers_in_any_batch(tmp_path, family, monkeypatch):
    peer, prompts = save_model(tmp_path, family), mixed_prompts(32)
    engine = load(tmp_path)
    engine.template.stop_ids += range(0, 300, 9)  # so that the answers end at different times
    expected = [their_answer(peer, engine.template, prompt) for prompt in prompts]
    assert len(set(map(len, expected))) > 3
    for batch_size in (1, 5, None):
        assert generate.generate(engine, prompts, replace(PLAIN, batch_size=batch_size)) == expected
    monkeypatch.setattr(decoder, "PROMPT_TOKENS", 64)
    assert generate.generate(engine, prompts, PLAIN) == expected


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_few_rows_in_float32_give_transformers_logits_and_follow_the_weights(tmp_path, family):
    peer, ids = save_model(tmp_path, family), torch.tensor([[5, 6, 7]])
    model = load(tmp_path, replace(PLAIN, fast=False)).model
    onednn.use_for_few_rows(model)
    with torch.no_grad(), torch.profiler.profile() as trace:
        torch.testing.assert_close(model(ids)[0], peer(ids).logits, atol=1e-4, rtol=1e-4)
        model.lm_head.weight.zero_()
        assert not model(ids)[0].any()
    assert "mkldnn::_linear_pointwise" in {event.name for event in trace.events()}


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN needs AVX-512 for bfloat16")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_weights_laid_out_for_bfloat16_inference_give_transformers_logits(tmp_path, family):
    peer, ids = save_model(tmp_path, family), torch.tensor([mixed_prompts()[0]])
    engine = load(tmp_path, replace(PLAIN, dtype="bfloat16", fast=False))
    model, device, plain = engine.model, engine.device, copy.deepcopy(engine.model.state_dict())
    onednn.lay_out_weights(model)
    assert "OneDNNLinear" in str(model)
    torch.testing.assert_close(model.state_dict(), plain)
    model.load_state_dict({name: torch.zeros_like(tensor) for name, tensor in plain.items() if ".h." in name}, False)
    assert not model.transformer.h[0].mlp.c_fc(torch.ones(1, model.config.n_embd)).any()
    model.load_state_dict(plain)
    for rows in (ids, ids[:, :1]):
        with torch.no_grad(), device.autocast():
            ours = model(rows)[0].float().log_softmax(2)
        theirs = peer(rows).logits.log_softmax(2)
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_repetition_penalty_equals_transformers(tmp_path):
    peer, prompts = save_model(tmp_path), mixed_prompts(3)
    engine = load(tmp_path)
    answers = generate.generate(engine, prompts, replace(PLAIN, repetition_penalty=1.7))
    assert answers == [their_answer(peer, engine.template, prompt, repetition_penalty=1.7) for prompt in prompts]
    assert answers != generate.generate(engine, prompts, PLAIN)


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"temperature": 1}, [0.2, 0, 0.4, 0.1, 0.3]),
        ({"temperature": 0.5}, [4 / 30, 0, 16 / 30, 1 / 30, 9 / 30]),
        ({"temperature": 1e-60}, [0, 0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1, "top_k": 99, "top_p": 0.75}, [2 / 9, 0, 4 / 9, 0, 3 / 9]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [0, 0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1, "top_p": 1e-6}, [0, 0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_the_right_shares(settings, shares):
    logits, draws = torch.tensor([0.2, 0, 0.4, 0.1, 0.3]).log().expand(1000, -1), np.linspace(0.001, 1, 1000).tolist()
    counts = Counter(generate.choose_tokens(logits, [], draws, replace(PLAIN, **settings)).tolist())
    assert [counts[token] / 1000 for token in range(5)] == pytest.approx(shares, abs=0.0015)
    assert set(counts) == {token for token, share in enumerate(shares) if share}


def test_sampling_depends_on_the_seed_alone_and_leaves_torchs_random_state(tmp_path):
    save_model(tmp_path)
    loaded, options, prompts = load(tmp_path), replace(PLAIN, temperature=1.5), [[5, 6]] * 3 + [[1] * 20]
    state = torch.get_rng_state()
    answers = generate.generate(loaded, prompts, options)
    assert len(set(answers)) == 4 and torch.equal(state, torch.get_rng_state())
    assert answers == generate.generate(loaded, prompts, replace(options, batch_size=1))
    assert answers != generate.generate(loaded, prompts, replace(options, seed=1))


def test_a_padding_id_is_never_sampled(tmp_path):
    save_model(tmp_path, padding=1000)
    engine = load(tmp_path)
    for temperature in (0, 100):
        options = replace(PLAIN, temperature=temperature, max_new_tokens=50)
        tokens = [token for _, token in generate.stream(engine, {0: [1], 1: [2]}, options)]
        assert len(tokens) > 50 and max(tokens) < engine.template.tokenizer.vocab_size


def test_answers_end_with_the_context_and_a_prompt_that_fills_it_is_refused(tmp_path):
    peer = save_model(tmp_path, context=20)
    engine = load(tmp_path)
    prompts = [[3] * 19, [4] * 15, [5]]
    expected = [their_answer(peer, engine.template, prompt, min(12, 20 - len(prompt))) for prompt in prompts]
    assert generate.generate(engine, prompts, PLAIN) == expected
    with pytest.raises(UserError, match="prompt 2 has 20 tokens"):
        generate.generate(engine, [[1], [3] * 20], PLAIN)


def test_a_broken_model_is_an_error_and_not_an_answer(tmp_path):
    save_model(tmp_path)
    engine = load(tmp_path)
    engine.model.transformer.ln_f.weight[0] = float("nan")
    with pytest.raises(UserError, match="not finite"):
        generate.generate(engine, [[1]], PLAIN)


def test_the_batch_shrinks_to_the_free_memory(tmp_path, monkeypatch):
    save_model(tmp_path)
    engine = load(tmp_path)
    monkeypatch.setattr(engine.device, "free_memory", lambda: 2**20)
    rows = generate.rows_that_fit(engine, 100, PLAIN)
    cache = engine.decoder(engine.model, engine.device, rows, 100).cache
    assert rows > 1 and 2 * (cache.keys.nbytes + cache.values.nbytes) < 2**20


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize(
    ("where", "fast"), [("cpu", True), ("cpu", False), pytest.param("cuda", True, marks=needs_cuda)]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
def test_steps_equal_a_whole_forward_pass_while_rows_move(tmp_path, family, window, where, fast, dtype, tolerance):
    """On a GPU the steps are replays of a graph."""
    save_model(tmp_path, family)
    engine = load(tmp_path, replace(PLAIN, device=where, dtype=dtype, fast=fast))
    model, device = engine.model, engine.device
    model.transformer.h[0].attn.window = window
    for _ in range(2):  # a second graph takes over the first one's memory
        sequences, stepper = mixed_prompts(3), engine.decoder(model, device, 7, 100)
        assert isinstance(stepper.cache, PooledCache) == (fast and where == "cpu")
        logits = stepper.start(sequences)
        for rows in ([0, 1, 2, 3, 4, 5], [5, 1, 0], [2, 2, 0, 1, 1, 0, 2], [6], [0]):
            with torch.no_grad(), device.autocast():
                whole = torch.stack([model(torch.tensor([ids], device=where))[0][0, -1] for ids in sequences])
            assert (logits - whole).float().norm() < tolerance * whole.float().norm()
            sequences = [sequences[row] + [new + 10] for new, row in enumerate(rows)]
            stepper.keep(rows)
            logits = stepper.step([ids[-1] for ids in sequences])


@needs_cuda
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_replayed_answers_equal_the_plain_ones(tmp_path, family, temperature):
    save_model(tmp_path, family)
    options = replace(PLAIN, device="cuda", temperature=temperature, top_p=0.9, repetition_penalty=1.2, batch_size=5)
    engine = load(tmp_path, options)
    engine.template.stop_ids += range(0, 300, 9)
    replayed = generate.generate(engine, mixed_prompts(), options)
    engine.decoder = decoder.Decoder
    assert replayed == generate.generate(engine, mixed_prompts(), options)


ON_QAIC = """
import sys
from dataclasses import replace
from inference import generate
from inference import candidates
import sample
from config import Options
from device import Device

for where, dtype in (("cpu", "float32"), ("qaic", "float32"), ("qaic", "float16")):
    options = Options(device=where, dtype=dtype, max_new_tokens=5)
    device, prompts = Device(options), [[1, 2, 3], [1, 2], [9] * 254]
    engine = sample.load(device, replace(options, init=sys.argv[1]))
    sampling = replace(options, temperature=1, top_k=20, top_p=0.9, repetition_penalty=1.2)
    answers = [generate.generate(engine, prompts, each) for each in (options, sampling)]
    trie = candidates.answer_trie(engine.template, ["ab", "ac", "d"], "d")
    ranked = candidates.rank(engine, prompts, trie, 256)
    scores = [score for ranking in ranked for score in ranking.values()]
    print(ascii([answers[0], [list(ranking) for ranking in ranked]]), ascii(answers[1]), *scores, sep='\\t')
"""


@pytest.mark.skipif(torch.__version__ < "2.10", reason="the stand-in needs a newer torch")
def test_qaic_answers_like_the_cpu(tmp_path):
    save_model(tmp_path, "llama")
    environment = os.environ | {"PYTHONPATH": f"{ROOT / 'tests' / 'qaic'}{os.pathsep}{ROOT}"}
    done = subprocess.run([sys.executable, "-c", ON_QAIC, tmp_path], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    on_cpu, on_qaic, in_float16 = (line.split("\t") for line in done.stdout.splitlines())
    assert on_cpu[:2] == on_qaic[:2]
    assert [*map(float, on_qaic[2:])] == pytest.approx([*map(float, on_cpu[2:])], rel=1e-5)
    assert on_cpu[0] == in_float16[0]  # rounding can move a random draw
