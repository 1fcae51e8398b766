"""Plain text to ids, as a tokenizer.json defines it, by the fastest way that gives the same ids."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import tiktoken
import tokenizers

Encoder = Callable[[str], list[int]]

# GPT-2's own pattern looks ahead, to leave a run's last space to the next word, and that makes tiktoken twice as slow.
# This one gives the same words, once a text is cut before the last character of each run of three spaces or more.
GPT2_WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+$|\s"
SPACES = r"\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"  # Unicode's; Python's \s has four more
LONG_RUN = re.compile(f"[{SPACES}]" * 3)
BEFORE_LAST_SPACE = re.compile(f"(?<=[{SPACES}]{{2}})(?=[{SPACES}][^{SPACES}])")
SPACE_AFTER_A_WORD = re.compile(r" (?<=\S )")
CACHED_WORDS, FIRST_WORDS, LONGEST_WORD = 200_000, 10_000, 100
# Llama 3's and Qwen's pattern for words, which differ in how many digits make one.
LLAMA3_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
LLAMA3_WORDS += r"|\s*[\r\n]+|\s+(?!\S)|\s+"


def without_leading_space(step: Any) -> Any:
    """A normalizer or pre-tokenizer, less the space that SentencePiece-style vocabularies put before a text."""
    if isinstance(step, list):
        return [without_leading_space(part) for part in step]
    if not isinstance(step, dict):
        return step
    if step.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    changes = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: changes.get(key, without_leading_space(value)) for key, value in step.items()}


def tokenizers_encoder(spec: dict[str, Any]) -> Encoder:
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    backend.encode_special_tokens = True  # that is, as text

    def encode(text: str) -> list[int]:
        return backend.encode(text, add_special_tokens=False).ids

    return WordCache(encode).encode if splits_before_spaces(spec) else encode


class WordCache(dict[str, list[int]]):
    """Encodes each word once, for a vocabulary in which no token runs from a word into the space after it."""

    def __init__(self, encode_text: Encoder) -> None:
        self.encode_text = encode_text
        self.encode_first = lru_cache(FIRST_WORDS)(encode_text)  # with no space before it: "assistant\n", or "The"

    def __missing__(self, word: str) -> list[int]:
        ids = self.encode_text(" " + word)
        if len(word) <= LONGEST_WORD and len(self) < CACHED_WORDS:
            self[word] = ids
        return ids

    def encode(self, text: str) -> list[int]:
        first, *words = SPACE_AFTER_A_WORD.split(text)
        ids = self.encode_first(first).copy() if len(first) <= LONGEST_WORD else self.encode_text(first)
        for word in words:
            ids += self[word]
        return ids


def byte_ranks(vocab: dict[str, int]) -> dict[bytes, int]:
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]  # the other bytes are written as U+0100 onwards
    to_byte = dict(enumerate((byte for byte in range(256) if byte not in visible), start=256))
    return {token.translate(to_byte).encode("latin-1"): rank for token, rank in vocab.items() if rank < 50256}


def tiktoken_encoder(vocab: dict[str, int]) -> Encoder:
    """From the model's own vocabulary, since tiktoken.get_encoding downloads from a host that many networks block."""
    ranks = byte_ranks(vocab)
    encode = tiktoken.Encoding("gpt2", pat_str=GPT2_WORDS, mergeable_ranks=ranks, special_tokens={}).encode_ordinary

    def encode_in_parts(text: str) -> list[int]:
        if not LONG_RUN.search(text):
            return encode(text)
        return [token for part in BEFORE_LAST_SPACE.split(text) for token in encode(part)]

    return encode_in_parts


def splits_before_spaces(spec: dict[str, Any]) -> bool:
    """Whether no token runs from a word into the space after it, so that a text can be encoded in parts."""
    splitter = spec["pre_tokenizer"] or {}
    steps = splitter.get("pretokenizers", [splitter])
    known = [{"Regex": LLAMA3_WORDS}, {"Regex": LLAMA3_WORDS.replace("{1,3}", "")}]
    word_steps = [
        step
        for step in steps
        if (step.get("type") == "ByteLevel" and step.get("use_regex", True))
        or (step.get("pattern") in known and step["behavior"] == "Isolated")
    ]
    return (
        bool(word_steps)
        and all(step in word_steps or step["type"] in ("Digits", "ByteLevel") for step in steps)
        and not any(step.get("add_prefix_space") for step in steps)
        and spec["normalizer"] in (None, {"type": "NFC"})
        and not any(" " in token["content"] or token["lstrip"] or token["rstrip"] for token in spec["added_tokens"])
    )
