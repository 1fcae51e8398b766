"""The --columns of a run, as far as they apply to another file that its model is to answer or be scored on."""

from contextlib import suppress
from pathlib import Path

from config import DataOptions
from corpus.examples import rows_in
from corpus.folder import read_meta
from corpus.shapes import asked_parts
from corpus.sources import find_source, is_prepared
from util import UserError, say_once


def carried_columns(run: DataOptions | None, dataset: str) -> tuple[str, ...]:
    """Those that the file has. A column's position says nothing about another file, so it does not carry over."""
    if run is None or is_prepared(dataset):
        return ()
    folders = [Path(name) for name in run.dataset if is_prepared(name)]
    used = run.columns or (read_meta(folders[0])["columns"] if folders else ())
    named = tuple(pair for pair in used if not pair.partition("=")[2].replace("+", "").isdigit())
    if not named:
        return ()
    _, first_row = next(rows_in(find_source(dataset).train, named), ("", {}))
    carried = []
    for pair in named if isinstance(first_row, dict) else ():
        with suppress(UserError):  # the file lacks that column
            asked_parts(tuple(first_row), (pair,))
            carried.append(pair)
    if carried:
        say_once(f"Reading {dataset} with the run's --columns {','.join(carried)}.")
    return tuple(carried)
