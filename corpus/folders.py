"""Sorts the files of a folder or a hub dataset into training and validation, as the `datasets` library names them."""

import re
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

from util import UserError, say

DATA_FILE = re.compile(r"\.(parquet|arrow|feather|jsonl?|ndjson|csv|tsv|xlsx|txt|md)(\.(gz|bz2|xz|zst))?$", re.I)
PROSE_FILE = re.compile(r"\.(txt|md)(\.\w+)?$", re.I)
ABOUT_THE_DATA = re.compile(
    r"(^|/)(\.|~\$|__MACOSX|readme|licen[cs]e|cache-\w+\.arrow|state\.json)|_(infos?|dict)\.json", re.I
)
TRAIN_WORDS = "train|training"
VAL_WORDS = ("validation|valid|val|dev", "eval|evaluation", "test|testing")  # the first that is there validates
SHARD_NUMBER = re.compile(r"(?<=-)[0-9a-f]{16}|\d+")
VERSION_OR_SIZE = re.compile(r"(?<![a-z])(?:v|version[-_ ]?)\d+(?:[._]\d+)*|(?<![a-z\d])\d+[km](?![a-z\d])")


def named(words: str, names: list[str]) -> list[str]:
    return [name for name in names if re.search(f"(?<![a-z])({words})(?![a-z])", name.lower())]


def are_rivals(names: list[str]) -> bool:
    """Shards of one set differ only in their numbers. Versions and sizes, such as v2 and 10k, are sets of their own."""
    paths = [PurePosixPath(name.lower()) for name in names]
    kinds = {(path.parent, SHARD_NUMBER.sub("", path.name), *VERSION_OR_SIZE.findall(path.name)) for path in paths}
    are_sizes = all(re.search(r"(?<!\d)[1-9]\d*0\.", path.name) for path in paths)  # train_100 and train_500
    return len(kinds) > 1 or (are_sizes and len(names) > 1)


def split_by_name(dataset: str, names: list[str]) -> tuple[list[str], list[str]]:
    names = [name for name in names if not PROSE_FILE.search(name)] or names
    in_data = [name for name in names if name.startswith("data/")]
    on_top = [name for name in names if "/" not in name]
    by_split = [name for name in names if named("|".join([TRAIN_WORDS, *VAL_WORDS]), [name.partition("/")[0]])]
    places = (on_top, in_data, by_split if on_top else names)
    names = next((some for some in places if named(TRAIN_WORDS, some)), on_top or in_data or names)
    held = [found for words in VAL_WORDS if (found := named(words, names))]
    train = named(TRAIN_WORDS, names) or sorted(set(names).difference(*held)) or (held.pop(0) if held else [])
    if not train:
        raise UserError(f"{dataset} holds no parquet, Arrow, JSON, CSV, xlsx or text file")
    if are_rivals(train) and not PROSE_FILE.search(train[0]):
        raise UserError(f"{dataset} holds several sets ({some_of(train)}); give the path of each one that you want")
    return train, [name for name in (held[0] if held else []) if name not in train]


def split_by_config(dataset: str, names: list[str], config: dict[str, Any]) -> tuple[list[str], list[str]]:
    """`data_files` is a pattern, a list of them, or a list of {split, path}."""
    folder = PurePosixPath(config.get("data_dir", ""))
    splits: dict[str, list[str]] = {}
    for entry in as_list(config.get("data_files", "*")):
        split, patterns = (entry.get("split", "train"), entry.get("path")) if isinstance(entry, dict) else ("", entry)
        patterns = [str(folder / str(pattern)).replace("**/", "*") for pattern in as_list(patterns)]
        splits.setdefault(split, []).extend(name for name in names if any(fnmatch(name, each) for each in patterns))
    if "data_files" not in config:
        return split_by_name(dataset, splits[""])
    train, val = split_by_name(dataset, list(splits)) if len(splits) > 1 else (list(splits), [])
    if not (train and splits[train[0]]):
        raise UserError(f"{dataset} lacks the files that its README.md lists; give the path of a file")
    return [name for split in train for name in splits[split]], [name for split in val for name in splits[split]]


def as_list(value: Any) -> list:
    return value if isinstance(value, list) else [value]


def read_configs(readme: Path | None) -> list[dict[str, Any]]:
    """Those in the YAML at the top of a dataset's README.md."""
    if not (readme and (top := re.match(rb"\s*---\s*\n(.*?)\n---", readme.read_bytes(), re.DOTALL))):
        return []
    import yaml

    try:
        return [dict(config) for config in yaml.safe_load(top[1]).get("configs", [])]
    except (yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
        raise UserError(f"cannot read the configs at the top of {readme}; mend them, or give a file's path") from error


def some_of(names: list[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6:,} more" if len(names) > 6 else "")


def choose_files(dataset: str, names: list[str], configs: list[dict[str, Any]]) -> tuple[list[str], list[str]]:
    """The training and the validation files. Says which they are, and which are not used."""
    names = sorted(name for name in names if DATA_FILE.search(name) and not ABOUT_THE_DATA.search(name))
    defaults = [config for config in configs if config.get("default") or config.get("config_name") == "default"]
    if len(configs := defaults[:1] or configs) > 1:
        listed = some_of([str(config.get("config_name")) for config in configs])
        raise UserError(f"{dataset} holds several sets ({listed}); give the path of the one that you want")
    train, val = split_by_config(dataset, names, configs[0]) if configs else split_by_name(dataset, names)
    uses = {"using": train, "validating on": val, "not using": sorted(set(names).difference(train, val))}
    say(f"{dataset}: " + "; ".join(f"{use} {some_of(files)}" for use, files in uses.items() if files))
    return train, val
