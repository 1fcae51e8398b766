"""Reads a row's fields by the part that each holds, and finds the messages among them."""

from typing import Any

from corpus.choices import choices_to_add
from corpus.messages import as_content, as_messages, from_transcript, holds_messages
from corpus.shapes import Shape, clean_name, name_of
from corpus.values import as_answers, as_text, as_texts, is_blank
from pretrained.template import Message, user_message
from util import UserError


class Fields:
    """A row's values by part. It remembers which keys were read, so that the others can be reported."""

    def __init__(self, row: dict[str, Any], shape: Shape) -> None:
        self.row, self.shape = row, shape
        self.read: set[str] = set()

    def peek(self, part: str) -> Any:
        keys = self.shape.get(part, ())
        value = self.row[keys[0]] if keys else None
        is_passages = part in ("input", "system") and isinstance(value, list) and all(type(p) is str for p in value)
        if len(keys) > 1 or is_passages:  # several keys come from --columns instruction=subject+body
            return "\n\n".join(text for key in keys for text in as_texts(self.row[key], key))
        return value

    def take(self, part: str) -> tuple[Any, str]:
        """The value and its column's name."""
        keys = self.shape.get(part, ())
        self.read.update(keys)
        return self.peek(part), keys[0] if keys else part

    def text(self, part: str) -> str:
        value, name = self.take(part)
        is_several = isinstance(value, list) and len(value) > 1 and (type(value[0]) is str or holds_messages(value))
        return as_text(value, name) if is_several else as_content(value, name)  # as_text refuses a list

    def has(self, part: str) -> bool:
        return part in self.shape and not is_blank(self.peek(part)) and self.peek(part) != "[]"

    def unread(self) -> list[str]:
        return [key for key, value in self.row.items() if key and key not in self.read and not is_blank(value)]


def opening_messages(fields: Fields) -> list[Message]:
    """The chat or the prompt: all but an answer that has a column of its own."""
    if "chat" in fields.shape:
        masked = [clean_name(speaker) for speaker in fields.text("mask").split(",") if speaker]
        return as_messages(*fields.take("chat"), masked) if fields.has("chat") else []
    part = "prompt" if "prompt" in fields.shape else "input"
    if holds_messages(fields.peek(part)):  # TRL's form, in which only the completion is trained
        messages = as_messages(*fields.take(part), [])
        # An input that spells out a finished chat is a text to sum up or to grade.
        if not (part == "input" and isinstance(fields.peek(part), str) and messages[-1]["role"] == "assistant"):
            return [message | {"weight": 0} for message in messages]
    prompt, input = fields.text("prompt"), fields.text("input")
    if fields.has("choices") and (listed := choices_to_add(fields.peek("choices"), f"{prompt}\n{input}")):
        fields.take("choices")
        input = f"{input}\n\n{listed}" if input.strip() else listed
    return [user_message(prompt, input)]


def answer_messages(fields: Fields, messages: list[Message]) -> list[Message]:
    """The answer, if it is written as messages. Text that spells messages counts only where messages are expected."""
    value, column = fields.peek("answer"), name_of(fields.shape, "answer")
    if column == "chosen" and not fields.shape.keys() & {"chat", "prompt", "input"}:
        value = from_transcript(value)
    follows_turns = "chat" in fields.shape or column == "chosen" or "weight" in messages[0]
    if not (holds_messages(value) and (follows_turns or not isinstance(value, str))):
        return []
    reply = as_messages(value, fields.take("answer")[1], [])
    return reply if follows_turns or column == "completion" or reply[0]["role"] == "assistant" else []


def with_reply(messages: list[Message], reply: list[Message], fields: Fields) -> list[Message]:
    """A reply may repeat the prompt, or a part of it."""
    if reply[0]["role"] == "assistant":
        return messages + reply
    repeated = {message["content"] for message in reply}
    others = [message for message in messages if message["content"].strip() and message["content"] not in repeated]
    if others and "chat" not in fields.shape and "weight" not in others[0]:
        # A prompt that is text and is not repeated as it stands gives way, and is reported as unused.
        fields.read -= {*fields.shape.get("prompt", ()), *fields.shape.get("input", ())}
        return reply
    return others + reply


def gold_of_chat(fields: Fields, messages: list[Message]) -> list[str]:
    """The chat ends in an answer, and a column holds another. That one is for scoring, if it is the short form."""
    answers, last = as_answers(*fields.take("answer")), messages[-1]["content"]
    if not (any(answer.strip() in last for answer in answers) or "solution" in map(clean_name, fields.row)):
        chat, column = name_of(fields.shape, "chat") or name_of(fields.shape, "prompt"), name_of(fields.shape, "answer")
        raise UserError(f"{chat} or {column} could hold the answer; choose, as in --columns messages={chat}")
    return answers
