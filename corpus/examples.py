"""Turns a row of any shape into one form: a conversation, or a document."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from config import DataOptions
from corpus.choices import with_label_for_position
from corpus.fields import Fields, answer_messages, gold_of_chat, opening_messages, with_reply
from corpus.messages import as_messages, as_system, holds_messages
from corpus.nested import is_flat, rows_of_whole, unnested
from corpus.parts import as_tools
from corpus.rows import lines_of, open_text, read_rows
from corpus.shapes import USUAL_ANSWERS, find_shape, known_names, name_of, plain_shape, renamings
from corpus.sources import find_source
from corpus.tables import Rows
from corpus.values import as_answers, as_switch, as_text, as_texts, is_blank
from pretrained.template import Message, user_message
from util import UserError

LIST_AS_TEXT = re.compile(r"\[\s*([\[{(\]]|array\()")  # a history in a table's cell, and not prose


class Tokens(NamedTuple):
    """A row that a user's own code has tokenised."""

    input_ids: list[int]
    labels: list[int]


@dataclass
class Example:
    messages: list[Message]  # an assistant's message with "weight": 0 is not trained
    answers: list[str] = field(default_factory=list)  # every right last answer, without citations
    sources: list[str] = field(default_factory=list)
    tools: list | None = None
    document: str | None = None  # in place of messages
    tokens: Tokens | None = None  # in place of messages
    is_completion: bool = False  # of a prompt that may bring its own formatting
    was_closed: bool = field(default=False, compare=False)  # a completion's <|endoftext|> has been taken off
    unwanted: str = ""  # why the file says not to train on this row
    # For the report and for error messages:
    place: str = field(default="", compare=False)
    unused: list[str] = field(default_factory=list, compare=False)  # the fields whose values are not used
    notes: list[str] = field(default_factory=list, compare=False)  # each completes "3 rows ..."
    answer_column: str = field(default="", compare=False)  # if its name is not a usual one
    row: dict[str, Any] = field(default_factory=dict, compare=False)  # the file's own fields, from read_examples


def add_text_answer(example: Example, fields: Fields, need_answers: bool) -> None:
    value, column = fields.take("answer")
    if fields.read & set(fields.shape.get("choices", ())):
        value = with_label_for_position(value, fields.peek("choices"))
    answers = as_answers(value, column)
    if example.is_completion:
        example.was_closed = any(answer.endswith("<|endoftext|>") for answer in answers[:1])
        answers = [answer.removesuffix("<|endoftext|>") for answer in answers]
    trained = answers
    if "solution" in fields.shape:
        trained = as_answers(*fields.take("solution"))
    elif "answer" in fields.shape and name_of(fields.shape, "answer") not in USUAL_ANSWERS:
        example.answer_column = column
    if len(set(trained)) > 1:
        example.notes.append("list several answers, of which only the first is trained")
    if trained or need_answers:
        example.messages.append({"role": "assistant", "content": trained[0] if trained else ""})
    example.answers = answers or trained


def add_answer(example: Example, fields: Fields, need_answers: bool) -> None:
    if reply := answer_messages(fields, example.messages):
        example.messages = with_reply(example.messages, reply, fields)
    messages = example.messages
    is_answered = bool(messages) and messages[-1]["role"] == "assistant"
    if reply or ("chat" in fields.shape and not fields.has("answer")):
        example.answers = [messages[-1]["content"]] if is_answered else []
    elif is_answered:
        example.answers = gold_of_chat(fields, messages)
    else:
        add_text_answer(example, fields, need_answers)


def add_context(example: Example, fields: Fields) -> None:
    """The earlier turns, the system message and the tools."""
    messages, history = example.messages, fields.peek("history")
    if isinstance(history, list) or (isinstance(history, str) and LIST_AS_TEXT.match(history)):
        start = 1 if messages and messages[0]["role"] == "system" else 0
        messages[start:start] = as_messages(*fields.take("history"), [])
    if fields.has("system") and messages:
        system = as_system(fields.peek("system"))
        if messages[0]["role"] != "system" and system.strip():
            messages.insert(0, {"role": "system", "content": system})
        if messages[0]["content"] == system:
            fields.take("system")
    if fields.has("tools"):
        example.tools = as_tools(*fields.take("tools"), name_of(fields.shape, "chat") == "conversations") or None


