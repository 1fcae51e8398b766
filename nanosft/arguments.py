"""A call's keywords -> a command line. Rows that are given in memory are stored in a file on the way."""

import datetime
import decimal
import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nanosft.process import Error


def store(text: str, kind: str, suffix: str) -> str:
    """The name is the content's hash, so that a repeated call finds its prepared tokens, and resumes its run."""
    content = text.encode(errors="backslashreplace")  # in JSON, half a character stays as its escape
    path = Path("finetune_data", f"{kind}-{hashlib.sha256(content).hexdigest()[:12]}{suffix}")
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}.partial")
        draft.write_bytes(content)
        draft.replace(path)
    return str(path)


def as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy's numbers and arrays
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | uuid.UUID | Path):
        return str(value)
    raise Error(f"a row holds the {type(value).__name__} {str(value)[:60]}; turn it into text, or drop its column")


def store_rows(rows: Iterable[Any]) -> str:
    lines = [json.dumps(row, ensure_ascii=False, default=as_json) + "\n" for row in rows]
    if not lines:
        raise Error("there are no rows; give at least one")
    return store("".join(lines), "rows", ".jsonl")


def is_data_frame(value: Any) -> bool:
    return hasattr(value, "convert_dtypes") and hasattr(value, "columns")


def is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def as_words(name: str, value: Any) -> list[str]:
    """The values to give to the flag `name`."""
    if is_data_frame(value):
        frame = value.convert_dtypes()  # a column of whole numbers with a gap holds floats, and 7 must not become 7.0
        return [store_rows(frame.astype(object).where(frame.notna(), None).to_dict("records"))]
    if isinstance(value, Mapping):
        if name not in ("columns", "candidates"):
            raise Error(f"{name} cannot be a dict; give rows as a list of dicts, or as a DataFrame")
        return [f"{key}={word}" for key, item in value.items() for word in as_words(name, item)]
    if not is_collection(value):
        return [os.fspath(value) if isinstance(value, os.PathLike) else str(value)]
    items = list(value)
    if name == "candidates":
        return [store("".join(f"{item}\n" for item in items), "candidates", ".txt")]
    if name == "prompts":
        return [store_rows({"prompt": item} if isinstance(item, str) else item for item in items)]
    if any(isinstance(item, Mapping) for item in items) or (name == "dataset" and not items):
        return [store_rows(items)]
    return [word for item in items for word in as_words(name, item)]


def command_line(files: tuple[Any, ...], options: dict[str, Any]) -> list[str]:
    words = [word for file in files for word in as_words("dataset", file)]
    for name, value in options.items():
        given = [] if value is None else as_words(name, value)
        words += [f"--{name}={word}" for word in given]  # with the =, a value may look like a flag or a config file
    return words
