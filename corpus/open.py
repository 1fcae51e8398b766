"""Opens datasets as memory-mapped tokens and labels. A raw file is prepared on the way, and cached."""

import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock

from config import DataOptions
from corpus.sources import DATA_FOLDER, Source, find_source, is_prepared, last_alpaca, named_set
from corpus.split import PreparedSplit, digest, join
from corpus.write import (
    DEFAULT_VAL_SIZE,
    FORMAT_VERSION,
    SCHEMA,
    settings_of,
    stamps_of,
    template_for,
    write_folder,
)
from data import column
from pretrained.template import Template, template_for_instructions, template_of_options
from pretrained.text_files import ENCODINGS
from pretrained.tokenizer import Tokenizer
from util import UserError, read_json, say


def read_meta(folder: Path) -> dict[str, Any]:
    meta = read_json(folder / "meta.json")
    if not isinstance(meta.get("format_version"), int):
        raise UserError(f"{folder} was not written by prepare_alpaca.py; give a prepared folder or a file of examples")
    if meta["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{folder} has format version {meta['format_version']}, and this nanoSFT reads up to {FORMAT_VERSION}; "
            "upgrade nanoSFT, or prepare the data again into another folder"
        )
    return meta


def read_split(folder: Path, name: str, meta: dict[str, Any]) -> PreparedSplit:
    try:
        reader = pa.ipc.open_file(pa.memory_map(str(folder / f"{name}.arrow")))
        batches = [reader.get_batch(index) for index in range(reader.num_record_batches)]
        if reader.schema != SCHEMA or sum(map(len, batches)) != meta[name]["examples"]:
            raise ValueError("it does not match meta.json")
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{folder / name}.arrow is damaged ({error}); delete {folder} and prepare it again") from error
    places, done = np.empty((meta[name]["examples"], 4), np.int32), 0
    for index, batch in enumerate(batches):
        offsets, rows = column(batch, "input_ids", np.int32)[: len(batch) + 1], places[done : done + len(batch)]
        rows[:, 0], rows[:, 1], rows[:, 2], rows[:, 3] = index, np.arange(len(batch)), offsets[:-1], offsets[1:]
        done += len(batch)
    return PreparedSplit(batches, places, meta[name]["fingerprint"])


@dataclass
class Prepared:
    name: str
    meta: dict[str, Any]
    train: PreparedSplit
    val: PreparedSplit


def read_folder(folder: Path, name: str) -> Prepared:
    meta = read_meta(folder)
    return Prepared(name, meta, read_split(folder, "train", meta), read_split(folder, "val", meta))


def lock_on(folder: Path) -> FileLock:
    """Ranks that want the same folder queue here, and the first prepares it. The lock dies with its process."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(folder.with_name(f".{folder.name}.lock"))


def summary(meta: dict[str, Any]) -> str:
    parts = [f"kept {meta['kept']:,} examples"]
    for title, counts in (("left out", meta["left_out"]), ("shortened", meta["shortened"])):
        if counts:
            reasons = ", ".join(f"{reason}: {count:,}" for reason, count in counts.items())
            parts.append(f"{title} {sum(counts.values()):,} ({reasons})")
    return "; ".join(parts)


def this_launch() -> str:
    """The same on all of a host's ranks, and never the same twice."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return str(time.time_ns())
    import psutil

    return f"{os.getppid()} {psutil.Process(os.getppid()).create_time()}"


def open_cached(source: Source, options: DataOptions, tokenizer: Tokenizer, context_length: int) -> Prepared:
    files = [str(path.absolute()) for path in source.train + source.val]
    templates = options.template, template_of_options(tokenizer, options).source
    settings = settings_of(options), options.val_size, options.dataset_config, context_length
    key = digest(FORMAT_VERSION, files, tokenizer.fingerprint, templates, settings, ENCODINGS)
    folder = DATA_FOLDER / "cache" / f"{source.name}-{key}"
    # A user's own code can read any file, so what it made is good for one launch only.
    stamp = digest(stamps_of(source.train + source.val) if source.train else this_launch())
    with lock_on(folder):
        if not (folder / stamp).exists():
            write_folder(folder, source, template_for(source, options, tokenizer), options, context_length)
            (folder / stamp).touch()
        return read_folder(folder, source.name)


def difference(meta: dict[str, Any], options: DataOptions, tokenizer: Tokenizer) -> str | None:
    """How a prepared folder differs from what was asked for. An option that was not given takes the folder's value."""
    if meta["tokenizer_fingerprint"] != tokenizer.fingerprint:
        return f"for another tokenizer ({meta['tokenizer']}) or other add_tokens than this model's ({tokenizer.name})"
    if options.template and template_of_options(tokenizer, options).source != meta["template_source"]:
        return f"with another template ({meta['template']})"
    for name, value in settings_of(options).items():
        if value and value != meta[name]:
            return f"with {name}={meta[name]}"
    return None


def open_folder(folder: Path, options: DataOptions, tokenizer: Tokenizer, context_length: int) -> Prepared:
    data = read_folder(folder, folder.resolve().name)
    if how := difference(data.meta, options, tokenizer):
        raise UserError(f"{folder} was prepared {how}; prepare it again, or give its source file as --dataset")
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


