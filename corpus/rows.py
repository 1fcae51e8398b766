"""Reads a file as rows of named values, whichever container it is: parquet, JSON, JSON Lines, CSV, TSV or xlsx."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from pretrained.text_files import decoded
from util import UserError

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64
HEADER_WITHIN = 30  # rows

Rows = Iterator[tuple[str, Any]]  # each row with its place, such as "line 7"


@dataclass
class Formatted:
    """A spreadsheet's number or date, which its author sees as other text than is stored: 50% for 0.5."""

    value: Any


class Written(float):
    """A JSON number that remembers its spelling, so that as text 1.50 stays 1.50."""

    def __init__(self, text: str) -> None:
        self.text = text


JSON = json.JSONDecoder(parse_float=Written)


def open_bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def open_text(path: Path) -> io.TextIOWrapper:
    return decoded(open_bytes(path), path)


def too_long(path: Path, place: str) -> UserError:
    return UserError(f"{path}, {place}: a row may hold {MAX_ROW_CHARACTERS:,} characters at most; split or remove it")


def lines_of(file: io.TextIOWrapper, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(path, f"line {number}")
        yield line


def nests_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(nests_deeper(part, levels - 1) for part in parts if not isinstance(part, str))


def json_values(text: str, path: Path, line: int = 1) -> Rows:
    """The rows of an array, or of objects that follow one another, each with the line that it starts on."""
    gap = re.compile(r"[\s,\ufeff]*")
    start, end, in_array = 0, 0, False
    while (position := gap.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        if text[position] == "[]"[in_array]:
            end, in_array = position + 1, not in_array
            continue
        line, start = line + text.count("\n", start, position), position
        try:
            row, end = JSON.raw_decode(text, start)
            if nests_deeper(row, MAX_NESTING):
                raise RecursionError
        except RecursionError:
            raise UserError(f"{path}, line {line}: a row may nest {MAX_NESTING} levels at most; flatten it") from None
        except ValueError as error:
            line += text.rstrip().count("\n", start, getattr(error, "pos", start))
            raise UserError(f"{path}, line {line}: not valid JSON ({getattr(error, 'msg', error)})") from error
        if end - start > MAX_ROW_CHARACTERS:
            raise too_long(path, f"line {line}")
        yield f"line {line}", row
    if in_array:
        raise UserError(f"{path}, line {line}: the JSON array is never closed; the file may be cut short")


def clean_name(cell: Any) -> str:
    return "" if cell is None else str(cell).replace("\ufeff", "").strip().lower()


def header_rank(cells: list, names: Collection[str]) -> tuple[int, int]:
    """The header is the row that has the most known names, which a title above it does not."""
    found = {clean_name(cell) for cell in cells} - {""}
    known = len(found.intersection(names))
    return known, 0 if known else len(found)


def table_rows(records: Iterable[tuple[str, list]], path: Path, names: Collection[str]) -> Rows:
    filled = ((place, cells) for place, cells in records if any(clean_name(cell) for cell in cells))
    top = list(islice(filled, HEADER_WITHIN))
    if not top:
        return
    position = max(range(len(top)), key=lambda index: header_rank(top[index][1], names))
    header = top[position][1]
    columns = [clean_name(cell) for cell in header]
    if twice := [name for name in names if columns.count(name) > 1]:
        raise UserError(f"{path}, {top[position][0]}: two columns are named {twice[0]}; rename one")
    width = max(index for index, name in enumerate(columns, 1) if name)
    for place, cells in chain(top[position + 1 :], filled):
        if any(clean_name(cell) for cell in cells[width:]):
            raise UserError(f"{path}, {place}: more values than the header has names; quote any that holds a separator")
        if cells != header:  # files joined end to end repeat it
            yield place, dict(zip(columns[:width], cells, strict=False))


def csv_records(reader: Any, path: Path) -> Iterator[tuple[str, list]]:
    line = 1
    try:
        for cells in reader:
            yield f"line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f'{path}, line {line}: {error}; close a quoted value, and write its own " as ""') from error


def csv_rows(lines: Iterator[str], path: Path, names: Collection[str]) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top = list(islice(lines, HEADER_WITHIN))
    splits = [
        (mark, next(csv.reader([line], delimiter=mark, skipinitialspace=True)), line)
        for mark in ",\t;|"
        for line in top
    ]
    mark, _, header = max(splits, key=lambda split: header_rank(split[1], names))
    reader = csv.reader(
        chain(top, lines), delimiter=mark, skipinitialspace=f"{mark} " in header and mark != "\t", strict=True
    )
    return table_rows(csv_records(reader, path), path, names)


def cell_value(cell: Any) -> Any:
    value, style = cell.value, (cell.number_format or "").lower().replace("\\", "")
    if isinstance(value, bool):
        return str(value).upper()
    if value is None or isinstance(value, str) or style in ("general", "@") or (style == "0" and value % 1 == 0):
        return value
    return f"{value:%Y-%m-%d}" if style == "yyyy-mm-dd" else Formatted(value)


def xlsx_rows(path: Path, names: Collection[str]) -> Rows:
    import openpyxl

    with open_bytes(path) as file:
        ranks, width = {}, 1
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some programs record too small a size
            top = list(islice(sheet.values, HEADER_WITHIN))
            ranks[sheet] = max((header_rank(cells, names) for cells in top), default=(0, 0))
            width = max([width, *map(len, top)])
        if len(titles := [sheet.title for sheet, rank in ranks.items() if rank[0] > 1]) > 1:
            raise UserError(f"{path} has examples on the sheets {', '.join(titles)}; save each as a file of its own")
        rows = enumerate(max(ranks, key=ranks.__getitem__).iter_rows(max_col=width), 1)
        yield from table_rows(((f"row {n}", [cell_value(cell) for cell in cells]) for n, cells in rows), path, names)


def parquet_rows(path: Path) -> Rows:
    import pyarrow.parquet

    with open_bytes(path) as file:
        batches = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(
            1024, use_threads=False
        )
        for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield f"row {number}", row


def text_rows(path: Path, names: Collection[str]) -> Rows:
    with open_text(path) as file:
        opening = file.read(4096).lstrip()
        file.seek(0)
        is_table = {".csv", ".tsv"} & set(map(str.lower, path.suffixes[-2:]))
        if re.match(r"\[|{\s*\n", opening) and not is_table:
            yield from json_values(file.read(), path)
        elif opening.startswith("{") or ".json" in path.name.lower() and not is_table:
            for number, line in enumerate(lines_of(file, path), 1):
                yield from json_values(line, path, number)
        elif opening:
            yield from csv_rows(lines_of(file, path), path, names)


def read_rows(path: Path, names: Collection[str]) -> Rows:
    """`names` are the column names that mean something, by which a table's header and separator are found."""
    try:
        with open_bytes(path) as file:
            magic = file.read(4)
        if magic == b"PAR1":
            yield from parquet_rows(path)
        elif magic == b"PK\x03\x04":
            yield from xlsx_rows(path, names)
        else:
            yield from text_rows(path, names)
    except UnicodeError as error:
        raise UserError(f"{path} is not in one encoding throughout ({error}); save it as UTF-8") from error
    except (OSError, EOFError, ValueError, KeyError, SyntaxError, BadZipFile, zlib.error) as error:
        raise UserError(f"cannot read {path} as parquet, JSON, CSV or xlsx; it may be damaged ({error})") from error
