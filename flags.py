"""The command line -> Options. Defaults come first, then config files in order, then flags."""

import json
import os
import re
import runpy
import sys
import textwrap
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, get_args, get_origin

from config import FIELDS, Options
from synonyms import advice_for, our_name
from util import UserError, read_json, say, short_errors

CONFIG_SUFFIXES = (".py", ".yaml", ".yml", ".json")
FLAG = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
RUN_LENGTH = {"num_epochs", "max_steps"}
MODEL_SIZES = ("n_layer", "n_embd", "n_head", "block_size")
CHOSEN_FOR_THE_MACHINE = ("device", "layout", "micro_batch_tokens", "compile")
SPLITS_TRAINING = ("parallel", "tensor_parallel", "pipeline_parallel")


def is_list(name: str) -> bool:
    return get_origin(FIELDS[name].type) is tuple


def is_switch(name: str) -> bool:
    return bool({bool, "true"} & {FIELDS[name].type, *get_args(FIELDS[name].type)})


def split_at_commas(name: str, item: str) -> list[str]:
    """A comma separates items, except where it can be part of one: in a token, a path or a column's name."""
    if name == "add_tokens" or os.path.exists(os.path.expanduser(item)):
        return [item]
    return re.split(r",(?=[^,]*=|$)" if name == "columns" else ",", item)


def tidy(name: str, value: Any) -> Any:
    """Turns the other ways to write a value into the one that Options checks."""
    if value is None:
        return None
    if isinstance(value, dict) and name in ("columns", "candidates"):
        return tuple(f"{key}={item}" for key, item in value.items())
    items = value if isinstance(value, list | tuple) and is_list(name) else [value]
    if any(isinstance(item, dict | list | tuple | set) for item in items):
        raise UserError(f"{name} takes {'a flat list' if is_list(name) else 'one value'}, not {str(value)[:60]}")
    if is_list(name):
        parts = tuple(part for item in items for part in split_at_commas(name, str(item)) if part)
        if name == "dataset" and not parts:
            raise UserError("dataset is empty; give a file, a folder or a named set")
        return parts
    if is_switch(name):
        return {"yes": True, "on": True, "no": False, "off": False}.get(str(value).lower(), value)
    if int in (FIELDS[name].type, *get_args(FIELDS[name].type)):
        return str(value).removesuffix(".0")  # other trainers count epochs as 3.0
    return value


# Config files


def read_python(path: Path) -> dict[str, Any]:
    return {
        name: value
        for name, value in runpy.run_path(str(path)).items()
        if not name.startswith("_") and not callable(value) and not isinstance(value, ModuleType)
    }


def read_yaml(path: Path) -> Any:
    import yaml

    class TextLoader(yaml.SafeLoader):
        """Leaves values as text, like flags. YAML's own types would turn `no` into False, and 1:30:00 into 5400."""

        yaml_implicit_resolvers = {
            first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
            for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
        }

    return yaml.load(path.read_bytes(), TextLoader) or {}


