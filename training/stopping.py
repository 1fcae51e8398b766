"""Turns SIGTERM, Ctrl-C and `max_time` into a flag that the loop reads between updates."""

import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from config import seconds_in
from util import is_main_rank


class Stopper:
    def __init__(self, max_time: str | None) -> None:
        self.deadline = time.monotonic() + seconds_in(max_time) if max_time else math.inf
        self.signal = 0
        self.has_trained = False  # every launch makes an update, so that a job that requeues itself always ends

    def wants_to_stop(self) -> bool:
        return bool(self.signal) or (self.has_trained and time.monotonic() > self.deadline)

    def on_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second one kills at once, even inside a long kernel
        if not self.signal and is_main_rank():  # not print, which the signal may have interrupted
            os.write(2, b"\nStopping: finishing this update and saving. Ctrl-C again quits at once.\n")
        self.signal = number

    @contextmanager
    def listening(self) -> Iterator[None]:
        before = {number: signal.signal(number, self.on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
