"""Reads CSV, TSV and xlsx as rows. The header and the separator are found by the column names that mean something."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from corpus.shapes import clean_name
from corpus.values import MAX_ROW_CHARACTERS, Formatted
from util import UserError, say_once

HEADER_WITHIN = 30  # rows
LINES_BY_CHANCE = 10  # more lines of one value than this do not look like rows by chance

Rows = Iterator[tuple[str, Any]]  # each row with its place, such as "line 7"


def header_rank(cells: Iterable, names: Collection[str]) -> tuple[int, int]:
    """The header is the row with the most known names. If no row has any, it is the one with the most cells."""
    found = {clean_name(cell) for cell in cells} - {""}
    known = sum(name in names and not name.isdigit() for name in found)
    return known, 0 if known else len(found)


def numbered_rows(records: Iterable[tuple[str, list]], first: int) -> Rows:
    return ((place, {str(number): cell for number, cell in enumerate(cells, first)}) for place, cells in records)


def table_rows(records: Iterable[tuple[str, list]], path: Path, names: Collection[str]) -> Rows:
    filled = ((place, cells) for place, cells in records if any(clean_name(cell) for cell in cells))
    top = list(islice(filled, HEADER_WITHIN))
    if not top:
        return
    position = max(range(len(top)), key=lambda index: header_rank(top[index][1], names))
    place, header = top[position]
    columns = [clean_name(cell) for cell in header]
    if {name for name in names if name.isdigit()} - set(columns):  # --columns gives positions
        start = position + 1 if header_rank(header, names)[0] > 1 else 0
        yield from numbered_rows(chain(top[start:], filled), first=0 if "0" in names else 1)
        return
    if position:
        say_once(f"{path}: the header is at {place}; not using the {position} rows above it")
    if twice := [name for name in names if columns.count(name) > 1]:
        raise UserError(f"{path}, {place}: two columns are named {twice[0]}; rename one")
    width = max(index for index, name in enumerate(columns, 1) if name)
    keys = [str(cell).replace("\ufeff", "").strip() if name else "" for cell, name in zip(header, columns, strict=True)]
    for place, cells in chain(top[position + 1 :], filled):
        if any(clean_name(cell) for cell in cells[width:]):
            raise UserError(f"{path}, {place}: more values than the header has names; quote any that holds a separator")
        if cells != header:  # files joined end to end repeat it
            yield place, dict(zip(keys[:width], cells, strict=False))


def look_like_rows(cells: list[str], separator: str, width: int) -> bool:
    """Whether each line of a quoted value could be a row of its own, as when a quote was only meant as text."""
    text = separator.join(cells)
    lines = [line.split(separator) for line in text.split("\n") if line.strip()]
    is_deliberate = '"' in text or (separator != "\t" and f"{separator} " in text)  # an escaped quote, or prose
    return len(lines) > 1 and width > 1 and not is_deliberate and all(len(line) == width and line[0] for line in lines)


def csv_records(reader: Any, path: Path, width: int) -> Iterator[tuple[str, list]]:
    """A value that looks like rows is in doubt, unless others show that the file does quote values of several lines."""
    line, fix = 1, 'close a quoted value, and write its own " as ""'
    doubt, has_long_values = "", False
    try:
        for cells in reader:
            if reader.line_num > line and look_like_rows(cells, reader.dialect.delimiter, width):
                doubt = f"{path}, line {line}: a quote opens here and closes on line {reader.line_num}, around rows"
                if reader.line_num - line >= LINES_BY_CHANCE:
                    has_long_values = False
                    break
            elif reader.line_num > line:
                has_long_values = True
            yield f"line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}; {fix}") from error
    if doubt and not has_long_values:
        raise UserError(f"{doubt}; {fix}. If they are one value, save the file as xlsx or JSON Lines")


def has_bare_quotes(lines: Iterable[str]) -> bool:
    """Whether quotes are only text in a TSV, as Google Sheets and many scripts write it.

    They are if each line is one whole row, and some value goes on after its closing quote: "Hi" means hello."""
    tabs, is_bare = set(), False
    for line in filter(str.strip, lines):
        tabs.add(line.count("\t"))
        if len(tabs) > 1 or 0 in tabs or '""' in line:
            return False
        is_bare = is_bare or ('"' in line and any(re.match(r'"[^"]+"[^\n]', cell) for cell in line.split("\t")))
    return is_bare


def find_header(lines: list[str], names: Collection[str]) -> tuple[str, list[str], str]:
    """The separator, and the header as cells and as a line."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    splits = [
        (separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []), line)
        for separator in "\t,;|"
        for line in lines[:HEADER_WITHIN]
    ]
    return max(splits, key=lambda split: header_rank(split[1], names))


def csv_rows(lines: Iterator[str], path: Path, names: Collection[str], is_unquoted: bool) -> Rows:
    top = list(islice(lines, HEADER_WITHIN))
    separator, cells, header = find_header(top, names)
    is_spaced = f"{separator} " in header and separator != "\t"
    quote = None if is_unquoted and separator == "\t" else '"'
    reader = csv.reader(
        chain(top, lines), delimiter=separator, quotechar=quote, skipinitialspace=is_spaced, strict=True
    )
    return table_rows(csv_records(reader, path, len(cells)), path, names)


def cell_value(cell: Any) -> Any:
    value, style = cell.value, (cell.number_format or "").lower().replace("\\", "")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, str):
        return re.sub("_x000D_\n?", "\n", value)  # how Excel stores a carriage return
    if value is None or style in ("general", "@") or (style == "0" and value % 1 == 0):
        return value
    return f"{value:%Y-%m-%d}" if style == "yyyy-mm-dd" else Formatted(value)


def xlsx_rows(file: IO[bytes], path: Path, names: Collection[str]) -> Rows:
    import openpyxl

    ranks, width = {}, 1
    for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
        sheet.reset_dimensions()  # some programs record too small a size
        top = list(islice(sheet.values, HEADER_WITHIN))
        ranks[sheet] = max((header_rank(cells, names) for cells in top), default=(0, 0))
        width = max([width, *map(len, top)])
    if len(titles := [sheet.title for sheet, rank in ranks.items() if rank[0] > 1]) > 1:
        raise UserError(f"{path} has examples on the sheets {', '.join(titles)}; save each as a file of its own")
    chosen = max(ranks, key=ranks.__getitem__)
    if others := [sheet.title for sheet, rank in ranks.items() if any(rank) and sheet is not chosen]:
        say_once(f"{path}: using the sheet {chosen.title}, and not {', '.join(others)}")
    rows = enumerate(chosen.iter_rows(max_col=width), 1)
    return table_rows(((f"row {number}", [*map(cell_value, cells)]) for number, cells in rows), path, names)
