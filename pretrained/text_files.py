"""Opens a text file that a user saved, in whichever encoding."""

import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from util import UserError, say_once

ENCODING_SAMPLE = 16_000_000  # bytes
UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
CODE_PAGES = [f"cp{page}" for page in (874, 932, 949, 950, *range(1250, 1258))] + ["gb18030"]  # those Excel writes
WESTERN = "Windows-1252"
ACCENT = re.compile(rb"[\x80-\x84\x86-\x90\x98-\xff]")  # not the dashes and curly quotes, which the pages share
# How other languages look when read as Western: Icelandic letters, a run of accents, or a symbol inside a word.
GARBLED = re.compile(r"[ðþýÐÞÝ\ufffd]|[^\0-\x7f]{4}|[a-zÀ-ÿ][¹¾¿Ÿ]|[£¥³][a-zÀ-ÿ]")


def code_page(path: Path, sample: bytes) -> str:
    """A file does not record its code page. Only the values with accents are judged: English would outweigh them."""
    import chardet

    values = [value for value in re.split(rb'[\n\t,;"]', sample) if ACCENT.search(value)][:2000]
    if not values:
        return WESTERN
    text = b" ".join(values)
    guesses = chardet.detect_all(text, ignore_threshold=True, include_encodings=CODE_PAGES)
    fits = {text.decode(guess["encoding"] or WESTERN, "replace"): guess["confidence"] for guess in reversed(guesses)}
    best, second, *_ = sorted([*fits.values(), 0], reverse=True)  # pages that give the same text count as one
    western = fits.get(text.decode(WESTERN, "replace"), 0)
    is_garbled = sum(bool(GARBLED.search(value.decode(WESTERN, "replace"))) for value in values) > len(values) / 10
    # A lone é or ø fits many pages a little, so another page must be well ahead of the commonest.
    if not is_garbled and best < max(min(2.5 * western, western + 0.04), 0.025):
        return WESTERN
    if best > max(1.25 * second, 0.015):
        return guesses[0]["encoding"] or WESTERN
    raise UserError(f"{path} is not Unicode, and its few accents fit several code pages; save it as UTF-8")


def decoded(path: Path, open_bytes: Callable[[Path], Any] = io.FileIO) -> io.TextIOWrapper:
    import chardet

    with open_bytes(path) as file:
        sample = file.read(ENCODING_SAMPLE)
    found = chardet.detect(sample, max_bytes=ENCODING_SAMPLE, include_encodings=UNICODE + CODE_PAGES)["encoding"]
    if found is None:
        raise UserError(f"{path} is not text, parquet, Arrow or xlsx; save it as one of those")
    if not found.lower().startswith(("utf", "ascii")):
        found = code_page(path, sample)
        say_once(f"{path} is not Unicode, and is read as {found}; if that is wrong, save it as UTF-8")
    return io.TextIOWrapper(open_bytes(path), "utf-8" if found == "ascii" else found)  # the rest may go beyond ASCII
