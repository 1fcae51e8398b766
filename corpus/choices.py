"""The choices of a multiple-choice question, which must be in its prompt for the answer to mean anything."""

import re
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from corpus.values import as_nested, as_text
from util import UserError


def as_choices(value: Any) -> dict[str, str]:
    """Each choice by its label, from a list, an object, or ARC's two lists. Empty for any other value."""
    with suppress(UserError, TypeError, ValueError):
        value = as_nested(value, "choices", dict | list)
        if isinstance(value, list):
            value = dict(zip(ascii_uppercase[: len(value)], value, strict=True))
        elif value.keys() == {"label", "text"}:
            value = dict(zip(value["label"], value["text"], strict=True))
        elif any(len(label) > 1 for label in value):  # such as a request's options
            return {}
        return {label: as_text(choice, "choices") for label, choice in value.items()}
    return {}


def choices_to_add(value: Any, prompt: str) -> str:
    """One choice a line. Empty if the prompt lists them already."""
    choices = as_choices(value)
    if all(choice in prompt for choice in choices.values()) and re.search(r"\b[Bb2][.):]|\n- ", prompt):
        return ""
    return "\n".join(f"{label}. {choice}" for label, choice in choices.items())


def with_label_for_position(answer: Any, value: Any) -> Any:
    """MMLU's answer is a position among the choices, counted from 0."""
    choices = as_choices(value)
    if not str(answer).isdecimal() or str(answer) in choices or (isinstance(value, list) and answer in value):
        return answer
    is_choice, is_position = str(answer) in choices.values(), int(answer) < len(choices)
    if is_choice and is_position and isinstance(value, str):  # a table does not tell the number 1 from the text
        raise UserError(f"the answer {answer} could be a choice or a position among them; give the choice's letter")
    if not (is_choice or is_position):
        raise UserError(f"the answer {answer} is not a position among its choices; count from 0, or give the letter")
    return list(choices)[int(answer)] if is_position else answer
