"""A row with the model's answer in it, in a form that can be joined back to its file, or trained on as it is."""

import json
import math
from contextlib import suppress
from typing import Any

from corpus.examples import Example, parse_row
from corpus.labels import last_user_text
from corpus.shapes import RANKS, USUAL_ANSWERS, Shape, clean_name, find_shape
from pretrained.template import Message, user_message
from util import UserError

OLD_ANSWER = {*USUAL_ANSWERS, *RANKS["solution"][0], *RANKS["reasoning"][0]}
VERDICTS = {name for names in RANKS["wanted"] for name in names}


def unanswered(example: Example) -> list[Message]:
    messages = example.messages if example.document is None else [user_message(example.document)]
    return messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages


def named(part: str, row: dict[str, Any]) -> list[str]:
    return [name for name in row if clean_name(name) in RANKS[part][0]]


def as_reference(name: str, row: dict[str, Any]) -> str:
    name = f"reference_{name}"
    return as_reference(name, row) if name in row else name


def own_fields(row: dict[str, Any], shape: Shape) -> dict[str, Any]:
    """The row's own answer, and any verdict on it, are renamed: training must not take them for the model's."""
    fields = {}
    for name, value in row.items():
        is_verdict = clean_name(name) in VERDICTS and str(value).lower() in ("true", "false")
        is_old = is_verdict or clean_name(name) in OLD_ANSWER or name in shape.get("answer", ())
        is_nan = isinstance(value, float) and math.isnan(value)
        fields[as_reference(name, row) if is_old else name] = None if is_nan else value
    return json.loads(json.dumps(fields, default=str))  # a table's dates and decimals become text


def is_read_as(row: dict[str, Any], conversation: list[Message]) -> bool:
    with suppress(UserError):
        return parse_row(row | {"answer": "?"}, (), need_answers=True).messages[:-1] == conversation
    return False


def answered_row(example: Example, columns: tuple[str, ...], answer: dict[str, Any]) -> dict[str, Any]:
    """The row's fields, `prompt` and `answer`. Where those would be read as another conversation, `messages` too."""
    if example.row.keys() == {"prompt"} and example.row["prompt"] == last_user_text(example.messages):
        return example.row | answer  # a line of text, to which --columns does not apply
    shape, conversation = find_shape(tuple(example.row), columns, False), unanswered(example)
    row = own_fields(example.row, shape)
    if "chat" in shape and len(conversation) < len(example.messages):
        row.setdefault("reference_answer", example.messages[-1]["content"])
    row.setdefault("prompt", last_user_text(conversation))
    if not is_read_as(row, conversation):
        # Reading puts a history before the messages again, so they must not hold it.
        without_history = example.row | dict.fromkeys(named("history", row))
        row[next(iter(named("chat", row)), "messages")] = unanswered(parse_row(without_history, columns, False))
    return row | answer
