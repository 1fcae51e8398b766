"""Finds the files that a dataset's name stands for: a path, a named set, or an hf:// path."""

import os
import re
import zipfile
import zlib
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from filelock import FileLock

from corpus.folders import DATA_FILE, choose_files, read_configs
from corpus.split import digest
from pretrained.hub import download, list_files
from util import UserError, atomic_folder, read_json

DATA_FOLDER = Path("finetune_data")
NAMED_SETS = ("alpaca", "gsm8k", "grammar", "sample", "custom")
ALPACA_PLACES = (DATA_FOLDER / "alpaca.parquet", Path("dataset/alpaca_data.json"))
ALPACA_ON_HUB = "tatsu-lab/alpaca", "data/train-00000-of-00001-a09b74b3ef9c3b56.parquet"


@dataclass
class Source:
    name: str
    train: list[Path]
    val: list[Path] = field(default_factory=list)  # its own validation split
    archives: list[Path] = field(default_factory=list)  # the zip files that these were unpacked from
    is_named: bool = False  # a named set holds out the same rows at any context length, since score.py uses them

    def splits(self) -> dict[str, list[Path]]:
        return {"train": self.train, "val": self.val}


def stamps_of(files: list[Path]) -> list:
    """Any edit changes these, even one that keeps the size and sets the modification time back."""
    return [[stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for stat in map(os.stat, files)]


def lock_on(folder: Path) -> FileLock:
    """Ranks that want the same folder queue here, and the first writes it. The lock dies with its process."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(folder.with_name(f".{folder.name}.lock"))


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


def find_in_folder(dataset: str, folder: Path, name: str) -> Source:
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    train, val = choose_files(dataset, names, read_configs(folder / "README.md" if "README.md" in names else None))
    return Source(name, [folder / file for file in train], [folder / file for file in val])


def find_in_zip(dataset: str, archive: Path) -> Source:
    folder = DATA_FOLDER / "cache" / f"{archive.name}-{digest(str(archive.absolute()), stamps_of([archive]))}"
    with lock_on(folder):
        if not folder.exists():
            try:
                with atomic_folder(folder) as draft, zipfile.ZipFile(archive) as files:
                    files.extractall(draft)
            except (zipfile.BadZipFile, RuntimeError, zlib.error) as error:  # RuntimeError: it needs a password
                raise UserError(f"cannot unpack {dataset} ({error}); give the file that it holds") from error
    return replace(find_in_folder(dataset, folder, DATA_FILE.sub("", archive.stem)), archives=[archive])


def find_on_hub(dataset: str) -> Source:
    match = re.fullmatch(r"hf://(?:datasets/)?([\w.-]+/[\w.-]+(?:@[\w.-]+)?)(?:/(.*?))?/?", dataset)
    if not match:
        raise UserError(f"{dataset} must look like hf://datasets/OWNER/NAME, perhaps with a folder, file or pattern")
    repo, inside = match[1], match[2] or ""
    if DATA_FILE.search(inside) and "*" not in inside:
        return Source(DATA_FILE.sub("", PurePosixPath(inside).name), [from_hub(repo, inside)])
    names = list_files(repo, "dataset")
    configs = read_configs(download(repo, "README.md", "dataset") if "README.md" in names else None)
    if inside:  # the name of a config, or else a folder or pattern
        configs = [config for config in configs if config.get("config_name") == inside]
        names = [name for name in names if configs or fnmatch(name, inside) or fnmatch(name, f"{inside}/*")]
    train, val = ([from_hub(repo, name) for name in split] for split in choose_files(dataset, names, configs))
    return Source(re.split("[/@]", repo)[1], train, val)


def find_source(dataset: str) -> Source:
    name, path = named_set(dataset), Path(dataset).expanduser()
    if name == "alpaca":
        return Source(name, find_alpaca(), is_named=True)
    if name == "sample":
        return Source(name, [Path(__file__).parent.parent / "examples" / "sample.jsonl"], is_named=True)
    if name == "gsm8k":
        train, test = (from_hub("openai/gsm8k", f"main/{split}-00000-of-00001.parquet") for split in ("train", "test"))
        return Source(name, [train], [test], is_named=True)
    if name == "grammar":
        train, test = (Path(f"datasets_grammar/grammar_{split}.csv") for split in ("train", "validation"))
        if not train.is_file():
            raise UserError(f"the grammar set belongs at {train}, with the columns input and target; put it there")
        return Source(name, [train], [test] if test.is_file() else [], is_named=True)
    if name == "custom":
        return Source(name, [])
    if dataset.startswith("hf://"):
        return find_on_hub(dataset)
    if is_prepared(path):
        raise UserError(f"{dataset} is already prepared, and holds tokens; give the file that it was made from")
    if path.is_dir():
        return find_in_folder(dataset, path, path.resolve().name)
    if not path.is_file():
        raise UserError(
            f"there is no file {dataset}; give a path, an hf:// path, or one of {', '.join(NAMED_SETS[:4])}"
        )
    if path.suffix.lower() == ".zip":
        return find_in_zip(dataset, path)
    return Source(DATA_FILE.sub("", path.name) if DATA_FILE.search(path.name) else path.stem, [path])
