"""Tools, calls, results and reasoning as Anthropic, Bedrock and Gemini write them, in the form that OpenAI does."""

import json
from typing import Any

from corpus.shapes import KIND_OF_PART
from corpus.values import as_nested


def first_of(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def filled(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def kind_and_fields(part: Any) -> tuple[str, Any]:
    """Anthropic names a part's kind in `type`. Bedrock and Gemini put its fields under that name."""
    if not isinstance(part, dict):
        return "other", part
    if part.get("thought"):
        return "reasoning", part
    if str(part.get("type")) in KIND_OF_PART:
        return KIND_OF_PART[part["type"]], part
    name = next((name for name in part if name in KIND_OF_PART and isinstance(part[name], dict)), None)
    return (KIND_OF_PART[name], part[name]) if name else ("other", part)


def as_call(part: dict[str, Any]) -> dict[str, Any]:
    function = {"name": part.get("name"), "arguments": first_of(part, "input", "args")}
    return filled(id=first_of(part, "id", "toolUseId"), function=function)


def as_result(part: dict[str, Any]) -> dict[str, Any]:
    content = first_of(part, "content", "response") or ""
    if isinstance(content, list) and len(content) == 1 and isinstance(content[0], dict) and "json" in content[0]:
        content = json.dumps(content[0]["json"], ensure_ascii=False)
    elif isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    call_id = first_of(part, "tool_use_id", "toolUseId", "id")
    return filled(role="tool", content=content, tool_call_id=call_id, name=part.get("name"))


def split_parts(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """Calls and reasoning among a turn's parts become its fields. Each result becomes a turn of its own."""
    key = "parts" if "parts" in turn else "content"
    if not isinstance(turn.get(key), list):
        return [turn]
    found: dict[str, list] = {"call": [], "result": [], "reasoning": [], "other": []}
    for kind, fields in map(kind_and_fields, turn[key]):
        found[kind].append(fields)
    turn = turn | {key: found["other"]}
    if found["call"]:
        turn["tool_calls"] = [as_call(part) for part in found["call"]]
    if found["reasoning"]:
        texts = [first_of(part, "thinking", "text", "reasoningText") for part in found["reasoning"]]
        turn["reasoning_content"] = texts
    results = [as_result(part) for part in found["result"]]
    return results if results and not found["other"] else [*results, turn]


def as_tools(value: Any, name: str, are_bare: bool) -> list:
    """`are_bare` is for ShareGPT, which leaves out the wrapper around each function."""
    value = as_nested(value, name, dict | list)
    tools = []
    for tool in as_nested(value.get("tools", value) if isinstance(value, dict) else value, name, list):
        tool = as_nested(tool, "a tool", dict)
        if "toolSpec" in tool or "input_schema" in tool:
            spec = tool.get("toolSpec", tool)
            schema = spec.get("input_schema") or spec.get("inputSchema", {}).get("json")
            functions = [filled(name=spec.get("name"), description=spec.get("description"), parameters=schema)]
        else:
            functions = first_of(tool, "functionDeclarations", "function_declarations") or []
        if are_bare and not functions and "function" not in tool:
            functions = [tool]
        tools += [{"type": "function", "function": function} for function in functions] or [tool]
    return tools
