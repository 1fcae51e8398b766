"""Turns a row of any shape into one form: a conversation, or a document."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from config import DataOptions
from corpus.messages import as_content, as_messages, as_system, holds_messages
from corpus.rows import lines_of, open_text, read_rows
from corpus.shapes import (
    NESTED_ROWS,
    USUAL_ANSWERS,
    Shape,
    clean_name,
    find_shape,
    known_names,
    name_of,
    plain_shape,
)
from corpus.sources import find_source
from corpus.tables import Rows
from corpus.values import as_answers, as_nested, as_switch, as_text, as_texts, is_blank
from pretrained.template import Message, user_message
from util import UserError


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


class Fields:
    """A row's values by part. It remembers which keys were read, so that the others can be reported."""

    def __init__(self, row: dict[str, Any], shape: Shape) -> None:
        self.row, self.shape = row, shape
        self.read: set[str] = set()

    def peek(self, part: str) -> Any:
        keys = self.shape.get(part, ())
        if len(keys) > 1:  # --columns instruction=subject+body
            return "\n\n".join(text for key in keys for text in as_texts(self.row[key], key))
        return self.row[keys[0]] if keys else None

    def take(self, part: str) -> tuple[Any, str]:
        """The value and its column's name."""
        keys = self.shape.get(part, (part,))
        self.read.update(self.shape.get(part, ()))
        return self.peek(part), keys[0]

    def text(self, part: str) -> str:
        return as_content(*self.take(part)) if part in self.shape else ""

    def has(self, part: str) -> bool:
        return part in self.shape and not is_blank(self.peek(part))

    def unread(self) -> list[str]:
        return [key for key, value in self.row.items() if key and key not in self.read and not is_blank(value)]


def opening_messages(fields: Fields) -> list[Message]:
    """The chat or the prompt: all but an answer that has a column of its own."""
    if "chat" in fields.shape:
        masked = [clean_name(speaker) for speaker in fields.text("mask").split(",") if speaker]
        return as_messages(*fields.take("chat"), masked) if fields.has("chat") else []
    if holds_messages(fields.peek("prompt")):  # TRL's form, in which only the completion is trained
        return [message | {"weight": 0} for message in as_messages(*fields.take("prompt"), [])]
    return [user_message(fields.text("prompt"), fields.text("input"))]


def add_answer(example: Example, fields: Fields, need_answers: bool) -> None:
    shape, messages = fields.shape, example.messages
    column = name_of(shape, "answer")
    follows_turns = "chat" in shape or column == "chosen" or "weight" in messages[0]
    follows_turns |= column == "completion" and isinstance(fields.peek("answer"), list)
    if follows_turns and holds_messages(fields.peek("answer")):
        reply = as_messages(*fields.take("answer"), [])
        messages[:] = messages + reply if reply[0]["role"] == "assistant" else reply  # it may repeat the prompt
    elif "chat" not in shape or fields.has("answer"):
        if messages and messages[-1]["role"] == "assistant":
            chat = name_of(shape, "chat") or name_of(shape, "prompt")
            raise UserError(f"{chat} or {column} could hold the answer; choose, as in --columns messages={chat}")
        example.answers = as_answers(*fields.take("answer"))
        if example.is_completion:
            example.was_closed = any(answer.endswith("<|endoftext|>") for answer in example.answers[:1])
            example.answers = [answer.removesuffix("<|endoftext|>") for answer in example.answers]
        trained = as_answers(*fields.take("solution")) if "solution" in shape else example.answers
        if len(trained) > 1 and len(set(trained)) > 1:
            example.notes.append("list several answers, of which only the first is trained")
        if trained or need_answers:
            messages.append({"role": "assistant", "content": trained[0] if trained else ""})
        example.answers = example.answers or trained
        if column and column not in USUAL_ANSWERS and "solution" not in shape:
            example.answer_column = shape["answer"][0]
        return
    example.answers = [messages[-1]["content"]] if messages and messages[-1]["role"] == "assistant" else []


def add_context(example: Example, fields: Fields) -> None:
    """The earlier turns, the system message and the tools."""
    messages, history = example.messages, fields.peek("history")
    if isinstance(history, list) or (isinstance(history, str) and history.startswith(("[[", "[{", "[(", "[]"))):
        start = 1 if messages and messages[0]["role"] == "system" else 0
        messages[start:start] = as_messages(*fields.take("history"), [])
    if fields.has("system") and messages:
        system = as_system(fields.peek("system"))
        if messages[0]["role"] != "system" and system.strip():
            messages.insert(0, {"role": "system", "content": system})
        if messages[0]["content"] == system:
            fields.take("system")
    if fields.has("tools"):
        example.tools = as_nested(*fields.take("tools"), list) or None
        if example.tools and name_of(fields.shape, "chat") == "conversations":  # ShareGPT leaves out the wrapper
            tools = [as_nested(tool, "a tool", dict) for tool in example.tools]
            example.tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def why_unwanted(fields: Fields) -> str:
    if fields.has("media"):
        column = name_of(fields.shape, "media")
        raise UserError(
            f"only text can be trained, and this row has {column}; to use its text alone: --columns {column}="
        )
    if (verdict := str(fields.peek("wanted")).lower()) in ("true", "false"):  # a number could be a class
        _, column = fields.take("wanted")
        return f"{column} false" if verdict == "false" else ""
    if (weight := as_switch(fields.peek("weight"))) is not None:
        _, column = fields.take("weight")
        return "" if weight else f"{column} 0"
    return ""


def plain_example(row: dict[str, Any]) -> Example | None:
    """A short way for the commonest row, a prompt and an answer as text."""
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
    if name_of(shape, "answer") == "completion" or any(pair.startswith("completion=") for pair in columns):
        is_text = isinstance(fields.peek("prompt"), str) and "weight" not in example.messages[0]
        example.is_completion = is_text and (name_of(shape, "prompt") == "prompt" or "prompt=" in " ".join(columns))
    add_answer(example, fields, need_answers)
    add_context(example, fields)
    example.unwanted = why_unwanted(fields)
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


def is_an_example(row: dict[str, Any], columns: tuple[str, ...]) -> bool:
    try:
        return bool(find_shape(tuple(row), columns, need_answers=True))
    except UserError:
        return False


def unnested(place: str, row: Any, columns: tuple[str, ...]) -> Rows:
    """A row that is not an example itself may hold a list of them, each of which also gets the outer fields."""
    key = next((key for key in NESTED_ROWS if isinstance(row, dict) and isinstance(row.get(key), list)), None)
    if key and not is_an_example(row, columns):
        outer = {name: value for name, value in row.items() if name != key}
        for number, item in enumerate(row[key], 1):
            yield from unnested(f"{place}, {key} {number}", outer | item if isinstance(item, dict) else item, columns)
    elif row != {}:
        yield place, row


def rows_in(files: list[Path], columns: tuple[str, ...]) -> Rows:
    for path in files:
        name = str(path)
        for place, row in read_rows(path, known_names(columns)):
            if isinstance(row, dict) and row and row.keys().isdisjoint(NESTED_ROWS):  # nearly all, so decided quickly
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
