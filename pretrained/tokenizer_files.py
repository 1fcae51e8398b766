"""The small files that go with a model: its tokenizer, template, stop tokens and sampling defaults."""

import json
from pathlib import Path
from typing import Any

from pretrained.hub import find_file
from pretrained.template import Template
from util import read_json

# Other programs read these in place of tokenizer.json. llama.cpp needs SentencePiece's tokenizer.model.
TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json")
MODEL_FILES = ("generation_config.json", "LICENSE", "LICENSE.txt", "NOTICE")
REWRITTEN_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
# Of the base's settings, those that name code, files or a template that a saved model does not have.
STALE_SETTINGS = """auto_map chat_template name_or_path processor_class special_tokens_map_file tokenizer_file
    vocab_file merges_file _from_model_config transformers_version"""


def fetch_small_files(model: str) -> dict[str, bytes]:
    """Those that a saved model carries over. They are held in memory, since the base may be gone by then."""
    paths = {name: find_file(model, name) for name in (*REWRITTEN_FILES, *TOKENIZER_FILES, *MODEL_FILES)}
    read_json(paths["generation_config.json"])  # a damaged one is reported now, and not after training
    return {name: path.read_bytes() for name, path in paths.items() if path and name not in REWRITTEN_FILES}


def without_stale(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in STALE_SETTINGS.split()}


def tokenizer_config(template: Template, context_length: int, is_sentencepiece: bool) -> dict[str, Any]:
    tokenizer = template.tokenizer
    added = {token["id"]: token.copy() for token in tokenizer.spec["added_tokens"]}
    for token in added.values():
        del token["id"]
    config = without_stale(tokenizer.config) | {"pad_token": tokenizer.named["eos_token"]} | tokenizer.named
    config |= {
        "tokenizer_class": "PreTrainedTokenizerFast",  # a model's own class would rebuild the tokenizer its own way
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": context_length,
        "clean_up_tokenization_spaces": False,
        "add_bos_token": bool(tokenizer.bos),
        "add_eos_token": False,
        "added_tokens_decoder": added,
        "trained_template": template.name,
    }
    if is_sentencepiece and tokenizer.bos:  # llama.cpp asks this whether text after a control token gains a space
        config["add_prefix_space"] = tokenizer.encode_rendered(tokenizer.bos + "a")[1:] == tokenizer.encode("a")
    return config


def save_tokenizer(
    template: Template, folder: Path, small_files: dict[str, bytes] | None = None, context_length: int | None = None
) -> None:
    """Writes what other programs need to prompt the model as it was trained, and to stop, over the base's files."""
    tokenizer, files = template.tokenizer, dict(small_files or {})
    config = tokenizer_config(template, context_length or tokenizer.context_length, "tokenizer.model" in files)
    generation = without_stale(json.loads(files.get("generation_config.json", "{}")))
    generation["eos_token_id"] = template.stop_ids
    if generation.get("pad_token_id") is None:
        generation["pad_token_id"] = tokenizer.whole_tokens.get(config["pad_token"])
    texts = {
        "tokenizer.json": json.dumps(tokenizer.spec, ensure_ascii=False),
        "tokenizer_config.json": json.dumps(config, indent=2),
        "generation_config.json": json.dumps(generation, indent=2),
        "chat_template.jinja": template.source,
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in (files | {name: text.encode() for name, text in texts.items()}).items():
        (folder / name).write_bytes(content)
