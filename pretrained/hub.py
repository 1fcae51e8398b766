"""Finds a model's files, in a local folder or on the Hugging Face hub."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from util import UserError, say_once, write_atomically

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w.-]*(/\w[\w.-]*)*)?")  # [OWNER/]NAME[@REVISION]
TIMEOUT = 8  # seconds, for a request that is not a download


class NoConnection(UserError):
    """The hub gave no answer at all, not even an error."""


class NoSuchFile(UserError):
    """The hub answered that it has no such file."""

    def __init__(self, message: str, is_from_a_mirror: bool) -> None:
        super().__init__(message)
        self.is_from_a_mirror = is_from_a_mirror


def model_folder(folder: Path) -> Path:
    """A run folder stands for its finished model, or else for its newest checkpoint."""
    newest = max(folder.glob("checkpoints/step-*"), default=None)
    if newest and not (folder / "summary.json").exists():  # an earlier pause may have left an older model/
        return newest
    if not any(folder.glob("*.safetensors")) and not any(folder.glob("*.bin")):
        for saved in ("model/config.json", "adapter/adapter_config.json"):
            if (folder / saved).exists():
                return (folder / saved).parent
    return folder


def newest_run() -> str:
    runs = [run for run in Path("runs").glob("*") if model_folder(run) != run]
    if not runs:
        raise UserError("runs/ holds no trained model; name one with --init, or train one with finetune.py")
    return str(max(runs, key=lambda run: model_folder(run).stat().st_mtime))


def is_hub_name(name: str) -> bool:
    is_file_name = name.endswith((".pt", ".pth", ".bin", ".safetensors"))
    return bool(HUB_NAME.fullmatch(name)) and not is_file_name and not Path(name).exists()


def split_revision(name: str) -> tuple[str, str | None]:
    """NAME@REVISION -> its two parts. An @ in a path is part of the path."""
    repo, _, revision = name.partition("@")
    return (repo, revision) if revision and is_hub_name(name) else (name, None)


def find_file(model: str, filename: str) -> Path | None:
    """One file of a folder or a hub model, or None where the model has no such file."""
    if Path(model).is_dir():
        path = model_folder(Path(model)) / filename
        return path if path.exists() else None
    if not is_hub_name(model):
        raise UserError(f"{model} does not exist; give a hub name, a model's folder, a run or a checkpoint file")
    return download(model, filename)


def full_name(model: str) -> str:
    """Names the same files from any working folder, and after the hub's repo has moved on."""
    if not is_hub_name(model):
        return str(model_folder(Path(model)).resolve())
    repo = open_repo(model, "model")
    return f"{repo.id}@{repo.version}"


def download(repo: str, filename: str, repo_type: str = "model") -> Path | None:
    """One file of NAME or NAME@REVISION, or None where the repo has no such file."""
    return open_repo(repo, repo_type).download(filename)


def list_files(repo: str, repo_type: str = "model") -> list[str]:
    """The files of the revision that `download` reads."""
    return open_repo(repo, repo_type).list_files()


