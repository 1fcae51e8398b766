"""Opens datasets as memory-mapped tokens and labels. A raw file is prepared on the way, and cached."""

import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from config import DataOptions
from corpus.folder import Prepared, changed_file, describe, read_folder, read_meta, settings_of, source_files
from corpus.report import summary, why_no_validation
from corpus.sources import DATA_FOLDER, Source, find_source, is_prepared, lock_on, named_set
from corpus.split import PreparedSplit, digest, join
from corpus.write import DEFAULT_VAL_SIZE, label_splits, read_splits, template_for, write_folder
from pretrained.template import Template, own_template, template_of_options
from pretrained.tokenizer import Tokenizer
from util import UserError, say

CACHE_VERSION = 3  # raise it when the same file and options would give other tokens, or another split


def this_launch() -> str:
    """The same on all of a host's ranks, and never the same twice."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return str(time.time_ns())
    import psutil

    return f"{os.getppid()} {psutil.Process(os.getppid()).create_time()}"


def open_cached(source: Source, options: DataOptions, tokenizer: Tokenizer, context_length: int) -> Prepared:
    files = [[str(path.absolute()) for path in split] for split in source.splits().values()]
    templates = options.template, own_template(tokenizer), template_of_options(tokenizer, options).source
    asked = settings_of(options), options.val_size, options.dataset_config, context_length, source.is_named
    key = digest(CACHE_VERSION, files, tokenizer.fingerprint, templates, asked)
    folder = DATA_FOLDER / "cache" / f"{source.name}-{key}"
    # A user's own code can read any file, so what it made is good for one launch only.
    finished = folder / ("finished" if source.train else digest(this_launch()))
    with lock_on(folder):
        if not finished.exists() or changed_file(read_meta(folder)):
            settings = template_for(source, options, tokenizer), options, context_length
            chunks = label_splits(read_splits(source, *settings), *settings)
            write_folder(folder, chunks, source, describe(source, *settings), options)
            finished.touch()
        return read_folder(folder, source.name)


def open_folder(folder: Path, options: DataOptions, tokenizer: Tokenizer, context_length: int) -> Prepared:
    data = read_folder(folder, folder.resolve().name)
    if how := data.difference(options, tokenizer):
        raise UserError(f"{folder} was prepared {how}; prepare it again, or give its source file as --dataset")
    if changed := changed_file(data.meta):
        say(f"{changed} has changed since {folder} was prepared, which still holds the old rows; prepare it again")
    lengths = np.concatenate([data.train.lengths, data.val.lengths])
    if too_long := int((lengths > context_length).sum()):
        if options.context_length is None or options.truncate or data.train.lengths.min() > context_length:
            raise UserError(
                f"{folder} has {too_long:,} examples longer than the context of {context_length} tokens (up to "
                f"{lengths.max()}); prepare it again with --context_length {context_length}"
            )
        data.meta["kept"] -= too_long
        data.meta["left_out"]["too long"] = data.meta["left_out"].get("too long", 0) + too_long
        data.train, data.val = (split.where(split.lengths <= context_length) for split in (data.train, data.val))
    return data


def holds_out_enough(data: Prepared, val_size: int | None) -> bool:
    return (val_size or 0) <= data.meta.get("held_out", len(data.val))


def prepared_alpaca(options: DataOptions, tokenizer: Tokenizer, context_length: int) -> Prepared | None:
    """What prepare_alpaca.py last wrote, if that is what is asked for and its source has not changed since."""
    if not is_prepared(DATA_FOLDER / "alpaca"):
        return None
    data = read_folder(DATA_FOLDER / "alpaca", "alpaca")
    meta = data.meta
    if meta["template_option"] is None and options.template is None:  # neither names one, so the model's applies
        options = replace(options, template=template_for(Source("alpaca", []), options, tokenizer).name)
    suits = (
        not data.difference(options, tokenizer)
        and holds_out_enough(data, options.val_size)
        and options.context_length in (None, meta["context_length"])
        and meta["context_length"] <= context_length
        and not changed_file(meta)
    )
    if not suits and (gone := [path for path in source_files(meta) if not path.is_file()]):
        raise UserError(f"alpaca must be prepared again, but {gone[0]} is gone; run prepare_alpaca.py on a copy")
    return data if suits else None


def open_one(
    dataset: str, options: DataOptions, tokenizer: Tokenizer, context_length: int, whole: bool = False
) -> tuple[Prepared, PreparedSplit]:
    """The dataset, and its validation split. With `whole`, a plain file holds nothing out, and is all that split."""
    if is_prepared(dataset):
        data = open_folder(Path(dataset), options, tokenizer, context_length)
    elif named_set(dataset) == "alpaca" and (alpaca := prepared_alpaca(options, tokenizer, context_length)):
        data = alpaca
    elif (source := find_source(dataset)).is_named or source.val:
        # score.py uses such a set's usual validation split, so a smaller val_size must not give that to training.
        data = open_cached(source, replace(options, val_size=None), tokenizer, context_length)
        if not (source.val or holds_out_enough(data, options.val_size)):
            data = open_cached(source, options, tokenizer, context_length)
    elif whole and source.train:
        data = open_cached(source, replace(options, val_size=0), tokenizer, context_length)
        return data, data.train
    else:
        data = open_cached(source, options, tokenizer, context_length)
    return data, data.val


def open_held_back(
    dataset: str, options: DataOptions, tokenizer: Tokenizer, context_length: int
) -> tuple[Prepared, PreparedSplit]:
    """The part of a dataset that is there to be measured on: all of a file, else the validation split."""
    data, split = open_one(dataset, replace(options, val_size=None), tokenizer, context_length, whole=True)
    if not len(split):
        raise UserError(f"{dataset} has no validation example of {context_length} tokens or fewer; give a file of them")
    say(summary(data))
    return data, split


@dataclass
class Datasets:
    train: PreparedSplit
    val: dict[str, PreparedSplit]
    template: Template
    context_length: int


def open_mixture(options: DataOptions, tokenizer: Tokenizer, context_length: int) -> tuple[list[Prepared], DataOptions]:
    """The training sets, and the options with which further sets get the same template."""
    sets = [open_one(dataset, options, tokenizer, context_length)[0] for dataset in options.dataset]
    # A model is saved with one template, so plain completions take that of the sets that they are mixed with.
    leader = min(sets, key=lambda data: data.meta["template"] == "plain").meta
    if options.template is None and leader["template"] != "file":
        options = replace(options, template=leader["template"])
    for index, dataset in enumerate(options.dataset):
        if sets[index].meta["template_source"] != leader["template_source"]:
            sets[index] = open_one(dataset, options, tokenizer, context_length)[0]
        say(summary(sets[index]))
    return sets, options


def validation_sets(
    found: list[tuple[Prepared, PreparedSplit]], train: PreparedSplit, options: DataOptions
) -> dict[str, PreparedSplit]:
    val: dict[str, PreparedSplit] = {}
    for number, (data, split) in enumerate(found, 1):
        if options.val_dataset or len(found) > 1:
            is_trained = np.isin(split.groups(), train.groups())
            if is_trained.any():
                fate = "" if options.val_dataset else ", and are dropped"
                say(f"{data.name}: {is_trained.sum():,} validation examples ask what a training example asks{fate}")
            split = split if options.val_dataset else split.where(~is_trained)
        was_given = options.val_dataset or data.meta.get("val_given")
        most = options.val_size or (len(split) if was_given else DEFAULT_VAL_SIZE)
        if most < len(split):
            say(f"{data.name}: validating on the first {most:,} of {len(split):,} examples; --val_size sets how many")
        if len(split):
            val[f"{data.name}_{number}" if data.name in val else data.name] = split.first(most)
        else:
            say(why_no_validation(data))
    return val


def open_datasets(options: DataOptions, tokenizer: Tokenizer, context_length: int) -> Datasets:
    """The training mixture and the validation sets, of which it says what is used. Every rank may call this at once."""
    training = replace(options, val_size=0) if options.val_dataset else options
    sets, alike = open_mixture(training, tokenizer, context_length)
    if options.val_size == 0:
        found = []
    elif options.val_dataset:
        found = [open_held_back(dataset, alike, tokenizer, context_length) for dataset in options.val_dataset]
    else:
        found = [(data, data.val) for data in sets]
    train, template = join([data.train for data in sets]), sets[0].template(tokenizer)
    for data in sets + [data for data, _ in found]:
        if data.meta["template_source"] != template.source:
            raise UserError(
                f"{data.name} has another template than the other sets; give the --template and --system to use"
            )
    return Datasets(train, validation_sets(found, train, options), template, context_length)


def open_for_scoring(options: DataOptions, tokenizer: Tokenizer, context_length: int) -> tuple[PreparedSplit, Template]:
    """Every usable row of a file, in order, or the validation split of a prepared folder or named set."""
    options = replace(options, template=options.template or own_template(tokenizer))  # a folder must match it
    found = [open_held_back(dataset, options, tokenizer, context_length) for dataset in options.dataset]
    template = found[0][0].template(tokenizer)
    say(f"Scoring in the template {template.name}.")
    return join([split for _, split in found]).first(options.val_size or None), template
