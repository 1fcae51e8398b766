"""A run's config.json: what it records, and whether a command is the same run again."""

import json
import os
import platform
import sys
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from config import FIELDS
from corpus.open import Datasets
from device import Device
from inference.memory import is_packed
from pretrained.checkpoint_files import FORMAT_VERSION
from pretrained.hub import model_folder
from pretrained.read import Weights
from training.recipe import Recipe
from util import UserError, command_line

LIBRARIES = ("torch", "torch_qaic", "numpy", "pyarrow", "tiktoken", "tokenizers", "safetensors", "triton")
PATHS = ("init", "tokenizer", "template", "dataset", "val_dataset", "test_dataset", "dataset_config", "candidates")
# These may differ, since a file can move. They are named only beside a difference that matters.
EXPLAIN = """init tokenizer dataset val_dataset val_size template system enable_thinking context_length columns truncate
    train_on_prompt num_epochs"""
PART_OF_THE_MODEL = ("init", "tokenizer", "n_layer", "n_embd", "n_head", "block_size")


def absolute(value: Any) -> Any:
    if isinstance(value, tuple):
        return [absolute(part) for part in value]
    if os.path.exists(value):
        return str(Path(value).absolute())
    set_name, _, file = value.partition("=")  # as in --candidates SET=FILE
    return f"{set_name}={absolute(file)}" if file else value


def describe_run(
    options: dict[str, Any], recipe: Recipe, weights: Weights, data: Datasets, device: Device
) -> dict[str, Any]:
    """Every option as resolved, those that were asked for, and what identifies the model and the data."""
    fingerprints = {"model": weights.fingerprint, "training data": data.train.fingerprint}
    fingerprints["validation data"] = " ".join(split.fingerprint for split in data.val.values())
    if any(theirs != fingerprints for theirs in device.gather(fingerprints)):
        raise UserError("the hosts see different models or data; give each the same files")
    asked = {name: value for name, value in options.items() if value != FIELDS[name].default}
    resolved = {name: value for name, value in asdict(recipe).items() if name in FIELDS} | {
        **{size: getattr(weights.config, size) for size in ("n_layer", "n_embd", "n_head", "block_size")},
        "gradient_accumulation_steps": 1,  # batch_size now counts a whole update
        "val_size": sum(map(len, data.val.values())),
        "context_length": data.context_length,
        "tokenizer": options["tokenizer"] or weights.tokenizer,
        "template": options["template"] or data.template.name,
        "device": str(device.where),
        "dtype": str(device.dtype).removeprefix("torch."),
        "int8": options["int8"] if options["fast"] and device.kind == "cpu" else "false",  # so that a resume is alike
        "layout": "packed" if is_packed(options["layout"], device) else "padded",
    }
    versions = {name: getattr(sys.modules[name], "__version__", None) for name in LIBRARIES if name in sys.modules}
    settings = {
        "format_version": FORMAT_VERSION,
        **options | resolved,
        "asked": {name: absolute(value) if name in PATHS else value for name, value in asked.items()},
        "fingerprints": fingerprints,
        "versions": {"python": platform.python_version(), **versions},
        "hardware": {"device": device.describe(), "ranks": device.world_size},
    }
    return json.loads(json.dumps(settings))  # as it will read back


def check_same_run(folder: Path, stored: dict[str, Any], now: dict[str, Any]) -> None:
    """Refuses any change to the result but a greater length. An option that the run did not store had its default."""
    before = json.loads(json.dumps({name: spec.default for name, spec in FIELDS.items()})) | stored

    def changes(names: list[str]) -> list[str]:
        return [f"{name} was {before[name]} and is now {now[name]}" for name in names if before[name] != now[name]]

    fixed = [name for name, spec in FIELDS.items() if spec.metadata.get("changes_result")]
    if now["max_steps"] > before["max_steps"]:
        fixed.remove("max_steps")
    if now["init"] != "scratch":  # it follows from the model, and 0.2.0 cut it to a sliding window
        fixed.remove("block_size")
    other_inputs = [what for what, old in before["fingerprints"].items() if now["fingerprints"][what] != old]
    differences = [f"the {what} differs" for what in other_inputs]
    differences += changes([*fixed, "eval_interval"] if now["patience"] else fixed)
    if not differences:
        return
    reasons = differences + changes(EXPLAIN.split())
    if "asked" not in stored and other_inputs != ["model"]:
        reasons.append("nanoSFT 0.2.0 began it, and later releases read some files and flags otherwise (CHANGELOG.md)")
    advice = "Repeat its command to resume it; only a greater --num_epochs or --max_steps may differ. "
    if model_folder(folder) == folder or "model" in other_inputs:  # it has no weights yet, or others are wanted
        advice += "For a new run, choose another --output_dir"
    else:
        advice += f"This starts a new run from its weights:\n  {command_for_a_new_run(folder, now['asked'])}"
    raise UserError(f"{folder} holds another run: {'; '.join(reasons)}. {advice}")


def command_for_a_new_run(folder: Path, asked: dict[str, Any]) -> str:
    names = (f"{folder.resolve().name}-{number}" for number in count(2))
    parent = folder.parent if folder.name else Path("..")
    unused = next(parent / name for name in names if not (parent / name).exists())
    words = ["--init", str(folder)]
    for name, value in asked.items():
        if name not in (*PART_OF_THE_MODEL, "output_dir"):
            items = value if isinstance(value, list) else [value]
            words += [word for item in items for word in as_flag(name, item, is_repeated=len(items) > 1)]
    return command_line("finetune", *words, "--output_dir", str(unused))


def as_flag(name: str, value: Any, is_repeated: bool) -> list[str]:
    """With an =, a repeated flag adds to a list, and a value may start with a dash."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return [f"--{name}={text}"] if is_repeated or text.startswith("-") else [f"--{name}", text]
