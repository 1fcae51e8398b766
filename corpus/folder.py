"""A prepared folder: what its meta.json records, how it is read, and whether it is still what is asked for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from config import DataOptions
from corpus.chunks import SCHEMA
from corpus.sources import Source, stamps_of
from corpus.split import PreparedSplit
from data import column
from pretrained.template import Template, template_of_options
from pretrained.tokenizer import Tokenizer
from util import UserError, read_json

FORMAT_VERSION = 1


def settings_of(options: DataOptions) -> dict[str, Any]:
    """The options that shape the tokens, beside the tokenizer, template and context length."""
    return {"columns": list(options.columns), "truncate": options.truncate, "train_on_prompt": options.train_on_prompt}


def describe(source: Source, template: Template, options: DataOptions, context_length: int) -> dict[str, Any]:
    """What a folder is made from. Call it before the files are read, so that an edit meanwhile is noticed."""
    return {
        "format_version": FORMAT_VERSION,
        "source": [str(path.absolute()) for path in source.train],
        "val_source": [str(path.absolute()) for path in source.val],
        "archives": [str(path.absolute()) for path in source.archives],
        "stamps": stamps_of(source.train + source.val + source.archives),
        "tokenizer": template.tokenizer.name,
        "tokenizer_fingerprint": template.tokenizer.fingerprint,
        "template": template.name,
        "template_option": options.template,
        "template_source": template.source,
        "context_length": context_length,
        **settings_of(options),
    }


def source_files(meta: dict[str, Any]) -> list[Path]:
    return [Path(path) for path in meta["source"] + meta["val_source"] + meta.get("archives", [])]


def changed_file(meta: dict[str, Any]) -> Path | None:
    """A source file that was written after the folder was. One that is gone does not count."""
    stamped = zip(source_files(meta), meta["stamps"], strict=True)
    return next((path for path, stamp in stamped if path.is_file() and stamps_of([path]) != [stamp]), None)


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

    def template(self, tokenizer: Tokenizer) -> Template:
        return Template(tokenizer, self.meta["template"], self.meta["template_source"])

    def difference(self, options: DataOptions, tokenizer: Tokenizer) -> str | None:
        """How it differs from what is asked for. An option that was not given takes the folder's value."""
        meta = self.meta
        if meta["tokenizer_fingerprint"] != tokenizer.fingerprint:
            return (
                f"for another tokenizer ({meta['tokenizer']}) or other add_tokens than this model's ({tokenizer.name})"
            )
        own = self.template(tokenizer)
        asked = template_of_options(tokenizer, options) if options.template else own.with_settings(options)
        if asked.body != own.body:
            return f"with another template ({own.name}) than {asked.name}"
        for name in ("system", "enable_thinking"):
            is_asked = getattr(options, name) is not None or name in asked.settings
            if is_asked and asked.settings.get(name) != own.settings.get(name):
                return f"with another --{name}"
        for name, value in settings_of(options).items():
            if value and value != meta[name]:
                return f"with {name}={meta[name]}"
        return None


def read_folder(folder: Path, name: str) -> Prepared:
    meta = read_meta(folder)
    return Prepared(name, meta, read_split(folder, "train", meta), read_split(folder, "val", meta))
