"""Opens a text file that a user saved, in whichever encoding."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from util import UserError, say_once

ENCODING_SAMPLE = 16_000_000  # bytes
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
ENCODINGS += [f"cp{page}" for page in (874, 932, 949, 950, *range(1250, 1258))] + ["gb18030"]  # those Excel writes


def decoded(path: Path, open_bytes: Callable[[Path], Any] = io.FileIO) -> io.TextIOWrapper:
    import chardet

    with open_bytes(path) as file:
        sample = file.read(ENCODING_SAMPLE)
    guess = chardet.detect(sample, max_bytes=ENCODING_SAMPLE, include_encodings=ENCODINGS)
    if guess["encoding"] is None:
        raise UserError(f"{path} is not text, parquet, Arrow or xlsx; save it as one of those")
    found = guess["encoding"] if guess["confidence"] > 0.05 else "Windows-1252"  # a lone accent fits many code pages
    if not found.lower().startswith(("utf", "ascii")):
        say_once(f"{path} is not Unicode, and is read as {found}; if that is wrong, save it as UTF-8")
    return io.TextIOWrapper(open_bytes(path), "utf-8" if found == "ascii" else found)  # the rest may go beyond ASCII