def prepared_alpaca(options: DataOptions, tokenizer: Tokenizer, context_length: int) -> Prepared | None:
    """What prepare_alpaca.py last wrote, if that is what is asked for and its source has not changed since."""
    if not is_prepared(DATA_FOLDER / "alpaca"):
        return None
    data = read_folder(DATA_FOLDER / "alpaca", "alpaca")
    meta = data.meta
    if meta["template_option"] is None and options.template is None:  # then it is the model's to say
        options = replace(options, template=template_for_instructions(tokenizer))
    suits = (
        not difference(meta, options, tokenizer)
        and (options.val_size or 0) <= len(data.val)
        and options.context_length in (None, meta["context_length"])
        and meta["context_length"] <= context_length
    )
    files = [*last_alpaca(), *map(Path, meta["val_source"])]
    if all(path.is_file() for path in files):
        return data if suits and stamps_of(files) == meta["stamps"] else None
    if not suits:
        raise UserError(f"alpaca must be prepared again, but {files[0]} is gone; run prepare_alpaca.py on a copy")
    return data


def open_one(dataset: str, options: DataOptions, tokenizer: Tokenizer, context_length: int) -> Prepared:
    if is_prepared(dataset):
        return open_folder(Path(dataset), options, tokenizer, context_length)
    if named_set(dataset) == "alpaca" and (data := prepared_alpaca(options, tokenizer, context_length)):
        return data
    source = find_source(dataset)
    if source.train and (named_set(dataset) or source.val):
        # A named set is scored on its usual validation split, so a smaller val_size must not give that to training.
        data = open_cached(source, replace(options, val_size=None), tokenizer, context_length)
        if source.val or (options.val_size or 0) <= len(data.val):
            return data
    return open_cached(source, options, tokenizer, context_length)


def open_held_back(
    dataset: str, options: DataOptions, tokenizer: Tokenizer, context_length: int
) -> tuple[Prepared, PreparedSplit]:
    """The part of a dataset that is there to be measured on: all of a file, else the validation split."""
    has_split = is_prepared(dataset) or named_set(dataset) or find_source(dataset).val
    options, prepared_length = replace(options, val_size=None if has_split else 0), context_length
    if (
        named_set(dataset) not in (None, "custom")
        and context_length < tokenizer.context_length
        and not options.truncate
    ):
        # Holding out among the short examples alone would reach those that a longer context trained on.
        options, prepared_length = replace(options, context_length=None), tokenizer.context_length
    data = open_one(dataset, options, tokenizer, prepared_length)
    split = data.val if has_split else data.train
    fitting = split.where(split.lengths <= context_length)
    if not len(fitting):
        raise UserError(f"{dataset} has no validation example of {context_length} tokens or fewer; give a file of them")
    say(f"{data.name}: {summary(data.meta)}")
    if len(fitting) < len(split):
        say(f"{data.name}: {len(split) - len(fitting):,} validation examples are too long, and left out")
    return data, fitting


def template_of(data: Prepared, tokenizer: Tokenizer) -> Template:
    return Template(tokenizer, data.meta["template"], data.meta["template_source"])


@dataclass
class Datasets:
    train: PreparedSplit
    val: dict[str, PreparedSplit]
    template: Template


def open_datasets(options: DataOptions, tokenizer: Tokenizer, context_length: int) -> Datasets:
    """The training mixture and the validation sets. Every rank may call this at once."""
    training = replace(options, val_size=0) if options.val_dataset else options
    sets = [open_one(dataset, training, tokenizer, context_length) for dataset in options.dataset]
    # A model is saved with one template, so plain completions take that of the sets that they are mixed with.
    template = template_of(min(sets, key=lambda data: data.meta["template"] == "plain"), tokenizer)
    named = template.name if options.template is None and template.name != "file" else options.template
    for index, dataset in enumerate(options.dataset):
        if sets[index].meta["template_source"] != template.source:
            sets[index] = open_one(dataset, replace(training, template=named), tokenizer, context_length)
        say(f"{sets[index].name}: {summary(sets[index].meta)}")
    train, found = join([data.train for data in sets]), [(data, data.val) for data in sets]
    if options.val_dataset and options.val_size != 0:
        validation = replace(options, template=named)
        found = [open_held_back(dataset, validation, tokenizer, context_length) for dataset in options.val_dataset]
    elif len(sets) > 1:  # one set may train on a prompt that another held out
        found = [(data, split.where(~np.isin(split.groups(), train.groups()))) for data, split in found]
    for data in sets + [data for data, _ in found]:
        if data.meta["template_source"] != template.source:
            raise UserError(f"{data.name} has another template than the other sets; give the one to use as --template")
    val: dict[str, PreparedSplit] = {}
    for number, (data, split) in enumerate(found, 1):
        if len(split := split.first(DEFAULT_VAL_SIZE if options.val_size is None else options.val_size)):
            val[f"{data.name}_{number}" if data.name in val else data.name] = split
    return Datasets(train, val, template)


def open_for_scoring(options: DataOptions, tokenizer: Tokenizer, context_length: int) -> tuple[PreparedSplit, Template]:
    """Every usable row of a file, in order, or the validation split of a prepared folder or named set."""
    if options.template is None and not any(map(is_prepared, options.dataset)):
        options = replace(options, template=tokenizer.config.get("trained_template"))  # even for plain completions
    found = [open_held_back(dataset, options, tokenizer, context_length) for dataset in options.dataset]
    return join([split for _, split in found]).first(options.val_size or None), template_of(found[0][0], tokenizer)
