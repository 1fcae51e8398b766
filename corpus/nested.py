"""Finds the rows that JSON holds inside another: under a key, by their ids, or column by column."""

from typing import Any

from corpus.messages import holds_messages
from corpus.shapes import NESTED_ROWS, Shape, find_shape
from corpus.tables import Rows
from util import UserError


def shape_if_any(row: dict[str, Any], columns: tuple[str, ...], need_answers: bool) -> Shape:
    try:
        return find_shape(tuple(row), columns, need_answers)
    except UserError:
        return {}


def without(key: str, row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name != key}


def is_flat(row: Any) -> bool:
    """True of nearly all rows, and quick to see."""
    return (
        isinstance(row, dict)
        and bool(row)
        and row.keys().isdisjoint(NESTED_ROWS)
        and type(row.get("input")) is not dict
    )


def unnested(place: str, row: Any, columns: tuple[str, ...], keys: tuple[str, ...] = NESTED_ROWS) -> Rows:
    """A row that is not an example itself may hold a list of them, each of which also gets the outer fields."""
    if isinstance(row, list) and holds_messages(row):
        row = {"messages": row}
    if not isinstance(row, dict):
        yield place, row
        return
    key = next((key for key in keys if isinstance(row.get(key), list)), None)
    if key and not shape_if_any(row, columns, need_answers=True):
        outer = without(key, row)
        for number, item in enumerate(row[key], 1):
            yield from unnested(f"{place}, {key} {number}", outer | item if isinstance(item, dict) else item, columns)
    elif isinstance(row.get("input"), dict) and "messages" in row["input"]:  # OpenAI's preference rows
        yield place, without("input", row) | row["input"]
    elif row:
        yield place, row


def as_table(whole: dict[str, Any], columns: tuple[str, ...]) -> list | None:
    """The rows of an object that holds them as pandas and `datasets` write a table, or each under its id."""
    values, shape = list(whole.values()), shape_if_any(whole, columns, need_answers=False)
    if whole.keys() - {"index"} == {"columns", "data"}:
        return [dict(zip(whole["columns"], cells, strict=True)) for cells in whole["data"]]
    if all(isinstance(value, dict) for value in values):
        if not shape:
            return values
        if all(value.keys() == values[0].keys() and "".join(value).isdigit() for value in values):
            return [{name: column[index] for name, column in whole.items()} for index in values[0]]
    are_columns = all(isinstance(value, list) and len(value) == len(values[0]) for value in values)
    if are_columns and shape and "chat" not in shape and not any(isinstance(cell, dict) for cell in values[0]):
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True)]
    return None


def rows_of_whole(place: str, whole: Any, columns: tuple[str, ...]) -> Rows:
    """A file that is one object may be one row, or hold them all."""
    if not (isinstance(whole, dict) and whole):
        yield from unnested(place, whole, columns)
    elif table := as_table(whole, columns):
        for number, row in enumerate(table, 1):
            yield from unnested(f"row {number}", row, columns)
    else:
        lists = [key for key, value in whole.items() if isinstance(value, list) and value and type(value[0]) is dict]
        is_wrapper = len(lists) == 1 and not shape_if_any(without(lists[0], whole), columns, need_answers=False)
        yield from unnested(place, whole, columns, (lists[0],) if is_wrapper else NESTED_ROWS)
