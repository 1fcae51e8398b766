"""The run folder: where each of its files lies, and which job may write there."""

import json
import secrets
import shutil
import time
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from device import Device
from pretrained.checkpoint_files import check_version
from training.settings import check_same_run
from util import UserError, read_json, write_atomically

NAMES = {
    "config": "config.json",
    "metrics": "metrics.jsonl",
    "summary": "summary.json",  # marks the run as finished
    "checkpoints": "checkpoints",
    "model": "model",
    "adapter": "adapter",
    "best": "best",
    "state_dict": "model_finetune.pth",
    "plot": "loss.png",
    "tensorboard": "tensorboard",
    "trackers": "trackers",
    "profile": "profile",
}


def new_folder() -> Path:
    stamp = time.strftime("%Y-%m-%d-%H%M%S")
    for attempt in count():
        folder = Path("runs", f"{stamp}-{attempt}" if attempt else stamp)
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return folder


class RunFolder:
    """`run["model"]` is a path in it. Nothing is made on disk before `claim`."""

    def __init__(self, output_dir: str | None, device: Device) -> None:
        self.path, self.is_new, self.device = Path(output_dir or ""), not output_dir, device
        self.lock: Any = None

    def __enter__(self) -> "RunFolder":
        return self

    def __exit__(self, *error: object) -> None:
        if self.lock:
            self.lock.release()

    def __getitem__(self, name: str) -> Path:
        return self.path / NAMES[name]

    def checkpoint(self, step: int) -> Path:
        return self["checkpoints"] / f"step-{step:08d}"

    def checkpoints(self) -> list[Path]:
        return sorted(self["checkpoints"].glob("step-*"))

    def stored(self) -> dict[str, Any]:
        """The config.json of the run that was in the folder before this launch, or nothing."""
        return {} if self.is_new else self.device.on_main(self.read_config)

    def read_config(self) -> dict[str, Any]:
        stored = read_json(self["config"]) if self["config"].exists() else {}
        check_version(self["config"], stored)
        return stored if "fingerprints" in stored else {}

    def claim(self, settings: dict[str, Any], bytes_to_save: int) -> None:
        """Locks the folder, and writes config.json there, or checks that it describes the same run, or a shorter."""
        if self.is_new:
            self.path = self.device.on_main(new_folder)
        self.settings: dict[str, Any] = settings | {"output_dir": str(self.path)}
        with self.device.failing_together():
            if self.device.rank == 0:
                self.take_lock()
                self.start_or_match()
                self.check_room(bytes_to_save)
        if self.device.splits_model:
            launch = self.path / ".launch"
            if len(set(self.device.gather(launch.exists() and launch.read_text()))) > 1:
                raise UserError(f"every rank needs {self.path}, and the hosts do not share it; use a shared folder")

    def take_lock(self) -> None:
        """The system drops the lock with the process that holds it, however that ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock = FileLock(self.path / ".lock", timeout=0)
            self.lock.acquire()
            (self.path / ".launch").write_text(secrets.token_hex())
        except Timeout as error:
            raise UserError(
                f"another job is running in {self.path}; wait for it, or choose another --output_dir"
            ) from error
        except OSError as error:
            raise UserError(f"cannot write to {self.path} ({error.strerror}); choose another --output_dir") from error

    def start_or_match(self) -> None:
        if stored := self.read_config():
            return check_same_run(self.path, stored, self.settings)
        if taken := [NAMES[name] for name in NAMES if self[name].exists()]:
            raise UserError(
                f"{self.path} is not a run, and its {taken[0]} would be overwritten; choose another --output_dir"
            )
        self.write("config", self.settings)

    def check_room(self, needed: int) -> None:
        is_finished = self["summary"].exists() and self.read_config()["max_steps"] == self.settings["max_steps"]
        if not is_finished and (free := shutil.disk_usage(self.path).free) < needed:
            raise UserError(
                f"the finished model needs {needed / 1e6:,.0f} MB and the disk of {self.path} has {free / 1e6:,.0f} "
                "MB of space left; free some, or choose another --output_dir"
            )

    def write(self, name: str, content: dict[str, Any]) -> None:
        write_atomically(self[name], json.dumps(content, indent=2) + "\n")

    def record(self, **found: Any) -> None:
        """Adds to config.json what this launch has found out about the machine."""
        self.device.on_main(lambda: self.write("config", read_json(self["config"]) | found))

    def summary(self) -> dict[str, Any] | None:
        return self.device.on_main(lambda: read_json(self["summary"]) if self["summary"].exists() else None)
