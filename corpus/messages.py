"""The turns of a chat, however a file spells them, as the messages that a template reads."""

import re
from typing import Any

from corpus.parts import split_parts
from corpus.shapes import EXCHANGE_PARTS, FIELD_OF, ROLE_OF, clean_name
from corpus.values import as_nested, as_switch, as_text, is_blank
from pretrained.template import Message, user_message
from util import UserError

TEXT_PARTS = (None, "text", "input_text", "output_text")
BESIDE_THE_TEXT = {"type", "role", "annotations", "citations", "cache_control", "signature", "thoughtSignature"}
TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")
PARTS_AS_TEXT = re.compile(r"""({["']parts["']: ?)?\[{["']text["']: ?["'].*["']}\]}?$""", re.DOTALL)
MESSAGES_AS_TEXT = re.compile(r"""\[?\s*{\s*["'](role|content|from|value)["']\s*:.*}\s*\]?\s*$""", re.DOTALL)


def holds_messages(value: Any) -> bool:
    """Whether a prompt or an answer is a message or a list of them, and not text."""
    if isinstance(value, str):
        if not (value.startswith(("[", "{")) and MESSAGES_AS_TEXT.match(value)):
            return False
        try:
            value = as_nested(value, "", dict | list)
        except UserError:
            return False
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict) or not {"content", "tool_calls"} & {FIELD_OF.get(key) for key in first}:
        return False
    return clean_name(first.get("role") or first.get("from")) in ROLE_OF


def as_content(value: Any, name: str = "content") -> str:
    """Text, or a list of text parts as OpenAI, Bedrock and Gemini write them."""
    if isinstance(value, list):
        return "".join(as_content(part, name) for part in value)
    if isinstance(value, dict) and value.get("type") in TEXT_PARTS:
        fields = [key for key, part in value.items() if part is not None and key not in BESIDE_THE_TEXT]
        if len(fields) == 1 and FIELD_OF.get(fields[0]) == "content":
            return as_content(value[fields[0]], name)
    return as_text(value, name)


def as_system(value: Any) -> str:
    """A table's cell holds Bedrock's or Gemini's parts as JSON."""
    is_nested = isinstance(value, str) and PARTS_AS_TEXT.match(value)
    return as_content(as_nested(value, "system", dict | list) if is_nested else value, "system")


def as_tool_call(call: Any) -> dict[str, Any]:
    call = as_nested(call, "a tool call", dict)
    function = as_nested(call.get("function", call), "a tool call's function", dict)
    arguments = as_nested(function.get("arguments") or {}, "a tool call's arguments", dict)  # as templates expect
    return {"type": "function", **call, "function": function | {"arguments": arguments}}


def is_trained(fields: dict[str, Any]) -> bool:
    """Takes out of a message's fields those that say whether it is trained."""
    if not is_blank(fields.pop("spans", None)):
        raise UserError("train_detail trains a part of a message, and only whole ones can be; split it, or use weight")
    switches = {name: fields.pop(name, default) for name, default in (("weight", True), ("masked", False))}
    for name, value in switches.items():
        if as_switch(value) is None:
            raise UserError(f"a message's {name} must be 0 or 1, not {str(value)[:60]}")
    return bool(as_switch(switches["weight"])) and not as_switch(switches["masked"])


def as_message(turn: dict[str, Any], masked: list[str]) -> Message:
    """A field that has no meaning here goes to the template as it is. `masked` lists speakers who are not trained."""
    fields: dict[str, Any] = {}
    for name, value in turn.items():
        meaning = FIELD_OF.get(name, name)
        if meaning in fields and meaning == "weight":
            value = value if as_switch(fields[meaning]) else fields[meaning]  # any switch that is off decides
        elif meaning in fields and meaning != name:
            meaning = name  # such as an `author` beside the `role`
        fields[meaning] = value
    speaker = clean_name(fields.get("role"))
    if speaker not in ROLE_OF:
        raise UserError(f"a message's role must be one of {', '.join(ROLE_OF)}, not {speaker!r}")
    if not fields.keys() & {"content", "tool_calls"}:
        raise UserError(f"a message from {speaker} has no content")
    role = ROLE_OF[speaker]
    if role == "tool_call":
        role, fields["tool_calls"] = "assistant", fields.pop("content", None) or fields.get("tool_calls")
    if masked and speaker not in masked and role == "user":
        raise UserError(f"mask leaves {speaker} to be trained, but only an assistant's turns can be; swap the speakers")
    trained = is_trained(fields) and speaker not in masked
    calls, reasoning = fields.pop("tool_calls", None), as_content(fields.pop("reasoning_content", ""), "reasoning")
    message = fields | {"role": role, "content": as_content(fields.get("content"))}
    if calls:
        calls = as_nested(calls, "tool_calls", dict | list)
        message["tool_calls"] = [as_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning.strip():
        message["reasoning_content"] = reasoning
    return message if trained else message | {"weight": 0}


def as_exchange(turn: dict[str, Any]) -> list[Message]:
    """A turn that holds both sides, as {"human": ..., "assistant": ...} or {"input": ..., "output": ...} does."""
    parts: dict[str, Any] = {}
    for name, value in turn.items():
        part = EXCHANGE_PARTS.get(name, name)
        parts[name if part in parts else part] = value
    if "answer" not in parts or not parts.keys() & {"prompt", "input"}:
        raise UserError(f"a message needs a role and content, and this has {', '.join(turn) or 'nothing'}")
    system, prompt, input, answer = (
        as_content(parts.pop(part, "")) for part in ("system", "prompt", "input", "answer")
    )
    opening = [{"role": "system", "content": system}] if system.strip() else []
    return [*opening, user_message(prompt, input), as_message({"role": "assistant", "content": answer} | parts, [])]


def as_messages(value: Any, name: str, masked: list[str]) -> list[Message]:
    """A list of messages, of exchanges, or of [prompt, answer] pairs."""
    turns, messages = as_nested(value, name, dict | list), []
    for turn in turns if isinstance(turns, list) else [turns]:
        if isinstance(turn, str) and not turn.startswith("{"):
            raise UserError(f"{name} must hold messages with roles, or [prompt, answer] pairs, not {turn[:60]!r}")
        if isinstance(turn, list) and len(turn) == 2:
            turn = {"user": turn[0], "assistant": turn[1] or ""}
        turn = {
            clean_name(key): field for key, field in as_nested(turn, "a message", dict).items() if field is not None
        }
        has_role = any(FIELD_OF.get(key) == "role" for key in turn)
        messages += [as_message(each, masked) for each in split_parts(turn)] if has_role else as_exchange(turn)
    return messages


def from_transcript(value: Any) -> Any:
    """Anthropic's preference sets hold a whole chat as one text. Any other value is returned as it is."""
    if not (isinstance(value, str) and value.startswith("\n\nHuman:")):
        return value
    _, *pieces = TRANSCRIPT_TURN.split(value)
    return [{"role": role, "content": text} for role, text in zip(pieces[::2], pieces[1::2], strict=True)]
