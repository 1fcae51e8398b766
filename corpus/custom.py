"""Runs a user's own preprocessing, written as QEfficient defines it, and returns its tokens and labels."""

import importlib.util
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from pretrained.template import Template
from pretrained.tokenizer_files import save_tokenizer
from util import NO_LABEL, UserError, read_json


def load_function(reference: str, default_name: str, beside: Path) -> Callable:
    """`reference` is "file.py:function". The file is looked for here, then beside the JSON that names it."""
    file, _, name = (reference, "", "") if reference.endswith(".py") else reference.rpartition(":")
    path = Path(file) if Path(file).is_file() else beside / file
    spec = importlib.util.spec_from_file_location(f"user_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise UserError(f"{reference} names no Python file; dataset_config must give one as file.py:function")
    sys.path.append(str(path.parent))  # for the files that it imports
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    name = name or default_name
    if not hasattr(module, name):
        raise UserError(f"{path} has no function {name}")
    return getattr(module, name)


def transformers_tokenizer(template: Template) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise UserError("custom_dataset needs transformers; run `pip install transformers`") from error
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(template, Path(folder))
        return AutoTokenizer.from_pretrained(folder)


def without_padding(item: Any, vocab_size: int) -> tuple[list[int], list[int]]:
    if "input_ids" not in item or "labels" not in item:
        raise UserError("it needs input_ids and labels, from preproc_file or collate_file")
    ids, labels = (np.asarray(item[name]).reshape(-1) for name in ("input_ids", "labels"))
    real = np.asarray(item.get("attention_mask", np.ones_like(ids))).reshape(-1) != 0
    if not len(ids) == len(labels) == len(real):
        raise UserError("input_ids, attention_mask and labels must be equally long")
    ids, labels = ids[real], labels[real]
    if any(((tokens < 0) | (tokens >= vocab_size)).any() for tokens in (ids, labels[labels != NO_LABEL])):
        raise UserError(f"it holds an id outside the vocabulary of {vocab_size:,}; new tokens need --add_tokens")
    return ids.astype(int).tolist(), labels.astype(int).tolist()


def custom_rows(
    config_file: str | None, split: str, template: Template, context_length: int
) -> Iterator[tuple[list[int], list[int]]]:
    """`split` is train_split or test_split, the key under which the JSON gives the split's name."""
    if not config_file:
        raise UserError("custom_dataset needs --dataset_config, a JSON file that names your preproc_file")
    keys = {"train_split": "train", "test_split": "validation", "collate_file": None} | read_json(Path(config_file))
    config, beside = SimpleNamespace(**keys), Path(config_file).parent
    if not keys.get("preproc_file"):
        raise UserError(f'{config_file} needs "preproc_file": "file.py:function"')
    tokenizer = transformers_tokenizer(template)
    items = load_function(config.preproc_file, "get_custom_dataset", beside)(
        config, tokenizer, keys[split], context_length
    )
    collate = config.collate_file and load_function(config.collate_file, "get_data_collator", beside)(tokenizer)
    for index in range(len(items)):
        try:  # each is collated alone, so that batches can still be packed
            yield without_padding(collate([items[index]]) if collate else items[index], template.tokenizer.vocab_size)
        except UserError as error:
            raise UserError(f"{config.preproc_file}, {keys[split]} example {index}: {error}") from error
