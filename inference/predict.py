"""A model's greedy answers to questions and its choices from a list, with the work dealt out to the ranks."""

from collections.abc import Callable
from dataclasses import replace
from statistics import mode
from typing import NamedTuple

from tqdm import tqdm

from config import ScoringOptions
from corpus.split import Question
from inference.candidates import answer_trie, rank, read_candidates, source_trie
from inference.engine import Engine
from inference.generate import answer_batch, in_batches, rows_that_fit
from loss import Abandoned
from pretrained.open import context_of


class Prediction(NamedTuple):
    answer: str  # without its citations
    ranking: list[str]  # of the candidates, if there are any


def predict(
    engine: Engine,
    questions: list[Question],
    options: ScoringOptions,
    stop: Callable[[], bool] = lambda: False,
) -> list[Prediction]:
    """Every rank calls this and gets them all. The batches are those of one process, and so round alike."""
    template, device = engine.template, engine.device
    options = replace(options, temperature=0.0, repetition_penalty=1.0)
    context = context_of(engine.model.config, options)
    cites, trie, merged = any(question.sources for question in questions), None, 0
    listed = read_candidates(options.candidates[0]) if options.candidates else []
    if listed and cites:
        trie, merged = source_trie(template, listed)
    elif listed:
        commonest = mode(answer for question in questions for answer in question.answers)
        trie = answer_trie(template, listed, commonest)
    prompts = [question.prompt_ids for question in questions]
    length = max(map(len, prompts)) + options.max_new_tokens + (trie.depth if trie else 0)
    size = min(device.gather(rows_that_fit(engine, length, options)))

    def check_stop() -> bool:  # the ranks of a split model can only leave a batch together
        return device.any(stop()) if device.splits_model else stop()

    def rankings(starts: dict[int, list[int]]) -> dict[int, list[str]]:
        assert trie
        numbers = list(starts)
        ranked: dict[int, list[str]] = {}
        for part in in_batches(list(starts.values()), max(1, size // trie.beams)):
            if check_stop():
                raise Abandoned
            for n, scores in zip(part, rank(engine, list(part.values()), trie, context), strict=True):
                ranked[numbers[n]] = list(scores)
        return ranked

    def before_source(prompt: list[int], answer: str) -> list[int]:
        """An answer that leaves no room for a source loses its beginning."""
        assert trie
        ids = template.tokenizer.encode_continuation(f"{answer}<url>")
        return prompt + ids[: len(ids) - merged][-max(1, context - len(prompt) - trie.depth) :]

    def predict_batch(batch: dict[int, list[int]]) -> dict[int, Prediction]:
        if trie and not cites:
            return {n: Prediction("".join(ranking[:1]), ranking) for n, ranking in rankings(batch).items()}
        answers = answer_batch(engine, batch, options, check_stop)
        if cites:
            answers = {n: answer.partition("<url>")[0] for n, answer in answers.items()}
        ranked = rankings({n: before_source(batch[n], answers[n]) for n in batch}) if trie else {}
        return {n: Prediction(answer, ranked.get(n, [])) for n, answer in answers.items()}

    batches = in_batches(prompts, size)
    done: dict[int, Prediction] = {}
    mine, ranks = (0, 1) if device.splits_model else (device.rank, device.world_size)  # or all run every batch
    for start in tqdm(range(0, len(batches), ranks), "answering", leave=False, disable=device.rank > 0 or None):
        try:
            done |= predict_batch(batches[start + mine]) if start + mine < len(batches) else {}
            stopped = stop()
        except Abandoned:
            stopped = True
        if device.any(stopped):
            raise Abandoned
    done = {number: prediction for part in device.gather(done) for number, prediction in part.items()}
    return [done[number] for number in range(len(questions))]