def read_config_file(name: str) -> dict[str, Any]:
    path, bundled = Path(name).expanduser(), Path(__file__).parent / name
    if not path.exists() and bundled.exists():  # so that configs/small.py is found outside the checkout too
        path = bundled
    try:
        if path.suffix == ".py":
            return read_python(path)
        content = json.loads(path.read_bytes()) if path.suffix == ".json" else read_yaml(path)
    except Exception as error:  # a Python file can raise anything
        raise UserError(f"cannot read the config file {name}: {type(error).__name__}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"the config file {name} must map options to values; give a file of examples as --dataset")
    return content


def is_config_file(word: str, could_be_data: bool) -> bool:
    """Where examples could stand too, a JSON file is a config only if it is a run's, or holds nothing but options."""
    if not (could_be_data and word.endswith(".json")):
        return word.endswith(CONFIG_SUFFIXES)
    try:
        content = read_config_file(word) if os.path.getsize(word) < 1e6 else {}
    except (UserError, OSError):
        return False
    return is_run(content) or (bool(content) and all(our_name(key) in FIELDS for key in content))


def with_our_names(content: dict[str, Any], file: str, command: str) -> dict[str, Any]:
    """A file may hold the options of any command, so that one file serves a whole job."""
    values = {our_name(str(key)): value for key, value in content.items()}
    if unknown := [name for name in values if name not in FIELDS]:
        raise UserError("\n".join(f"unknown option {name} in {file}; {advice_for(name, command)}" for name in unknown))
    return values


# A run's config.json


def is_run(content: dict[str, Any]) -> bool:
    return "fingerprints" in content


def stored_run(folder: Path) -> dict[str, Any]:
    """The content of the folder's config.json, or nothing if it is not a run's."""
    stored = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    return stored if is_run(stored) else {}


def resolved_options(stored: dict[str, Any]) -> dict[str, Any]:
    """The options as a run resolved them, less those that only describe its model, its machine or one launch."""
    asked = stored.get("asked", {})
    left_out = {"max_time", *(name for name in CHOSEN_FOR_THE_MACHINE if name not in asked)}
    if stored["init"] != "scratch":
        left_out |= set(MODEL_SIZES) - ({"n_head"} if os.path.isfile(stored["init"]) else set())
    if stored["tokenizer"] == stored["init"]:
        left_out.add("tokenizer")
    if stored["template"] == "file":  # a prepared folder's own
        left_out.add("template")
    values = {name: value for name, value in stored.items() if name in FIELDS and name not in left_out}
    if len(stored["val_dataset"] or stored["dataset"]) > 1:  # the stored size is then the sum over the sets
        values["val_size"] = asked.get("val_size")
    return values


def remembered_options(run: Path) -> dict[str, Any]:
    """What the run in this folder was asked for, or nothing if it holds no run. Older runs did not store that."""
    if not (stored := stored_run(run)):
        return {}
    if "asked" not in stored:
        return resolved_options(stored)
    values = {name: value for name, value in stored["asked"].items() if name in FIELDS and name != "max_time"}
    for name, value in values.items():
        paths = [str(item) for item in (value if isinstance(value, list) else [value])]
        if any(os.path.isabs(path) and not os.path.exists(path) for path in paths):
            values[name] = stored.get(name, value)  # the files have moved, so try their paths as they were typed
    return values


def run_behind(init: str) -> Path | None:
    """The run whose folder `init` is or lies in, as its model, its adapter and its checkpoints do."""
    path = Path(init).resolve()
    return next((folder for folder in [path, *path.parents[:2]] if path.exists() and stored_run(folder)), None)


def options_of_run(run: Path) -> Options:
    return Options(**remembered_options(run))


def on_top_of_run(run_values: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """A new length replaces the run's in either unit. Otherwise its max_steps would cap a greater num_epochs."""
    replaced = RUN_LENGTH if RUN_LENGTH & values.keys() else set()
    return {name: value for name, value in run_values.items() if name not in replaced} | values


# The command line


def help_text(command: str, description: str | None) -> str:
    sources = "[SOURCE ...] " if command == "prepare" else ""
    lines = [f"usage: {command} {sources}[CONFIG.py|.yaml|.json ...] [--option value ...]", "", description or ""]
    for name, spec in FIELDS.items():
        if command not in spec.metadata["commands"]:
            continue
        choices = get_args(spec.type) if get_origin(spec.type) is Literal else ()
        value = "|".join(choices) or ("[false]" if is_switch(name) else "X ..." if is_list(name) else "X")
        default = ",".join(spec.default) if isinstance(spec.default, tuple) else spec.default
        meaning = spec.metadata["help"] + (f" ({default})" if default else "")
        lines += textwrap.wrap(f"  --{name} {value} ".ljust(36) + meaning, 120, subsequent_indent=" " * 36)
    return "\n".join(lines)


def option_named(flag: str, command: str) -> str:
    name = our_name(flag)
    if name not in FIELDS:
        raise UserError(f"unknown option {name} in {command}; {advice_for(name, command)}")
    if command not in (commands := FIELDS[name].metadata["commands"]):
        raise UserError(f"{flag} is an option of {' and '.join(commands)}, not of {command}")
    return name


def take_value(name: str, words: list[str]) -> Any:
    """Removes from the front of `words` those that belong to the option `name`."""
    has_value = words and not FLAG.fullmatch(words[0])
    if is_switch(name) and (not has_value or "." in words[0] or "/" in words[0]):  # a file's name comes next
        return True
    if not has_value:
        raise UserError(f"--{name} needs a value; if that starts with a dash, write --{name}=VALUE")
    if not is_list(name):
        return words.pop(0)
    items = [words.pop(0)]
    while words and not FLAG.fullmatch(words[0]) and not is_config_file(words[0], could_be_data=True):
        items.append(words.pop(0))
    return items


def read_words(command: str, arguments: list[str], description: str | None) -> tuple[list[str], dict[str, Any]]:
    """The config files' names, and the flags' values. A repeated flag adds to a list, and replaces any other value."""
    files: list[str] = []
    flags: dict[str, Any] = {}
    words = list(arguments)
    while words:
        word = words.pop(0)
        if word in ("-h", "--help"):
            print(help_text(command, description))
            sys.exit(0)
        if flag := FLAG.fullmatch(word):
            name = option_named(flag[1], command)
            value = tidy(name, take_value(name, words) if flag[2] is None else flag[2])
            flags[name] = flags.get(name, ()) + value if is_list(name) else value
        elif is_config_file(word, could_be_data=command == "prepare"):
            files.append(word)
        elif command == "prepare":
            flags["dataset"] = flags.get("dataset", ()) + tidy("dataset", word)
        else:
            raise UserError(f"{word} is neither an option (--name value) nor a config file (.py, .yaml or .json)")
    return files, flags


def parse(command: str, arguments: list[str], description: str | None = None) -> Options:
    files, flags = read_words(command, arguments, description)
    run_values: dict[str, Any] = {}  # a run's, and those of the files before it
    values: dict[str, Any] = {}  # all that comes later
    for file in files:
        content = read_config_file(file)
        if is_run(content):
            run_values, values = values | resolved_options(content), {}
        else:
            values |= with_our_names(content, file, command)
    values |= flags
    # A command that names a model or data stands by itself, so that a run can refuse it for whatever it changes.
    only_names_a_run = values.get("output_dir") and not run_values and not values.keys() & {"init", "dataset"}
    if command == "finetune" and only_names_a_run and (run_values := remembered_options(Path(values["output_dir"]))):
        say(f"Using the options that {values['output_dir']} was started with.")
    values = {name: tidy(name, value) for name, value in on_top_of_run(run_values, values).items()}
    if command != "finetune":  # a config file may be a training job's
        values = {name: value for name, value in values.items() if name not in SPLITS_TRAINING}
    if command == "score" and not values.get("dataset"):
        values["dataset"] = ()  # stands for the validation set of the model's run
    options = Options(**values)
    if not options.use_peft and any(name.startswith("lora_") for name in flags):
        raise UserError("the lora_ options do nothing without LoRA; add --use_peft")
    return options


def from_command_line(command: str, description: str | None) -> Options:
    """Scripts call this above their heavy imports, so that --help and a mistyped option answer at once."""
    with short_errors():
        return parse(command, sys.argv[1:], description)
