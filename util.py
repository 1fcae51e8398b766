"""The few helpers that several files share. Imports nothing heavy."""

import errno
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
NO_LABEL = -100  # what cross_entropy and transformers pass over


class UserError(Exception):
    """Something the user can put right. The message names the cause and the fix, and is shown without a traceback."""


@contextmanager
def short_errors() -> Iterator[None]:
    """Wraps a command, so that a user's mistake or a fault of the machine ends in one message."""
    try:
        yield
    except (UserError, OSError) as error:
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        sys.exit(printable(f"error: {error}") + "; free some disk space and repeat the command" * is_full)
    except KeyboardInterrupt:
        sys.exit(130)


def is_main_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey. Newlines and tabs stay."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def say(message: str) -> None:
    """Progress and notices: on stderr, once for all ranks."""
    if is_main_rank():
        print(printable(message), file=sys.stderr, flush=True)


say_once = cache(say)


def command_line(script: str, *arguments: str) -> str:
    """What the user would type to run one of our scripts. A finetune keeps its torchrun."""
    here = Path(__file__).parent
    installed = not (here / "pyproject.toml").exists()
    path = f"{script}.py" if here == Path.cwd() else str(here / f"{script}.py")
    words = ["nanosft", script] if installed else ["python", path]
    if script == "finetune" and "LOCAL_WORLD_SIZE" in os.environ:
        several_hosts = os.environ["LOCAL_WORLD_SIZE"] != os.environ["WORLD_SIZE"]
        launcher = ["torchrun", *["..."] * several_hosts, "--nproc-per-node", os.environ["LOCAL_WORLD_SIZE"]]
        words = launcher + (["-m", *words] if installed else words[1:])
    return shlex.join([*words, *arguments])


def every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0


def cgroup_limit(name: str) -> list[int]:
    """The numbers of a container's limit, such as memory.max, or none where there is no limit."""
    path = Path("/sys/fs/cgroup", name)
    words = path.read_text().split() if path.exists() else []
    return [] if "max" in words else [int(word) for word in words]


def usable_cores() -> int:
    """Those that the affinity mask, which Slurm sets, and a container's quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quota, period = cgroup_limit("cpu.max") or (cores, 1)
    return max(1, min(cores, quota // period))


def free_host_memory(ranks: int = 1) -> int:
    """Bytes that each of this host's ranks may still take."""
    import psutil

    used = psutil.Process().memory_info().rss * ranks
    return min([psutil.virtual_memory().available, *(limit - used for limit in cgroup_limit("memory.max"))]) // ranks


def peak_host_memory() -> int | None:
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return 1024 * int(found[1]) if found else None


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def strip_state_prefix(state: Mapping[str, T]) -> dict[str, T]:
    """Drops what torch.compile and DistributedDataParallel put before tensor names, in any order."""
    wrappers = ("_orig_mod", "module")
    return {".".join(part for part in name.split(".") if part not in wrappers): value for name, value in state.items()}


def read_json(path: Path | None) -> dict[str, Any]:
    """An optional file that is absent holds nothing."""
    try:
        if isinstance(content := json.loads(path.read_bytes()) if path else {}, dict):
            return content
        raise ValueError("it must be one object")
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}); restore or correct it") from error


def sync_to_disk(path: Path) -> None:
    if os.name == "posix":  # Windows can neither open a folder nor sync a file that is open for reading
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which replaces `path` once it is on disk."""
    yield draft_of(path)
    sync_to_disk(draft_of(path))
    draft_of(path).replace(path)
    sync_to_disk(path.parent)


def write_atomically(path: Path, text: str) -> None:
    with atomic_file(path) as draft:
        draft.write_text(text, encoding="utf-8")


def remove_folder(folder: Path) -> None:
    """Hides the folder first, so that a kill cannot leave half of it under its own name."""
    hidden = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(hidden, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(hidden))


def start_draft(folder: Path) -> Path:
    shutil.rmtree(draft_of(folder), ignore_errors=True)
    draft_of(folder).mkdir(parents=True)
    return draft_of(folder)


def publish(folder: Path) -> None:
    """Puts the draft on disk, and then in the folder's place."""
    for path in [*draft_of(folder).iterdir(), draft_of(folder)]:
        sync_to_disk(path)
    remove_folder(folder)
    draft_of(folder).rename(folder)
    sync_to_disk(folder.parent)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty draft that replaces `folder` once it is whole."""
    try:
        yield start_draft(folder)
        publish(folder)
    finally:
        shutil.rmtree(draft_of(folder), ignore_errors=True)
