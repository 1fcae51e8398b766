"""Turns signals and `max_time` into a flag that the loop reads between updates. A lost console stops nothing."""

import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from config import seconds_in
from util import is_main_rank

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Stopper:
    def __init__(self, max_time: str | None) -> None:
        self.deadline = time.monotonic() + seconds_in(max_time) if max_time else math.inf
        self.signal = 0
        self.has_trained = False  # every launch makes an update, so that a job that requeues itself always ends

    def wants_to_stop(self) -> bool:
        return bool(self.signal) or (self.has_trained and time.monotonic() > self.deadline)

    def on_signal(self, number: int, frame: object) -> None:
        is_first, self.signal = not self.signal, number
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second one kills at once, even inside a long kernel
        if is_first and is_main_rank():
            with suppress(OSError):  # os.write, since the signal may have interrupted a print
                os.write(2, b"\nStopping: finishing this update and saving. Ctrl-C again quits at once.\n")

    @contextmanager
    def listening(self) -> Iterator[None]:
        under_nohup = [number for number in SIGNALS[2:] if signal.getsignal(number) == signal.SIG_IGN]
        before = {number: signal.signal(number, self.on_signal) for number in SIGNALS if number not in under_nohup}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


class Console:
    """A stream whose output is dropped once its pipe or terminal has closed."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        stream.reconfigure(errors="backslashreplace")  # an answer may hold any text

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        return len(text)


def outlive_the_console() -> None:
    sys.stdout, sys.stderr = Console(sys.stdout), Console(sys.stderr)
