"""One value of a row, as the text or the list that an example needs, or else an error that says why not."""

import ast
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from util import UserError

MAX_ROW_CHARACTERS = 16_000_000
MAX_WHITE_SPACE = 500_000  # a longer run overflows the stack of tiktoken's pattern


@dataclass
class Formatted:
    """A spreadsheet's number or date, which its author sees as other text than is stored: 50% for 0.5."""

    value: Any

    def __str__(self) -> str:
        return str(self.value)


class Written(float):
    """A JSON number that remembers its spelling, so that as text 1.50 stays 1.50."""

    def __init__(self, text: str) -> None:
        self.text = text


JSON = json.JSONDecoder(parse_float=Written)
QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
ARRAY_CALL = re.compile(rf"({QUOTED})|array\(|,\s*dtype=\w+\)")
BEFORE_NEXT_ITEM = re.compile(rf"""({QUOTED}|[}}\]])(\s+(?=['"{{\[]))?""")
ANSWERS_AS_TEXT = re.compile(r"""\[['"].*['"]\]$|{.*['"]answer_start['"]:.*}$""", re.DOTALL)


def is_blank(value: Any) -> bool:
    return value is None or value == "" or value == [] or value != value  # only NaN differs from itself


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        if len(value) > MAX_ROW_CHARACTERS:
            raise UserError(f"{name} is longer than the {MAX_ROW_CHARACTERS:,} characters that a row may hold")
        if len(value) > MAX_WHITE_SPACE and max(map(len, re.findall(r"\s{100,}", value)), default=0) > MAX_WHITE_SPACE:
            raise UserError(f"{name} has more than {MAX_WHITE_SPACE:,} white-space characters in a row; remove them")
        try:
            return value if value.isascii() else value.encode().decode()
        except UnicodeEncodeError as error:
            raise UserError(f"{name} holds half a character, {value[error.start]!r}; remove it") from error
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | Decimal):
        return str(value).lower()  # true and false, as JSON writes them
    if isinstance(value, float):
        return value.text if isinstance(value, Written) else f"{value:.15g}"  # as a spreadsheet shows it: 7 for 7.0
    if isinstance(value, Formatted):
        raise UserError(f"{name} is a formatted number or date, stored as {value.value}; save the sheet as CSV")
    raise UserError(f"{name} must be text, not the {type(value).__name__} {str(value)[:60]}")


def as_texts(value: Any, name: str) -> list[str]:
    texts = [as_text(part, name) for part in (value if isinstance(value, list) else [value])]
    return [text for text in texts if text.strip()]


def as_answers(value: Any, name: str) -> list[str]:
    """Every right answer. An object, or a list of objects or lists, is one answer: its JSON."""
    if isinstance(value, str) and name.lower() == "answers" and ANSWERS_AS_TEXT.match(value):  # in a table's cell
        with suppress(UserError):
            value = as_nested(value, name, dict | list)
    if not isinstance(value, dict | list):
        return as_texts(value, name)
    parts = value if isinstance(value, list) else [value]
    if all(
        isinstance(part, dict) and "text" in part and ("answer_start" in part or name == "answers") for part in parts
    ):
        return [text for part in parts for text in as_texts(part["text"], name)]  # SQuAD's spans
    if any(isinstance(part, dict | list) for part in parts):
        return [as_text(json.dumps(value, ensure_ascii=False, default=str), name)]
    return as_texts(value, name)


def as_switch(value: Any) -> bool | None:
    """True or false, however a file spells it. None for any other value."""
    return {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}.get(str(value).lower())


def as_python(text: str) -> str:
    """A list as NumPy prints it, with no commas or inside array(), as Python would. Quoted text stays as it is."""
    text = ARRAY_CALL.sub(lambda found: found[1] or "", text)
    return BEFORE_NEXT_ITEM.sub(lambda found: found[1] + ("," if found[2] else ""), text)


def as_nested(value: Any, name: str, kind: Any) -> Any:
    """A list or an object. A table's cell holds one as JSON, or printed, if pandas or `datasets` wrote the table."""
    if isinstance(value, str):
        try:
            value = JSON.decode(value)
        except (ValueError, RecursionError) as error:
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                value = json.loads(json.dumps(ast.literal_eval(as_python(value))))
            if isinstance(value, str):
                raise UserError(f"{name} is not valid JSON ({error})") from error
    if not isinstance(value, kind):
        raise UserError(f"{name} must be {'a list' if kind is list else 'an object'}, not {str(value)[:60]}")
    return value
