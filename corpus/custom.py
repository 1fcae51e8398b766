"""Runs a user's own preprocessing, written as QEfficient defines it, and returns its tokens and labels."""

import importlib.util
import pkgutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from config import DataOptions
from corpus.examples import Tokens
from corpus.tables import Rows
from pretrained.template import Template
from pretrained.tokenizer_files import save_tokenizer
from util import NO_LABEL, UserError, read_json

ROOT = Path(__file__).parent.parent


def read_config(path: Path) -> SimpleNamespace:
    if path.suffix.lower() in (".yaml", ".yml"):
        import yaml

        try:
            keys = {str(key): value for key, value in yaml.safe_load(path.read_bytes()).items()}
        except (yaml.YAMLError, AttributeError) as error:
            raise UserError(f"{path} must be YAML that holds keys and values ({error})") from error
    else:
        keys = read_json(path)
    if not keys.get("preproc_file"):
        raise UserError(f'{path} needs "preproc_file": "file.py:function"')
    return SimpleNamespace(**{"train_split": "train", "test_split": "validation", "collate_file": None} | keys)


def find_function(reference: str, beside: Path) -> tuple[Path, str]:
    """`reference` is "file.py:function". The file is looked for here, then beside the config that names it."""
    file, _, name = (reference, "", "") if reference.endswith(".py") else reference.rpartition(":")
    path = Path(file) if Path(file).is_file() else beside / file
    if not (path.is_file() and path.suffix == ".py"):
        raise UserError(f"{reference} names no Python file; dataset_config must give one as file.py:function")
    return path, name


@contextmanager
def users_imports(folders: list[str]) -> Iterator[None]:
    """Meanwhile `import util` finds the user's own util.py, and not ours."""
    ours, theirs = ({module.name for module in pkgutil.iter_modules(where)} for where in ([str(ROOT)], folders))

    def take_out() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in ours & theirs}

    modules, path = take_out(), sys.path.copy()
    sys.path[:0] = folders
    try:
        yield
    finally:
        take_out()
        sys.modules.update(modules)
        sys.path[:] = path


def load_function(path: Path, name: str) -> Callable:
    spec = importlib.util.spec_from_file_location(f"user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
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


def without_padding(item: Any, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    if "input_ids" not in item or "labels" not in item:
        raise UserError("it needs input_ids and labels, from preproc_file or collate_file")
    ids, labels = (np.asarray(item[name]).reshape(-1) for name in ("input_ids", "labels"))
    real = np.asarray(item.get("attention_mask", np.ones_like(ids))).reshape(-1) != 0
    if not len(ids) == len(labels) == len(real):
        raise UserError("input_ids, attention_mask and labels must be equally long")
    ids, labels = ids[real], labels[real]
    if any(((tokens < 0) | (tokens >= vocab_size)).any() for tokens in (ids, labels[labels != NO_LABEL])):
        raise UserError(f"it holds an id outside the vocabulary of {vocab_size:,}; new tokens need --add_tokens")
    return ids.astype(np.int32), labels.astype(np.int32)


def run_with_length(preprocess: Callable, given: int | None, limit: int) -> Any:
    """QEfficient passes None unless the user gave a length, and code written for it may pad to any that it gets."""
    try:
        items = preprocess(given)
    except TypeError:
        if given:
            raise
        return preprocess(limit)  # code that needs a number
    each = (items[index] for index in range(len(items)))
    if (
        given
        and len(items)
        and all(isinstance(item, Mapping) and len(item.get("input_ids", ())) > given for item in each)
    ):
        return preprocess(None)  # it padded the prompt and the answer each to the whole length
    return items


def custom_rows(split: str, template: Template, options: DataOptions, context_length: int) -> Rows:
    """`split` is train_split or test_split, the key under which the config gives the split's name."""
    if not options.dataset_config:
        raise UserError("custom_dataset needs --dataset_config, a JSON or YAML file that names your preproc_file")
    config, beside = read_config(Path(options.dataset_config)), Path(options.dataset_config).parent
    split, tokenizer = getattr(config, split), transformers_tokenizer(template)
    file, name = find_function(config.preproc_file, beside)
    collate_file, collate_name = find_function(config.collate_file or config.preproc_file, beside)
    rows = []
    with users_imports([str(path.parent.absolute()) for path in (file, collate_file)]):
        function = load_function(file, name or "get_custom_dataset")
        items = run_with_length(partial(function, config, tokenizer, split), options.context_length, context_length)
        collate = config.collate_file and load_function(collate_file, collate_name or "get_data_collator")(tokenizer)
        for index in range(len(items)):
            try:  # each is collated alone, so that batches can still be packed
                item = collate([items[index]]) if collate else items[index]
                rows.append(without_padding(item, template.tokenizer.vocab_size))
            except UserError as error:
                raise UserError(f"{config.preproc_file}, {split} example {index}: {error}") from error
    for index, (ids, labels) in enumerate(rows):
        yield f"{split} example {index}", Tokens(ids.tolist(), labels.tolist())
