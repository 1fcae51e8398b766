"""Runs a command in a child process, and brings back its output and its result. Run as a script, this is the child.

The caller so keeps its own signal handlers, allocator, device memory, and modules named model, data, config or util.
"""

import codecs
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

SCRIPTS = {
    "prepare": "prepare_alpaca",
    "finetune": "finetune",
    "sample": "sample",
    "score": "score",
    "export": "export",
}


class Error(Exception):
    """A command failed. The message is the one that it would have printed."""


def put_scripts_on_path() -> None:
    """They import each other by their plain names. Installed, they lie beside this file, and in a checkout above it."""
    here = Path(__file__).resolve().parent
    sys.path.insert(0, str(here if (here / "flags.py").exists() else here.parent))


# The caller's side


def relay(pipe: IO[bytes], stream: IO[str]) -> None:
    """A notebook shows only what is written to Python's own sys.stdout and sys.stderr."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    while chunk := os.read(pipe.fileno(), 65536):
        with suppress(OSError, ValueError):  # keep reading, or the child would block on a full pipe
            stream.write(decoder.decode(chunk))
            stream.flush()


def wait_for(child: subprocess.Popen) -> None:
    """Passes on each Ctrl-C, lets the child save, and only then raises KeyboardInterrupt."""
    assert child.stdin
    interrupted = False
    while child.returncode is None:
        try:
            child.wait()
        except KeyboardInterrupt:
            interrupted = True
            with suppress(OSError):  # it has ended meanwhile
                child.stdin.write(b"!")
    if interrupted:
        raise KeyboardInterrupt


def run_child(job: Path, show_stdout: bool) -> int:
    stdout = None if sys.stdout is sys.__stdout__ else subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-u", __file__, job],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=stdout if show_stdout else subprocess.DEVNULL,
        stderr=None if sys.stderr is sys.__stderr__ else subprocess.PIPE,  # a terminal gets the progress bars
        env=os.environ | {"PYTHONIOENCODING": "utf-8"},
        start_new_session=True,  # else a Ctrl-C would reach it twice, from the terminal and from us
    ) as child:
        pipes = [(child.stdout, sys.stdout), (child.stderr, sys.stderr)]
        relays = [threading.Thread(target=relay, args=pair, daemon=True) for pair in pipes if pair[0]]
        for thread in relays:
            thread.start()
        try:
            wait_for(child)
        finally:
            assert child.stdin
            child.stdin.close()
            for thread in relays:
                thread.join()
    return child.returncode


def run(command: str, arguments: list[str]) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        job = Path(scratch, "job.json")  # a file, since a prompt can be longer than a command line may be
        job.write_text(json.dumps({"command": command, "arguments": arguments}))
        status = run_child(job, show_stdout=command not in ("sample", "score"))  # those two print their result
        outcome = json.loads(job.read_text())
    if "result" in outcome:
        return outcome["result"]
    if "error" in outcome:
        raise Error(outcome["error"])
    if status < 0 or status > 128:
        raise Error(f"{command} was stopped by signal {abs(status) % 128} ({signal.strsignal(abs(status) % 128)})")
    raise Error(f"{command} ended with exit status {status}; its output is above")


# The child's side


def follow_caller(pipe: int) -> None:
    """The caller writes a byte for each Ctrl-C. The pipe closes if it dies, and a run must then save and end too."""
    while os.read(pipe, 1):
        signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGTERM)


def serve(job: Path) -> None:
    request = json.loads(job.read_text())
    command, arguments = request["command"], request["arguments"]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    threading.Thread(target=follow_caller, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    put_scripts_on_path()
    sys.argv[1:] = arguments  # from these, a run prints the command that resumes it
    import flags
    from util import short_errors

    try:
        with short_errors():
            options = flags.parse(command, arguments)
            outcome = {"result": importlib.import_module(SCRIPTS[command]).main(options)}
    except SystemExit as ending:
        if not isinstance(ending.code, str):
            raise
        outcome = {"error": ending.code.removeprefix("error: ")}
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        outcome = {"error": f"{type(error).__name__}: {error}"}
    job.write_text(json.dumps(outcome))


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
