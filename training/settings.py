"""A run's config.json: what it records, and whether a command is the same run again."""

import json
import platform
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from config import FIELDS
from corpus.open import Datasets
from device import Device
from inference.memory import is_packed
from pretrained.checkpoint_files import FORMAT_VERSION
from pretrained.read import Weights
from training.recipe import Recipe
from util import UserError

LIBRARIES = ("torch", "torch_qaic", "numpy", "pyarrow", "tiktoken", "tokenizers", "safetensors", "triton")
PATHS = ("init", "tokenizer", "template", "dataset", "val_dataset", "dataset_config", "candidates")
# These may differ, since a file can move. They are named only beside a difference that matters.
EXPLAIN = """init tokenizer dataset val_dataset val_size template system enable_thinking context_length columns truncate
    train_on_prompt num_epochs"""


def absolute(value: Any) -> Any:
    if isinstance(value, tuple):
        return [absolute(part) for part in value]
    return str(Path(value).absolute()) if Path(value).exists() else value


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
        "context_length": options["context_length"] or weights.config.block_size,
        "tokenizer": options["tokenizer"] or weights.tokenizer,
        "template": options["template"] or data.template.name,
        "device": str(device.where),
        "dtype": str(device.dtype).removeprefix("torch."),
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
    """Refuses whatever would change the run's result. An option that it did not store had its default."""
    before = json.loads(json.dumps({name: spec.default for name, spec in FIELDS.items()})) | stored

    def changes(names: list[str]) -> list[str]:
        return [f"{name} was {before[name]} and is now {now[name]}" for name in names if before[name] != now[name]]

    fixed = [name for name, spec in FIELDS.items() if spec.metadata.get("changes_result")]
    other_inputs = [what for what, old in before["fingerprints"].items() if now["fingerprints"][what] != old]
    differences = [f"the {what} differs" for what in other_inputs]
    differences += changes([*fixed, "eval_interval"] if now["patience"] else fixed)
    if not differences:
        return
    reasons = differences + changes(EXPLAIN.split())
    if "asked" not in stored and other_inputs != ["model"]:
        reasons.append("nanoSFT 0.2.0 began it, and later releases read some files and flags otherwise (CHANGELOG.md)")
    raise UserError(
        f"{folder} holds another run: {'; '.join(reasons)}. Repeat its command to resume it, or start a new run from "
        f"its weights with --init {folder} and another --output_dir"
    )