class Repo:
    """One commit of a hub repo: the one in the cache, or else the one that the hub first answers with.

    The cache is asked first, so a run starts sooner, works offline, and resumes on the same files."""

    def __init__(self, name: str, repo_type: str) -> None:
        from huggingface_hub import constants

        self.id, _, revision = name.partition("@")
        self.revision, self.type = revision or "main", repo_type
        self.cache = Path(constants.HF_HUB_CACHE, f"{repo_type}s--{self.id.replace('/', '--')}")
        self.offline = constants.HF_HUB_OFFLINE
        self.ref = self.cache / "refs" / self.revision
        self.commit = self.revision if re.fullmatch("[0-9a-f]{40}", self.revision) else None
        if self.ref.is_file():
            self.commit = self.ref.read_text().strip()

    @property
    def version(self) -> str:
        return self.commit or self.revision

    @property
    def cached_files(self) -> list[str]:
        snapshot = self.cache / "snapshots" / self.version
        return sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file())

    def pin(self, commit: str | None) -> None:
        if commit and not self.commit:
            self.commit = commit
            remember(self.ref, commit)

    def download(self, filename: str) -> Path | None:
        import huggingface_hub as hub

        with self.errors_explained():
            cached = hub.try_to_load_from_cache(self.id, filename, revision=self.version, repo_type=self.type)
        if cached is not None:  # the cache also knows which files do not exist
            return Path(cached) if isinstance(cached, str) else None
        if self.offline and self.cached_files:
            return None
        try:
            return self.fetch(filename, self.version)
        except NoSuchFile:
            if self.commit:
                remember(self.cache / ".no_exist" / self.commit / filename, "")
        except NoConnection:
            # We fetch a model's weights last, so a cache that has them has the rest.
            if self.type != "model" or not any(name.endswith((".safetensors", ".bin")) for name in self.cached_files):
                raise
            say_once(f"The hub cannot be reached, so {self.id} is read from the cache alone.")
            self.offline = True
        return None

    def fetch(self, filename: str, revision: str) -> Path:
        import huggingface_hub as hub

        try:
            with self.errors_explained():  # hf_hub_download retries for minutes, so one short request comes first
                url = hub.hf_hub_url(self.id, filename, revision=revision, repo_type=self.type)
                commit = hub.get_hf_file_metadata(url, timeout=TIMEOUT).commit_hash
        except NoSuchFile as error:
            if error.is_from_a_mirror and revision != self.revision:  # some mirrors serve branches, and no commits
                return self.fetch(filename, self.revision)
            raise
        self.pin(commit)
        if commit == self.commit:
            with self.errors_explained():
                path = Path(hub.hf_hub_download(self.id, filename, revision=revision, repo_type=self.type))
            if self.commit in path.parts:
                return path
        raise UserError(f"{self.id} has changed since it was cached; run `hf download {self.id}`, and try again")

    def list_files(self) -> list[str]:
        import huggingface_hub as hub

        if (listing := self.cache / f"files-{self.commit}.json").is_file():
            return json.loads(listing.read_bytes())
        if self.offline and self.cached_files:
            return self.cached_files
        revision = None if self.version == "main" else self.version
        with self.errors_explained():
            info: Any = hub.repo_info(self.id, revision=revision, repo_type=self.type, timeout=TIMEOUT)
        self.pin(info.sha)
        names = sorted(file.rfilename for file in info.siblings or [])
        if self.commit:
            remember(self.cache / f"files-{self.commit}.json", json.dumps(names))
        return names

    @contextmanager
    def errors_explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            raise UserError(
                f"{self.id} is gated: accept its terms at huggingface.co/{self.id}, then run `hf auth login`"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise UserError(
                f"{self.id} is neither a local path nor on the hub; check the name, or run `hf auth login` if it is "
                "private"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise UserError(
                f"{self.id} has no revision {self.version} on the hub; name one as {self.id}@REVISION"
            ) from error
        except Exception as error:  # each version of the library has its own HTTP client, with its own errors
            cause = error.__cause__ or error
            reason = str(cause).strip().partition("\n")[0]
            message = f"cannot get {self.id} from the hub ({reason}); check the name and network, or give a path"
            if (response := getattr(cause, "response", None)) is None:
                is_local = isinstance(cause, OSError) and cause.errno is not None  # such as a full disk
                raise (UserError if is_local else NoConnection)(message) from error
            if response.status_code == 404:
                self.pin(response.headers.get("x-repo-commit"))
                raise NoSuchFile(message, "x-error-code" not in response.headers) from error
            raise UserError(message) from error


open_repo = cache(Repo)  # once a launch, so that all its files are of one commit


def remember(path: Path, text: str) -> None:
    """Adds a record to the hub's cache, which may be read-only."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text)
