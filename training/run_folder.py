"""Claims a run folder for one job, and decides whether what is in it is this run."""

import json
import platform
import secrets
import shutil
import sys
import time
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from config import Options
from device import Device
from pretrained.checkpoint_files import FORMAT_VERSION, check_version
from util import UserError, read_json, write_atomically

OURS = "config.json metrics.jsonl summary.json checkpoints model adapter model_finetune.pth loss.png tensorboard"
LIBRARIES = ("torch", "torch_qaic", "numpy", "pyarrow", "tiktoken", "tokenizers", "safetensors", "triton")
CHANGE_THE_RESULT = """batch_size max_steps learning_rate schedule warmup_steps weight_decay grad_clip beta1 beta2 seed
    dropout use_peft lora_rank lora_alpha lora_targets lora_dropout patience add_tokens rope_scale
    n_layer n_embd n_head block_size"""
# These may differ, since a file can move. They are named only beside a difference that matters.
EXPLAIN = """init tokenizer dataset val_dataset val_size template context_length columns truncate train_on_prompt
    num_epochs"""


def new_run_folder() -> str:
    stamp = time.strftime("%Y-%m-%d-%H%M%S")
    for attempt in count():
        folder = Path("runs", f"{stamp}-{attempt}" if attempt else stamp)
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return str(folder)


def lock(folder: Path) -> BaseFileLock:
    """The system drops the lock with the process that holds it, however that ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / ".lock", timeout=0)
        held.acquire()
        (folder / ".launch").write_text(secrets.token_hex())
    except Timeout as error:
        raise UserError(f"another job is running in {folder}; wait for it, or choose another --output_dir") from error
    except OSError as error:
        raise UserError(f"cannot write to {folder} ({error.strerror}); choose another --output_dir") from error
    return held


def check_shared(folder: Path, device: Device) -> None:
    launch = folder / ".launch"
    if len(set(device.gather(launch.exists() and launch.read_text()))) > 1:
        raise UserError(f"under FSDP every rank writes to {folder}, and the hosts do not share it; use a shared folder")


def check_room(folder: Path, needed: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise UserError(
            f"the finished model needs {needed / 1e6:,.0f} MB and the disk of {folder} has {free / 1e6:,.0f} MB of "
            "space left; free some, or choose another --output_dir"
        )


def describe(options: Options, fingerprints: dict[str, str], device: Device) -> dict[str, Any]:
    versions = {name: getattr(sys.modules[name], "__version__", None) for name in LIBRARIES if name in sys.modules}
    described = {"format_version": FORMAT_VERSION, **asdict(options), "fingerprints": fingerprints}
    described |= {"versions": {"python": platform.python_version(), **versions}}
    described |= {"hardware": {"device": device.describe(), "ranks": device.world_size}}
    return json.loads(json.dumps(described))  # as it will read back


def add_to_config(folder: Path, **resolved: Any) -> None:
    write_atomically(folder / "config.json", json.dumps(read_json(folder / "config.json") | resolved, indent=2) + "\n")


def start_or_match(folder: Path, now: dict[str, Any]) -> None:
    """Writes config.json for a new run. For an old one, refuses whatever would change its result."""
    path = folder / "config.json"
    before = read_json(path) if path.exists() else {}
    check_version(path, before)
    if "fingerprints" not in before:
        if taken := [name for name in OURS.split() if (folder / name).exists()]:
            raise UserError(
                f"{folder} is not a run, and its {taken[0]} would be overwritten; choose another --output_dir"
            )
        return write_atomically(path, json.dumps(now, indent=2) + "\n")

    def changes(names: str) -> list[str]:
        return [
            f"{name} was {before[name]} and is now {now[name]}"
            for name in names.split()
            if name in before and before[name] != now[name]
        ]

    differences = [
        f"the {what} differs" for what, old in before["fingerprints"].items() if now["fingerprints"][what] != old
    ]
    differences += changes(CHANGE_THE_RESULT + " eval_interval" * bool(now["patience"]))
    if differences:
        raise UserError(
            f"{folder} holds another run: {'; '.join(differences + changes(EXPLAIN))}. "
            "Repeat its command to resume it, choose another --output_dir, or delete it"
        )
