"""The commands as functions. Config files come first, and options are keywords:

run = nanosft.finetune(init="gpt2", dataset=[{"question": "...", "answer": "..."}, ...], use_peft=True)
print(nanosft.sample(init=run["folder"], prompt="Name three colours."))

A dataset may be a path, a list of dicts or a DataFrame. Where a command prints an error, these raise `Error`.
"""

from typing import Any

from nanosft.arguments import command_line
from nanosft.process import Error, run

__all__ = ["Error", "export", "finetune", "prepare", "sample", "score"]


def prepare(*sources_and_configs: Any, **options: Any) -> dict[str, Any]:
    """Turns examples into tokens and labels. Returns their counts, and their `folder`."""
    return run("prepare", command_line(sources_and_configs, options))


def finetune(*configs: Any, **options: Any) -> dict[str, Any]:
    """Trains, or resumes the run in `output_dir`. Returns the content of summary.json, and the run's `folder`."""
    return run("finetune", command_line(configs, options))


def sample(*configs: Any, **options: Any) -> Any:
    """Returns the answer to `prompt`, or a row for each of `prompts`."""
    if options.get("chat"):
        raise Error("chat needs a terminal; give the conversation as prompts=[{'messages': [...]}]")
    return run("sample", command_line(configs, options))


def score(*configs: Any, **options: Any) -> dict[str, Any]:
    """Returns the model's figures on `dataset`, or on its run's validation set."""
    return run("score", command_line(configs, options))


def export(*configs: Any, **options: Any) -> dict[str, Any]:
    """Writes `init` to `output_dir` as a Hugging Face folder."""
    return run("export", command_line(configs, options))
