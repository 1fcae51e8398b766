"""The command line -> Options. Defaults come first, then config files in order, then flags."""

import argparse
import difflib
import re
import runpy
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NoReturn, get_args, get_origin

from config import FIELDS, Options
from util import UserError, short_errors

ALIASES = {"model_name": "init"}


def split_at_commas(name: str, value: Any) -> Any:
    if value is None or get_origin(FIELDS[name].type) is not tuple:
        return value
    items = map(str, value if isinstance(value, list | tuple) else [value])
    return tuple(part for item in items for part in ([item] if Path(item).exists() else item.split(",")) if part)


def unknown(name: str, where: str) -> UserError:
    if name in FIELDS:
        return UserError(f"{name} is an option of {' and '.join(FIELDS[name].metadata['commands'])}, not of {where}")
    nearest = difflib.get_close_matches(name, [*FIELDS, *ALIASES], n=1, cutoff=0.4)
    return UserError(
        f"unknown option {name} in {where}; " + (f"did you mean {nearest[0]}?" if nearest else "see --help")
    )


def read_config_file(name: str) -> dict[str, Any]:
    bundled = Path(__file__).parent / name  # so that configs/small.py is found outside the checkout too
    path = Path(name) if Path(name).exists() or not bundled.exists() else bundled
    try:
        assigned = runpy.run_path(str(path))
    except Exception as error:
        raise UserError(f"cannot run the config file {name}: {type(error).__name__}: {error}") from error
    values = {
        ALIASES.get(key, key): value
        for key, value in assigned.items()
        if not key.startswith("_") and not callable(value) and not isinstance(value, ModuleType)
    }
    for key in values.keys() - FIELDS.keys():
        raise unknown(key, name)
    return values


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help")


def make_parser(command: str, description: str | None) -> Parser:
    parser = Parser(
        usage=f"%(prog)s {'[SOURCE ...] ' * (command == 'prepare')}[CONFIG.py ...] [--option value ...]",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for name, spec in FIELDS.items():
        if command not in spec.metadata["commands"]:
            continue
        flags = [f"--{name}", *(f"--{alias}" for alias, target in ALIASES.items() if target == name)]
        choices = get_args(spec.type) if get_origin(spec.type) is Literal else ()
        how: dict[str, Any] = {"metavar": "|".join(choices) or "X"}
        if spec.type is bool or "true" in choices:
            how = {"nargs": "?", "const": True, "metavar": "false"}
        elif get_origin(spec.type) is tuple:
            how["nargs"] = "+"
        default = ",".join(spec.default) if isinstance(spec.default, tuple) else spec.default
        parser.add_argument(
            *flags, help=spec.metadata["help"].replace("%", "%%") + f" ({default})" * bool(default), **how
        )
    return parser


def parse(command: str, arguments: list[str], description: str | None = None) -> Options:
    values: dict[str, Any] = {}
    words = [""]
    for word in arguments:
        if word.endswith(".py") and not word.startswith("--") and words[-1] not in ("--prompt", "--input"):
            values |= read_config_file(word)
        else:
            words.append(re.sub(r"^--([\w-]+)(?==|$)", lambda flag: "--" + flag[1].replace("-", "_"), word))
    flags, rest = make_parser(command, description).parse_known_args(words[1:])
    for word in rest:
        if word.startswith("-"):
            raise unknown(word.lstrip("-").partition("=")[0], command)
        if command != "prepare":
            raise UserError(f"{word} is neither an option nor a config file (*.py); see --help")
    values |= vars(flags) | ({"dataset": rest} if rest else {})
    options = Options(**{name: split_at_commas(name, value) for name, value in values.items()})
    if not options.use_peft and any(name.startswith("lora_") for name in vars(flags)):
        raise UserError("the lora_ options do nothing without LoRA; add --use_peft")
    return options


def from_command_line(command: str, description: str | None) -> Options:
    """Scripts call this above their heavy imports, so that --help and a mistyped option answer at once."""
    with short_errors():
        return parse(command, sys.argv[1:], description)
