"""Finds the files that a dataset's name stands for: a path, a named set, or an hf:// path."""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from pretrained.hub import download
from util import UserError, read_json

DATA_FOLDER = Path("finetune_data")
NAMED_SETS = ("alpaca", "gsm8k", "grammar", "sample", "custom")
ALPACA_PLACES = (DATA_FOLDER / "alpaca.parquet", Path("dataset/alpaca_data.json"))
ALPACA_ON_HUB = "tatsu-lab/alpaca", "data/train-00000-of-00001-a09b74b3ef9c3b56.parquet"
DATA_FILE = re.compile(r"\.(parquet|jsonl?|csv|tsv|xlsx)(\.gz)?$", re.IGNORECASE)


@dataclass
class Source:
    name: str
    train: list[Path]
    val: list[Path] = field(default_factory=list)  # its own validation split


def named_set(dataset: str) -> str | None:
    """A file or prepared folder of the same name comes first."""
    name = dataset.removesuffix("_dataset")
    return name if name in NAMED_SETS and not Path(dataset).is_file() and not is_prepared(dataset) else None


def is_prepared(dataset: str | Path) -> bool:
    return Path(dataset, "meta.json").is_file()


def from_hub(repo: str, filename: str) -> Path:
    path = download(repo, filename, "dataset")
    if path is None:
        raise UserError(f"the hub has no file {filename} in the dataset {repo}")
    return path


def last_alpaca() -> list[Path]:
    """The files that finetune_data/alpaca was prepared from, if it was."""
    folder = DATA_FOLDER / "alpaca"
    return [Path(path) for path in read_json(folder / "meta.json").get("source", [])] if is_prepared(folder) else []


def find_alpaca() -> list[Path]:
    for files in (last_alpaca(), *([place] for place in ALPACA_PLACES)):
        if files and all(path.is_file() for path in files):
            return files
    try:
        return [from_hub(*ALPACA_ON_HUB)]
    except UserError as error:
        raise UserError(
            f"Alpaca is not at {' or '.join(map(str, ALPACA_PLACES))}, and {error}.\n"
            "Give the path of a copy (--dataset PATH), or use the bundled examples (--dataset sample)."
        ) from error


def split_by_name(dataset: str, names: list[str]) -> tuple[list[str], list[str]]:
    """Sorts the files of a folder into training and validation, by the words in their paths."""
    names = sorted(
        name for name in names if DATA_FILE.search(name) and not name.endswith(("_info.json", "_infos.json"))
    )
    train, val, test = (
        [name for name in names if re.search(f"(?<![a-z])({words})(?![a-z])", name.lower())]
        for words in ("train", "validation|valid|val|dev|eval", "test")
    )
    others = [name for name in names if name not in val + test]
    if not train and not others:
        train, val, test = val or test, [], []
    train = train or others
    if not train:
        raise UserError(f"{dataset} holds no parquet, JSON, CSV or xlsx file")
    if len({re.sub(r"\d+|(?<=-)[0-9a-f]{16}", "", name) for name in train}) > 1:  # other than shards of one set
        raise UserError(f"{dataset} holds several sets ({', '.join(train[:6])}); give the path of one")
    return train, [name for name in val or test if name not in train]


def find_on_hub(dataset: str) -> Source:
    match = re.fullmatch(r"hf://(?:datasets/)?([\w.-]+/[\w.-]+)(?:/(.*?))?/?", dataset)
    if not match:
        raise UserError(f"{dataset} must look like hf://datasets/OWNER/NAME, perhaps with a folder, file or pattern")
    repo, inside = match[1], match[2] or ""
    if DATA_FILE.search(inside) and "*" not in inside:
        return Source(DATA_FILE.sub("", PurePosixPath(inside).name), [from_hub(repo, inside)])
    import huggingface_hub

    try:
        names = [file.rfilename for file in huggingface_hub.dataset_info(repo, timeout=8).siblings or []]
    except Exception as error:  # the HTTP client's own errors share no base class with the hub's
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"cannot list {repo} on the hub ({cause}); check the name and network, or give a path"
        ) from error
    train, val = split_by_name(
        dataset, [name for name in names if fnmatch(name, inside) or fnmatch(name, f"{inside}/*".lstrip("/"))]
    )
    return Source(
        repo.partition("/")[2], [from_hub(repo, name) for name in train], [from_hub(repo, name) for name in val]
    )


def find_source(dataset: str) -> Source:
    name, path = named_set(dataset), Path(dataset).expanduser()
    if name == "alpaca":
        return Source(name, find_alpaca())
    if name == "sample":
        return Source(name, [Path(__file__).parent.parent / "examples" / "sample.jsonl"])
    if name == "gsm8k":
        train, test = (from_hub("openai/gsm8k", f"main/{split}-00000-of-00001.parquet") for split in ("train", "test"))
        return Source(name, [train], [test])
    if name == "grammar":
        train, test = (Path(f"datasets_grammar/grammar_{split}.csv") for split in ("train", "validation"))
        if not train.is_file():
            raise UserError(f"the grammar set belongs at {train}, with the columns input and target; put it there")
        return Source(name, [train], [test] if test.is_file() else [])
    if name == "custom":
        return Source(name, [])
    if dataset.startswith("hf://"):
        return find_on_hub(dataset)
    if is_prepared(path):
        raise UserError(f"{dataset} is already prepared, and holds tokens; give the file that it was made from")
    if path.is_dir():
        splits = split_by_name(dataset, [file.name for file in path.iterdir() if not file.name.startswith(".")])
        return Source(path.resolve().name, *([path / name for name in names] for names in splits))
    if not path.is_file():
        raise UserError(
            f"there is no file {dataset}; give a path, an hf:// path, or one of {', '.join(NAMED_SETS[:4])}"
        )
    return Source(DATA_FILE.sub("", path.name) if DATA_FILE.search(path.name) else path.stem, [path])
