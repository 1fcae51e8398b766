"""Finds a model's files, in a local folder or on the Hugging Face hub."""

import re
from functools import cache
from pathlib import Path

from util import UserError

# A cached model opens offline even if the cache has no record that it lacks these.
OFTEN_ABSENT = ("chat_template.jinja", "generation_config.json", "special_tokens_map.json")


def model_folder(folder: Path) -> Path:
    """A run folder stands for its finished model, or else for its newest checkpoint."""
    newest = max(folder.glob("checkpoints/step-*"), default=None)
    if newest and not (folder / "summary.json").exists():  # an earlier pause may have left an older model/
        return newest
    is_run = (folder / "model" / "config.json").exists() and not any(folder.glob("*.safetensors"))
    return folder / "model" if is_run else folder


def newest_run() -> str:
    runs = [run for run in Path("runs").glob("*") if model_folder(run) != run]
    if not runs:
        raise UserError("runs/ holds no trained model; name one with --init, or train one with finetune.py")
    return str(max(runs, key=lambda run: model_folder(run).stat().st_mtime))


def find_file(model: str, filename: str) -> Path | None:
    """One file of a folder or a hub model, or None where the model has no such file."""
    if Path(model).is_dir():
        path = model_folder(Path(model)) / filename
        return path if path.exists() else None
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model) or model.endswith((".pt", ".pth", ".bin", ".safetensors")):
        raise UserError(f"{model} does not exist; give a hub name, a model's folder, a run or a checkpoint file")
    return download(model, filename)


@cache
def download(repo: str, filename: str, repo_type: str = "model") -> Path | None:
    """Asks the cache before the hub: a run starts sooner, works offline, and resumes on the same files."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    cached = hub.try_to_load_from_cache(repo, filename, repo_type=repo_type)
    if cached is not None:
        return Path(cached) if isinstance(cached, str) else None  # the cache also knows which files do not exist
    try:
        # One request with no retries, so that an unreachable hub is reported in seconds.
        reply = hub.get_session().head(hub.hf_hub_url(repo, filename, repo_type=repo_type), timeout=8)
        if reply.status_code == 404 and "x-error-code" not in reply.headers:  # as mirrors answer
            return None
        return Path(hub.hf_hub_download(repo, filename, repo_type=repo_type))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError as error:
        raise UserError(
            f"{repo} is gated: accept its terms at huggingface.co/{repo}, then run `hf auth login`"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(
            f"{repo} is neither a local path nor on the hub; check the name, or run `hf auth login` if it is private"
        ) from error
    except Exception as error:  # the HTTP client's own errors share no base class with the hub's
        if filename in OFTEN_ABSENT and isinstance(hub.try_to_load_from_cache(repo, "config.json"), str):
            return None
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"cannot get {repo} from the hub ({cause}); check the name and network, or give a path"
        ) from error
