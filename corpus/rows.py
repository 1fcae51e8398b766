"""Reads a file as rows of named values, whichever container it is: parquet, Arrow, JSON, a table, or plain text."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import pyarrow as pa

from corpus.tables import Rows, csv_rows, find_header, has_bare_quotes, header_rank, xlsx_rows
from corpus.values import JSON, MAX_ROW_CHARACTERS
from pretrained.text_files import decoded
from util import UserError

MAX_NESTING = 64
DOCUMENT_CHARACTERS = 4_000_000  # a longer text file is read as several documents
DECOMPRESS: dict[str, Callable] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": pa.input_stream}
NOT_DATA = {
    b"version https://git-lfs": "is a Git LFS pointer, and not the data; fetch that with `git lfs pull`",
    b"<!doctype html": "is a web page, and not the data; download the raw file",
    b"\xd0\xcf\x11\xe0": "is an old or a password-protected Excel file; save it as xlsx or CSV",
}
# A row that is a bare list of messages, which must not be taken for an array of rows.
ROLE, CONTENT = r'"(?:role|from)"\s*:\s*"(?:system|user|human)"', r'"(?:content|value)"\s*:'
LIST_OF_MESSAGES = re.compile(rf'\[\s*{{\s*(?:{ROLE},\s*{CONTENT}|{CONTENT}\s*"(?:\\.|[^"\\])*",\s*{ROLE})')
FENCE = re.compile(r'(?:[^"\n]*\n){0,4}```(?:jsonl?|csv|tsv)?\s*\n', re.IGNORECASE)


def open_bytes(path: Path) -> Any:
    return DECOMPRESS.get(path.suffix.lower(), io.FileIO)(path)


def open_text(path: Path) -> io.TextIOWrapper:
    return decoded(path, open_bytes)


def lines_of(file: io.TextIOWrapper, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UserError(
                f"{path}, line {number}: a row may hold {MAX_ROW_CHARACTERS:,} characters at most; split or remove it"
            )
        yield line


def nests_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(nests_deeper(part, levels - 1) for part in parts if not isinstance(part, str))


def json_values(text: str, path: Path, line: int = 1) -> Rows:
    """The rows of an array, or of objects that follow one another, each with the line that it starts on."""
    next_value = re.compile(r"[^\s,\ufeff]")
    start, end, in_array = 0, 0, False
    while found := next_value.search(text, end):
        if found[0] == ("]" if in_array else "[") and not LIST_OF_MESSAGES.match(text, found.start()):
            end, in_array = found.end(), not in_array
            continue
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            row, end = JSON.raw_decode(text, start)
            if nests_deeper(row, MAX_NESTING):
                raise RecursionError
        except RecursionError:
            raise UserError(f"{path}, line {line}: a row may nest {MAX_NESTING} levels at most; flatten it") from None
        except ValueError as error:
            line += text.rstrip().count("\n", start, getattr(error, "pos", start))
            raise UserError(f"{path}, line {line}: not valid JSON ({getattr(error, 'msg', error)})") from error
        yield f"line {line}", row
    if in_array:
        raise UserError(f"{path}, line {line}: the JSON array is never closed; the file may be cut short")


def as_written(value: Any) -> Any:
    """Arrow gives each object in a column the keys of them all, with null for those that it never had."""
    if isinstance(value, list):
        is_map = value and isinstance(value[0], tuple)
        return as_written(dict(value)) if is_map else [as_written(part) for part in value]
    if isinstance(value, dict):
        return {key: as_written(part) for key, part in value.items() if part is not None}
    return value


def arrow_rows(batches: Iterable[pa.RecordBatch]) -> Rows:
    number = 0
    for batch in batches:
        nested = [column.name for column in batch.schema if pa.types.is_nested(column.type)]
        for row in batch.to_pylist():
            number += 1
            for name in nested:
                row[name] = as_written(row[name])
            yield f"row {number}", row


def text_format(path: Path, opening: str, names: Collection[str]) -> str:
    """Which of json, json lines, table and prose a text file is, by its name and its first characters."""
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    is_prose = bool(suffixes & {".txt", ".md"})
    fence = FENCE.match(opening)
    if fence and (not is_prose or header_rank(re.findall(r"\w+", opening[fence.end() :][:300]), names)[0] > 1):
        raise UserError(f"{path} holds its rows inside a Markdown fence; remove the ``` lines and any text around them")
    if suffixes & {".csv", ".tsv"}:
        return "table"
    if is_prose and not re.match(r'[\[\s]*{\s*"', opening):
        has_header = header_rank(find_header(opening.split("\n"), names)[1], names)[0] > 1
        return "table" if ".txt" in suffixes and (has_header or any(map(str.isdigit, names))) else "prose"
    if re.match(r"\[|{\s*\n", opening) or (".json" in suffixes and "\n" not in opening):
        return "json"
    return "json lines" if opening.startswith("{") or ".json" in path.name.lower() else "table"


def text_rows(path: Path, names: Collection[str]) -> Rows:
    with open_text(path) as file, io.TextIOWrapper(open_bytes(path), file.encoding) as peek:
        opening = peek.read(4096).lstrip()
        kind = text_format(path, opening, names)
        if kind == "json":
            yield from json_values(file.read(), path)
        elif kind == "json lines":
            for number, line in enumerate(lines_of(file, path), 1):
                yield from json_values(line, path, number)
        elif kind == "prose":
            for number, lines in enumerate(iter(lambda: file.readlines(DOCUMENT_CHARACTERS), []), 1):
                yield f"part {number}", {"text": "".join(lines)}
        elif opening:
            with io.TextIOWrapper(open_bytes(path), file.encoding) as again:
                is_unquoted = "\t" in opening and has_bare_quotes(lines_of(again, path))
            yield from csv_rows(lines_of(file, path), path, names, is_unquoted)


def read_rows(path: Path, names: Collection[str]) -> Rows:
    """`names` are the column names that mean something, by which a table's header and separator are found."""
    try:
        with open_bytes(path) as file:
            magic = file.read(32)
        for start, cause in NOT_DATA.items():
            if magic.lower().startswith(start):
                raise UserError(f"{path} {cause}")
        with open_bytes(path) as file:
            if magic.startswith(b"PAR1"):
                from pyarrow.parquet import ParquetFile

                parquet = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                yield from arrow_rows(parquet.iter_batches(1024, use_threads=False))
            elif magic.startswith(b"ARROW1"):
                arrow = pa.ipc.open_file(file)
                yield from arrow_rows(map(arrow.get_batch, range(arrow.num_record_batches)))
            elif magic.startswith(b"\xff\xff\xff\xff"):  # an Arrow stream, which `datasets` saves
                yield from arrow_rows(pa.ipc.open_stream(file))
            elif magic.startswith(b"PK\x03\x04"):
                yield from xlsx_rows(file, path, names)
            else:
                yield from text_rows(path, names)
    except UnicodeError as error:
        raise UserError(f"{path} is not in one encoding throughout ({error}); save it as UTF-8") from error
    except (OSError, EOFError, ValueError, KeyError, SyntaxError, BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"cannot read {path} as parquet, JSON, CSV or xlsx; it may be damaged ({error})") from error
