"""Recognises a row's shape from its columns, and turns every shape into one form: a conversation."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

from config import DataOptions
from corpus.rows import JSON, MAX_ROW_CHARACTERS, Formatted, Written, clean_name, lines_of, open_text, read_rows
from corpus.sources import find_source
from pretrained.template import Message, user_message
from util import UserError

MAX_WHITE_SPACE = 500_000  # a longer run overflows the stack of tiktoken's pattern
# The parts of an example, and the column names that give each.
PARTS = {
    "prompt": ("instruction", "question", "prompt"),
    "input": ("input", "context"),
    "answer": ("output", "response", "answer", "answers", "target", "completion"),
    "chat": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "source": ("source", "sources"),
    "text": ("text",),
    "tools": ("tools", "functions"),
    "mask": ("mask",),
}
PART_OF = {name: part for part, names in PARTS.items() for name in names}
DOCUMENT_COLUMNS = {"text", "", "id", "url", "title", "source", "meta", "metadata", "date", "timestamp"}
ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
ROLES |= {"assistant": "assistant", "gpt": "assistant", "bot": "assistant", "model": "assistant", "tool": "tool"}


@dataclass
class Example:
    messages: list[Message]  # an assistant's message with "weight": 0 is not trained
    answers: list[str] = field(default_factory=list)  # every right last answer, without citations
    sources: list[str] = field(default_factory=list)
    tools: list | None = None
    document: str | None = None  # in place of messages
    is_completion: bool = False  # of a prompt that brings its own formatting, and so wants no template
    row: dict[str, Any] = field(default_factory=dict, compare=False)  # the file's own fields, from read_examples


@lru_cache
def renamings(columns: tuple[str, ...]) -> dict[str, str]:
    """--columns, as {our name: the file's}."""
    pairs = [pair.partition("=") for pair in columns]
    if not all(equals and clean_name(ours) in PART_OF for ours, equals, _ in pairs):
        raise UserError(
            f"columns must look like instruction=Q,output=A, with one of {', '.join(PART_OF)} before each ="
        )
    return {clean_name(ours): clean_name(theirs) for ours, _, theirs in pairs}


@lru_cache
def find_shape(keys: tuple[str, ...], columns: tuple[str, ...], need_answers: bool) -> dict[str, str]:
    """Which of a row's keys holds each part. The key of a prompt's completion is also given under "completion"."""
    renamed, found = renamings(columns), [(clean_name(key), key) for key in keys]
    listed = f"the columns are {', '.join(repr(key[:40]) for key in keys[:20])}"
    if absent := set(renamed.values()) - {"", *dict(found)}:
        raise UserError(f"--columns names {min(absent)!r}, but {listed}")
    asked = {PART_OF[ours] for ours in renamed}
    pairs = [(ours, dict(found)[theirs]) for ours, theirs in renamed.items() if theirs]
    pairs += [
        (name, key)
        for name, key in found
        if name in PART_OF and PART_OF[name] not in asked and name not in renamed.values()
    ]
    shape = {PART_OF[name]: key for name, key in pairs}
    if "text" in shape and ("text" in asked or (not asked and dict(found).keys() <= DOCUMENT_COLUMNS)):
        return {"text": shape["text"]}
    if "chat" in shape and ("chat" in asked or "answer" not in shape):
        # Beside a chat, `source` nearly always names the collection that it came from, and is nothing to cite.
        return {part: shape[part] for part in ("chat", "system", "tools", "mask", *asked & {"source"}) if part in shape}
    for name, key in pairs:
        part = "answer" if PART_OF[name] == "chat" and "answer" not in asked else PART_OF[name]
        if key != shape[part]:
            raise UserError(
                f"{listed}, so {key} or {shape[part]} could hold the {part}; choose, as in --columns {name}={key}"
            )
    has_prompt = "prompt" in shape or "input" in shape
    if not has_prompt or (need_answers and "answer" not in shape):
        raise UserError(
            f"no {'answer' if has_prompt else 'prompt'} found: {listed}. Add it, or name yours as in "
            "--columns instruction=Q,output=A (for documents, text=T)"
        )
    shape = {part: key for part, key in shape.items() if part not in ("chat", "text", "mask")}
    return shape | {name: key for name, key in pairs if name == "completion" and "prompt" in dict(pairs)}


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


def as_nested(value: Any, name: str, kind: type) -> Any:
    """A list or an object, which a table's cell and a tool call's arguments hold as JSON text."""
    try:
        value = JSON.decode(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is not valid JSON ({error})") from error
    if not isinstance(value, kind):
        raise UserError(f"{name} must be a {kind.__name__}, not {str(value)[:60]}")
    return value


def as_tool_call(call: Any) -> dict[str, Any]:
    function = as_nested(as_nested(call, "a tool call", dict).get("function", call), "a tool call's function", dict)
    arguments = as_nested(function.get("arguments") or {}, "a tool call's arguments", dict)  # as templates expect
    return {"type": "function", **call, "function": function | {"arguments": arguments}}


def as_message(turn: Any, masked: list[str]) -> Message:
    turn = {clean_name(key): value for key, value in as_nested(turn, "a message", dict).items() if value is not None}
    speaker = clean_name(turn.pop("role", turn.pop("from", "")))
    if speaker not in ROLES:
        raise UserError(f"a message's role must be one of {', '.join(ROLES)}, not {speaker!r}")
    if not turn.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise UserError(f"a message from {speaker} has no content")
    content = turn.pop("content", turn.pop("value", ""))
    if isinstance(content, list):
        content = "".join(
            as_text(part.get("text", part) if isinstance(part, dict) else part, "content") for part in content
        )
    message = turn | {"role": ROLES[speaker], "content": as_text(content, "content")}
    if calls := message.pop("tool_calls", None) or ("function_call" in turn and [turn["function_call"]]):
        message["tool_calls"] = [as_tool_call(call) for call in as_nested(calls, "tool_calls", list)]
    if turn.get("weight", 1) not in (0, 1, "0", "1"):
        raise UserError(f"weight must be 0 or 1, not {turn['weight']}")
    if masked and speaker not in masked and message["role"] == "user":
        raise UserError(f"mask leaves {speaker} to be trained, but only an assistant's turns can be; swap the speakers")
    return message | {"weight": 0} if speaker in masked or turn.get("weight") == "0" else message


def to_example(place: str, row: Any, columns: tuple[str, ...], need_answers: bool = True) -> Example:
    try:
        return parse_row(row, columns, need_answers)
    except UserError as error:
        raise UserError(f"{place}: {error}") from error


def parse_row(row: Any, columns: tuple[str, ...], need_answers: bool) -> Example:
    if not isinstance(row, dict):
        raise UserError(f"a row must be an object with named fields, not {str(row)[:60]}")
    shape = find_shape(tuple(row), columns, need_answers)

    def text(part: str) -> str:
        return as_text(row[shape[part]], shape[part]) if part in shape else ""

    if "text" in shape:
        return Example([], document=text("text"))
    if "chat" in shape:
        masked = [clean_name(speaker) for speaker in text("mask").split(",") if speaker]
        messages = [as_message(turn, masked) for turn in as_nested(row[shape["chat"]], shape["chat"], list)]
        answers = [messages[-1]["content"]] if messages and messages[-1]["role"] == "assistant" else []
    else:
        messages = [user_message(text("prompt"), text("input"))]
        answers = as_texts(row[shape["answer"]], shape["answer"]) if "answer" in shape else []
        if "completion" in shape:
            answers = [answer.removesuffix("<|endoftext|>") for answer in answers]
        if answers or need_answers:
            messages.append({"role": "assistant", "content": answers[0] if answers else ""})
    if text("system").strip() and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": text("system")})
    sources = (
        [source.strip() for source in as_texts(row[shape["source"]], shape["source"])] if "source" in shape else []
    )
    if sources and answers and answers[0].strip():
        messages[-1]["content"] += "".join(f"<url>{source}</url>" for source in sources)
    tools = as_nested(row[shape["tools"]], "tools", list) if "tools" in shape and row[shape["tools"]] else None
    return Example(messages, answers, sources, tools, is_completion="completion" in shape)


def rows_in(files: list[Path], columns: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    names = {*PART_OF, *renamings(columns).values()} - {""}
    for path in files:
        for place, row in read_rows(path, names):
            if row != {}:
                yield f"{path}, {place}", row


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
