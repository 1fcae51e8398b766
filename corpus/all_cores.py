"""Runs a function over chunks of rows in worker processes, and keeps their order."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, islice
from typing import Any

from util import usable_cores

worker_function: Callable


def start_worker(function: Callable) -> None:
    global worker_function
    worker_function = function
    gc.disable()  # labelling makes millions of objects and no cycles
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=exit_with_parent, daemon=True).start()


def exit_with_parent() -> None:
    """A worker shares the folder's lock, so it must not outlive a parent that is killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def run_in_worker(rows: list) -> Any:
    return worker_function(rows)


def on_all_cores(function: Callable, chunks: Iterator[list]) -> Iterator:
    """Like map. The workers are forked, and so share the tokenizer; forking is safe on Linux alone."""
    first = list(islice(chunks, 3))
    if len(first) < 3 or sys.platform != "linux" or usable_cores() == 1:
        yield from map(function, chain(first, chunks))
        return
    function(first[0][:1])  # builds the tokenizer once, for all workers
    cores, waiting = min(usable_cores(), 32), []
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), start_worker, (function,)) as pool:
        for rows in chain(first, chunks):
            waiting.append(pool.submit(run_in_worker, rows))
            if len(waiting) > 3 * cores:  # so that reading does not run far ahead
                yield waiting.pop(0).result()
        yield from (future.result() for future in waiting)
