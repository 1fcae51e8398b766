"""Answering from a list, with the probability of every choice."""

import torch
from tqdm import tqdm

from config import SamplingOptions
from inference.candidates import BEAMS, answer_trie, rank
from inference.engine import Engine
from inference.generate import check_prompts, in_batches, rows_that_fit
from pretrained.open import context_of
from util import UserError


def choice_probabilities(
    engine: Engine, prompts: list[list[int]], candidates: list[str], options: SamplingOptions
) -> list[dict[str, float]]:
    """For each prompt, the probability of each candidate given that the answer is one of them, likeliest first."""
    context = context_of(engine.model.config, options)
    check_prompts(prompts, context)
    # After a bare prompt, a model may have learnt its answers with a space before them or without. Both count.
    spacings = ["?", " ?"] if engine.template.name == "plain" else ["?"]
    log_probs = torch.full((len(spacings), len(prompts), len(candidates)), -torch.inf, dtype=torch.float64)
    searches = [(spacing, first) for spacing in range(len(spacings)) for first in range(0, len(candidates), BEAMS)]
    for spacing, first in searches:
        some = candidates[first : first + BEAMS]  # so few that beam search drops none
        trie = answer_trie(engine.template, some, spacings[spacing])
        rows = rows_that_fit(engine, max(map(len, prompts)) + trie.depth, options)
        batches = in_batches(prompts, max(1, rows // trie.beams))
        for batch in tqdm(batches, "choosing", leave=False, disable=len(batches) < 2 or None):
            for number, scores in zip(batch, rank(engine, list(batch.values()), trie, context, BEAMS), strict=True):
                if len(scores) < len(some):
                    raise UserError(f"prompt {number + 1} leaves too little of the context for a candidate; shorten it")
                log_probs[spacing, number, first : first + BEAMS] = torch.tensor([scores[text] for text in some])
    probs = log_probs.logsumexp(0).softmax(1).tolist()  # (prompts, candidates)
    return [dict(sorted(zip(candidates, row, strict=True), key=lambda pair: -pair[1])) for row in probs]
