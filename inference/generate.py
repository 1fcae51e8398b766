"""The one generator, for sample.py, score.py and the answers shown in training."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from config import SamplingOptions
from inference.engine import Engine
from inference.kv_cache import cached_part
from loss import Abandoned, NotFinite
from pretrained.open import context_of
from util import UserError

NOT_FINITE = "the model's output is not finite: its weights are damaged, or it overflows and needs --dtype float32"


def check_prompts(prompts: list[list[int]], context: int) -> None:
    for number, prompt in enumerate(prompts, 1):
        if not 0 < len(prompt) < context:
            name = f"prompt {number}" if len(prompts) > 1 else "the prompt"
            raise UserError(
                f"{name} has {len(prompt):,} tokens, and must have 1 to {context - 1:,} to leave room for an answer "
                f"in the context of {context:,}; change its length"
            )


def choose_tokens(logits: Tensor, seen: list[list[int]], draws: list[float], options: SamplingOptions) -> Tensor:
    """The next token of each row, given its tokens so far and a draw from (0, 1]."""
    if (penalty := options.repetition_penalty) != 1:
        width = max(map(len, seen))
        ids = torch.tensor([row + row[:1] * (width - len(row)) for row in seen]).to(logits.device)
        old = logits.gather(1, ids)
        logits = logits.scatter(1, ids, torch.where(old > 0, old / penalty, old * penalty))
    if options.temperature == 0:
        return logits.argmax(1)
    order = None
    if options.top_k or options.top_p < 1:
        logits, order = logits.topk(min(options.top_k or logits.size(1), logits.size(1)))
    probs = (logits / max(options.temperature, 1e-6)).softmax(1)
    if options.top_p < 1:
        probs = probs * (probs.cumsum(1) - probs < options.top_p)
    totals = probs.cumsum(1)
    picks = (totals < torch.tensor(draws).to(logits.device)[:, None] * totals[:, -1:]).sum(1)
    return picks if order is None else order.gather(1, picks[:, None])[:, 0]


def stream(engine: Engine, prompts: dict[int, list[int]], options: SamplingOptions) -> Iterator[tuple[int, int]]:
    """Answers one batch of numbered prompts, as (number, token) pairs. A stop token ends an answer and is left out."""
    template, device, context = engine.template, engine.device, context_of(engine.model.config, options)
    check_prompts(list(prompts.values()), context)
    written = {number: list(prompt) for number, prompt in prompts.items()}
    limits = {number: min(len(prompt) + options.max_new_tokens, context) for number, prompt in prompts.items()}
    # Each prompt has draws of its own, so its answer depends on no other, and training's random state is untouched.
    randoms = {number: np.random.default_rng([options.seed, number]) for number in prompts}
    live = list(prompts)  # the number in each row
    decoder = engine.decoder(engine.model, device, len(prompts), max(limits.values()))
    logits = decoder.start(list(prompts.values()))
    while True:
        logits = logits[:, : template.tokenizer.vocab_size].float()  # the rows beyond are padding
        chosen = choose_tokens(logits, [written[n] for n in live], [1 - randoms[n].random() for n in live], options)
        chosen = torch.where(logits.amax(1).isfinite(), chosen, -1)
        engine.agree_on(chosen)
        going = []
        for row, (number, token) in enumerate(zip(live, chosen.tolist(), strict=True)):
            if token < 0:
                raise NotFinite(NOT_FINITE)
            if token not in template.stop_ids:
                written[number].append(token)
                yield number, token
                if len(written[number]) < limits[number]:
                    going.append(row)
        if not going:
            return
        rows = [row if row in going else going.pop() for row in range(len(going))]  # the last rows fill the gaps
        decoder.keep(rows)
        live = [live[row] for row in rows]
        logits = decoder.step([written[number][-1] for number in live])


def answer_batch(
    engine: Engine,
    prompts: dict[int, list[int]],
    options: SamplingOptions,
    stop: Callable[[], bool] = lambda: False,
) -> dict[int, str]:
    answers: dict[int, list[int]] = {number: [] for number in prompts}
    for number, token in stream(engine, prompts, options):
        if stop():
            raise Abandoned
        answers[number].append(token)
    return {number: engine.template.tokenizer.decode(tokens) for number, tokens in answers.items()}


def rows_that_fit(engine: Engine, length: int, options: SamplingOptions) -> int:
    """The batch size, less if its caches would take over a third of the free memory: beam search may copy them."""
    config, device = cached_part(engine.model), engine.device
    itemsize = 4 if device.kind == "cpu" else device.dtype.itemsize  # a CPU's quickest cache is float32
    slot = 2 * config.n_layer * config.n_kv_head * config.head_size * itemsize
    row = slot * min(length, context_of(engine.model.config, options)) + 16 * config.vocab_size
    return max(1, min(options.batch_size or 64, device.free_memory() // 3 // row))


def in_batches(prompts: list[list[int]], size: int) -> list[dict[int, list[int]]]:
    """Numbered prompts of similar length, the longest first."""
    numbered = sorted(enumerate(prompts), key=lambda pair: -len(pair[1]))
    return [dict(numbered[start : start + size]) for start in range(0, len(numbered), size)]


def generate(engine: Engine, prompts: list[list[int]], options: SamplingOptions) -> list[str]:
    """The answers, in the prompts' order. If the model is split, every rank must ask for the same ones together."""
    check_prompts(prompts, context_of(engine.model.config, options))
    length = max(map(len, prompts), default=0) + options.max_new_tokens
    size = rows_that_fit(engine, length, options) if len(prompts) > 1 else 1
    batches = in_batches(prompts, min(engine.device.gather(size)) if engine.device.splits_model else size)
    answers: dict[int, str] = {}
    for batch in tqdm(batches, "answering", leave=False, disable=len(batches) < 2 or engine.device.rank > 0 or None):
        answers |= answer_batch(engine, batch, options)
    return [answers[number] for number in range(len(prompts))]