def why_unwanted(fields: Fields, columns: tuple[str, ...]) -> str:
    if fields.has("media"):
        column = name_of(fields.shape, "media")
        raise UserError(
            f"only text can be trained, and this row has {column}; to use its text alone: --columns {column}="
        )
    verdict = str(fields.peek("wanted")).lower()
    may_be_class = name_of(fields.shape, "wanted") == "label" and "kto_tag" not in renamings(columns)
    if verdict in ("true", "false") or (verdict in ("0", "1") and not may_be_class):
        _, column = fields.take("wanted")
        return "" if as_switch(verdict) else f"{column} false"
    if (weight := as_switch(fields.peek("weight"))) is not None:
        _, column = fields.take("weight")
        return "" if weight else f"{column} 0"
    return ""


def plain_example(row: dict[str, Any]) -> Example | None:
    """For speed, the commonest row skips the general steps: a prompt and an answer, both text."""
    if not (keys := plain_shape(tuple(row))):
        return None
    prompt, input, answer = row[keys[0]], row[keys[1]] if keys[1] else "", row[keys[2]]
    if not (type(prompt) is type(input) is type(answer) is str and answer.strip()) or holds_messages(prompt):
        return None
    request = user_message(as_text(prompt, keys[0]), as_text(input, keys[1]))
    messages = [request, {"role": "assistant", "content": as_text(answer, keys[2])}]
    return Example(messages, [answer], unused=[key for key in keys[3] if key and not is_blank(row[key])])


def parse_row(row: Any, columns: tuple[str, ...], need_answers: bool) -> Example:
    if isinstance(row, Tokens):
        return Example([], tokens=row)
    if not isinstance(row, dict):
        raise UserError(f"a row must be an object with named fields, not {str(row)[:60]}")
    if not columns and (example := plain_example(row)):
        return example
    shape = find_shape(tuple(row), columns, need_answers)
    if "chat" in shape and "answer" in shape and is_blank(row[shape["chat"][0]]):  # a table that mixes two shapes
        shape = find_shape(tuple(key for key in row if key not in shape["chat"]), columns, need_answers)
    fields = Fields(row, shape)
    if "text" in shape:
        return Example([], document=fields.text("text"), unused=fields.unread())
    example = Example(opening_messages(fields))
    names = {*renamings(columns), name_of(shape, "prompt"), name_of(shape, "answer")}
    is_text = isinstance(fields.peek("prompt"), str) and "weight" not in example.messages[0]
    example.is_completion = is_text and {"prompt", "completion"} <= names
    add_answer(example, fields, need_answers)
    add_context(example, fields)
    example.unwanted = why_unwanted(fields, columns)
    example.sources = [source.strip() for source in as_texts(*fields.take("source"))]
    if example.answers and example.answers[0].strip():
        last = example.messages[-1]
        last["content"] += "".join(f"<url>{source}</url>" for source in example.sources)
        if (reasoning := fields.text("reasoning")).strip():
            last["reasoning_content"] = reasoning
    example.unused = fields.unread()
    return example


def to_example(place: str, row: Any, columns: tuple[str, ...], need_answers: bool = True) -> Example:
    try:
        example = parse_row(row, columns, need_answers)
    except UserError as error:
        raise UserError(f"{place}: {error}") from error
    example.place = place
    return example


def rows_in(files: list[Path], columns: tuple[str, ...]) -> Rows:
    for path in files:
        name, rows = str(path), read_rows(path, known_names(columns))
        top = list(islice(rows, 2))
        if len(top) == 1:
            top = list(rows_of_whole(*top[0], columns))
        for place, row in chain(top, rows):
            if is_flat(row):
                yield f"{name}, {place}", row
            else:
                yield from unnested(f"{name}, {place}", row, columns)


def read_examples(source: str, options: DataOptions, need_answers: bool = True) -> Iterator[Example]:
    """The rows of a file or named set. Without need_answers a row may be a prompt alone, as may a line of a .txt."""
    files = find_source(source).train
    if not need_answers and source.lower().endswith(".txt"):
        with open_text(files[0]) as file:
            prompts = filter(None, map(str.strip, lines_of(file, files[0])))
            yield from (Example([user_message(prompt)], row={"prompt": prompt}) for prompt in prompts)
        return
    for place, row in rows_in(files, options.columns):
        yield replace(to_example(place, row, options.columns, need_answers), row=row)
