"""Choosing from a list: beam search that can only follow a trie of the candidates' tokens."""

import heapq
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from corpus.rows import open_text
from data import common_prefix
from inference.engine import Engine
from inference.generate import NOT_FINITE
from loss import NotFinite
from pretrained.template import Template, user_message
from util import UserError

RANKED = 10  # enough for hits@10
BEAMS = 20  # a list no longer than this is ranked exactly


def read_candidates(name: str) -> list[str]:
    if not Path(name).is_file():
        raise UserError(f"there is no file {name}; --candidates takes a text file with one candidate a line")
    with open_text(Path(name)) as file:
        candidates = list(dict.fromkeys(line.strip() for line in file if line.strip()))
    if not candidates:
        raise UserError(f"{name} is empty; write one candidate a line")
    return candidates


@dataclass(slots=True)
class Node:
    children: dict[int, "Node"] = field(default_factory=dict)
    complete: list[str] = field(default_factory=list)  # the candidates that end here


class Trie:
    def __init__(self, spellings: dict[str, list[int]]) -> None:
        self.root, self.beams, self.depth = Node(), min(BEAMS, len(spellings)), max(map(len, spellings.values()))
        for candidate, ids in spellings.items():
            node = self.root
            for token in ids:
                node = node.children.setdefault(token, Node())
            node.complete.append(candidate)


def answer_trie(template: Template, candidates: list[str], example: str) -> Trie:
    """Each candidate as training writes an answer, stop token and all, in the white space around `example`."""
    before, _, after = example.partition(example.strip() or "?")  # completions often start with a space
    turns = {text: [user_message("?"), {"role": "assistant", "content": before + text + after}] for text in candidates}
    return Trie({text: template.turn_ids(messages)[1] for text, messages in turns.items()})


def source_trie(template: Template, candidates: list[str]) -> tuple[Trie, int]:
    """Each as training writes it after <url>, and how many of that tag's tokens the trie holds, as they can merge."""
    encode = template.tokenizer.encode_continuation
    closing = "</url>" if "</url>" in template.tokenizer.whole_tokens else "</url"  # > merges with a next source's <
    opening, spellings = encode("<url>"), {text: encode(f"<url>{text}{closing}") for text in candidates}
    shared = min(common_prefix(np.array(opening), np.array(ids)) for ids in (opening, *spellings.values()))
    return Trie({text: ids[shared:] for text, ids in spellings.items()}), len(opening) - shared


class Beam(NamedTuple):
    score: float  # the log-probability of its tokens
    prompt: int
    node: Node
    parent: int = 0  # the row that it grew from
    token: int = 0


def rank(
    engine: Engine, prompts: list[list[int]], trie: Trie, context: int, keep: int = RANKED
) -> list[dict[str, float]]:
    """The likeliest candidates after each prompt, best first, with their log-probabilities.

    One that would pass the context's end is left out."""
    length = min(max(map(len, prompts)) + trie.depth, context)
    decoder = engine.decoder(engine.model, engine.device, len(prompts) * trie.beams, length)
    found: list[list[tuple[float, str]]] = [[] for _ in prompts]
    beams, logits = [Beam(0.0, prompt, trie.root) for prompt in range(len(prompts))], decoder.start(prompts)
    while True:
        moves = [(row, token) for row, beam in enumerate(beams) for token in beam.node.children]
        gains = logits.float().log_softmax(1)[tuple(decoder.send(np.array(moves)).T)]
        engine.agree_on(gains)
        if gains.isnan().any():
            raise NotFinite(NOT_FINITE)
        grown: list[list[Beam]] = [[] for _ in prompts]
        for (row, token), gain in zip(moves, gains.tolist(), strict=True):
            old = beams[row]
            new = Beam(old.score + gain, old.prompt, old.node.children[token], row, token)
            found[new.prompt] += [(new.score, candidate) for candidate in new.node.complete]
            if new.node.children and len(decoder.sequences[row]) + 1 < context:
                grown[new.prompt].append(new)
        found = [heapq.nlargest(keep, complete) for complete in found]
        beams = [
            beam
            for rivals, complete in zip(grown, found, strict=True)
            for beam in heapq.nlargest(trie.beams, rivals, key=lambda beam: beam.score)
            if len(complete) < keep or beam.score > complete[-1][0]  # a score only falls
        ]
        if not beams:
            return [{candidate: score for score, candidate in complete} for complete in found]
        decoder.keep([beam.parent for beam in beams])
        logits = decoder.step([beam.token for beam in beams])
