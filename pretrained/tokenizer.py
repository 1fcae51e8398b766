"""A model's tokenizer.json, as text to ids and back. GPT-2's is run by tiktoken, any other by tokenizers."""

import copy
import hashlib
import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from pretrained.encoders import (
    Encoder,
    splits_before_spaces,
    tiktoken_encoder,
    tokenizers_encoder,
    without_leading_space,
)
from pretrained.hub import find_file
from pretrained.records import ARCHITECTURES
from pretrained.rope import context_length
from util import UserError, read_json

# A Unicode noncharacter. Put inside a control token that a user typed, it hides the token until the text is encoded.
MARK = "\ufdd0"
THINK, THINK_END = "<think>", "</think>"  # part of an answer, so never hidden
TOKEN_NAMES = ("bos_token", "eos_token", "pad_token", "unk_token")


def with_mark(token: re.Match) -> str:
    return token[0][0] + MARK + token[0][1:]


class Tokenizer:
    def __init__(self, name: str, path: Path, add_tokens: tuple[str, ...]) -> None:
        self.name = name
        self.spec: dict[str, Any] = read_json(path) | {"truncation": None, "padding": None}
        if "vocab" not in self.spec.get("model", {}):
            raise UserError(f"{path} holds no vocabulary; name another --tokenizer")
        self.config = read_json(find_file(name, "special_tokens_map.json"))
        self.config |= read_json(find_file(name, "tokenizer_config.json"))
        self.added_ids: list[int] = []
        if add_tokens:
            known = self.backend.get_vocab_size()
            words = [token for token in add_tokens if self.backend.token_to_id(token) is None]
            self.backend.add_tokens([tokenizers.AddedToken(word, normalized=False) for word in words])
            self.added_ids = list(range(known, self.backend.get_vocab_size()))
            self.spec = json.loads(self.backend.to_str())
        added = self.spec["added_tokens"]
        self.whole_tokens: dict[str, int] = {token["content"]: token["id"] for token in added}
        self.vocab_size: int = max([len(self.spec["model"]["vocab"]), *(token["id"] + 1 for token in added)])
        self.named = self.named_tokens()
        self.spaces_every_piece = '"prepend_scheme": "first"' not in json.dumps(self.spec["pre_tokenizer"])
        self.find_controls()

    def find_controls(self) -> None:
        """Control tokens give a conversation its structure, so only a template may write them."""
        added = self.spec["added_tokens"]
        controls = [token for token in added if token["special"] or token["content"] in self.named.values()]
        self.controls = {token["content"]: token["id"] for token in controls}
        patterns = [
            r"\s*" * token["lstrip"] + re.escape(token["content"]) + r"\s*" * token["rstrip"]
            for token in sorted(controls, key=lambda token: -len(token["content"]))
        ]
        self.first_letters = {MARK, *(token[0] for token in self.controls)}
        self.control = re.compile(f"({'|'.join(patterns)})")
        self.to_hide = re.compile(
            "|".join([MARK, *(re.escape(token) for token in self.controls if token not in (THINK, THINK_END))])
        )

    def with_controls(self, tokens: list[str]) -> "Tokenizer":
        """The same vocabulary, in which these added tokens are control tokens too."""
        if not (new := set(tokens) - {*self.controls, THINK, THINK_END}):
            return self
        other = copy.copy(self)
        for built in ("backend", "encode", "encode_continuation"):
            vars(other).pop(built, None)
        added = [token | {"special": True} if token["content"] in new else token for token in self.spec["added_tokens"]]
        other.spec = self.spec | {"added_tokens": added}
        other.find_controls()
        return other

    def named_tokens(self) -> dict[str, str]:
        """bos_token, eos_token and so on. GPT-2's files name none, and it has one token for them all."""
        given = {name: self.config.get(name) for name in TOKEN_NAMES}
        named = {name: token["content"] if isinstance(token, dict) else token for name, token in given.items() if token}
        if "eos_token" not in named:
            named = dict.fromkeys(("bos_token", "eos_token"), "<|endoftext|>") | named
        if named["eos_token"] not in self.whole_tokens:
            raise UserError(f"{self.name} has no end token; name one as eos_token in its tokenizer_config.json")
        return named

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(json.dumps(self.spec))

    @cached_property
    def is_gpt2(self) -> bool:
        model, splitter = self.spec["model"], self.spec["pre_tokenizer"] or {}
        return (
            self.whole_tokens == {"<|endoftext|>": 50256}
            and (len(model["vocab"]), model["vocab"].get("Ġgazed")) == (50257, 50255)
            and (splitter.get("type"), splitter.get("add_prefix_space")) == ("ByteLevel", False)
            and not self.spec["normalizer"]
        )

    @cached_property
    def splits_before_spaces(self) -> bool:
        return splits_before_spaces(self.spec)

    @cached_property
    def encode(self) -> Encoder:
        """Text to ids. A control token in the text stays text."""
        return tiktoken_encoder(self.spec["model"]["vocab"]) if self.is_gpt2 else tokenizers_encoder(self.spec)

    @cached_property
    def encode_continuation(self) -> Encoder:
        """The same for a text that follows another, and so must not gain a leading space."""
        steps = {step: without_leading_space(self.spec[step]) for step in ("normalizer", "pre_tokenizer")}
        return self.encode if self.spec | steps == self.spec else tokenizers_encoder(self.spec | steps)

    def spells_a_control(self, text: str) -> bool:
        for letter in self.first_letters:  # most texts hold no <, which is far quicker to see than with the pattern
            if letter in text:
                return bool(self.to_hide.search(text))
        return False

    def hide_controls(self, value: Any) -> Any:
        """Marks the control tokens in a user's text, however nested, so that encode_rendered leaves them as text."""
        if isinstance(value, str):
            return self.to_hide.sub(with_mark, value) if self.spells_a_control(value) else value
        if isinstance(value, dict):
            return {self.hide_controls(key): self.hide_controls(part) for key, part in value.items()}
        return [self.hide_controls(part) for part in value] if isinstance(value, list) else value

    def encode_rendered(self, text: str, continues: bool = False) -> list[int]:
        """A template's output to ids: its control tokens become tokens, and the hidden ones text."""
        ids = []
        for index, piece in enumerate(self.control.split(text)):
            if index % 2:
                ids.append(self.whole_tokens[piece.strip() or piece])
            elif piece:
                opens = self.spaces_every_piece if index else not continues
                plain = re.sub(f"{MARK}(.)", r"\1", piece) if MARK in piece else piece
                ids += self.encode(plain) if opens else self.encode_continuation(plain)
        return ids

    def decode(self, ids: Any) -> str:
        return self.backend.decode([int(token) for token in ids], skip_special_tokens=False)

    @cached_property
    def bos(self) -> str:
        """What the model expects before any text: Llama's BOS, and nothing for GPT-2."""
        bos = self.named.get("bos_token", "")
        written = json.dumps({"SpecialToken": {"id": bos, "type_id": 0}}) in json.dumps(self.spec["post_processor"])
        return bos if written or self.config.get("add_bos_token") else ""

    @cached_property
    def chat_template(self) -> str | None:
        if path := find_file(self.name, "chat_template.jinja"):
            return path.read_text(encoding="utf-8")
        own = self.config.get("chat_template")
        return {entry["name"]: entry["template"] for entry in own}.get("default") if isinstance(own, list) else own

    @cached_property
    def stop_ids(self) -> list[int]:
        listed: Any = read_json(find_file(self.name, "generation_config.json")).get("eos_token_id")
        others = [id for id in (listed if isinstance(listed, list) else [listed]) if id in self.whole_tokens.values()]
        return [self.whole_tokens[self.named["eos_token"]], *others]

    @cached_property
    def context_length(self) -> int:
        """That of the tokenizer's model."""
        model = read_json(find_file(self.name, "config.json"))
        if model.get("model_type") in ARCHITECTURES:
            return context_length(model)
        stated = self.config.get("model_max_length")
        return int(stated) if stated and stated < 1e9 else 1024  # transformers writes 1e30 for "unknown"

    @cached_property
    def fingerprint(self) -> str:
        """Of what decides the ids, however the file is laid out, so that a saved copy has the same."""
        vocab, merges = self.spec["model"]["vocab"], self.spec["model"].get("merges", [])
        facts = [
            sorted(vocab, key=vocab.__getitem__) if isinstance(vocab, dict) else vocab,
            [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
            [self.spec["normalizer"], self.spec["pre_tokenizer"], self.whole_tokens, self.named["eos_token"]],
        ]
        text = json.dumps(facts, sort_keys=True).replace(', "use_regex": true', "")  # older files leave that unsaid
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def tokenizer_of(init: str) -> str:
    """Where a model's tokenizer is: with it, or with an adapter's base. A GPT-2 that has none takes gpt2's."""
    if init == "scratch" or Path(init).is_file():
        return "gpt2"
    if find_file(init, "tokenizer.json") or find_file(init, "vocab.json"):
        return init
    if base := read_json(find_file(init, "adapter_config.json")).get("base_model_name_or_path"):
        return tokenizer_of(base)
    return "gpt2" if read_json(find_file(init, "config.json")).get("model_type") == "gpt2" else init


def load_tokenizer(name: str, add_tokens: tuple[str, ...] = ()) -> Tokenizer:
    path = find_file(name, "tokenizer.json")
    if path is None:
        raise UserError(f"{name} has no tokenizer.json; name a model that has the same one with --tokenizer")
    return Tokenizer(name, path, add_tokens)
