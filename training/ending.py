"""How a launch ends: paused, or finished with its model saved."""

from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from config import ModelOptions
from pretrained.architectures import tensor_shapes
from pretrained.checkpoint_files import is_whole
from pretrained.model_card import write_model_card
from pretrained.read import merged, open_weights
from pretrained.write import write_description, write_model, write_state_dict
from training.checkpoint import Checkpoints
from training.log import Log, plot_losses
from training.run_folder import RunFolder
from training.stop import Stopper
from training.validate import Validator
from util import atomic_folder, command_line, is_main_rank, say


def pause(checkpoints: Checkpoints, stopper: Stopper, log: Log) -> dict[str, Any]:
    checkpoints.save(log)
    signal, step = max(checkpoints.device.gather(stopper.signal)), checkpoints.progress.step
    if not signal:  # max_time, which leaves time to spare
        save_model(checkpoints, log)
    log.note(f"Paused after step {step}. To go on: {log.resume_command}")
    if signal:
        raise SystemExit(128 + signal)
    return {"steps": step, "paused": True, "folder": str(checkpoints.run.path)}


def finish(checkpoints: Checkpoints, validator: Validator, log: Log) -> dict[str, Any]:
    progress, device = checkpoints.progress, checkpoints.device
    after = progress.validations[-1] if progress.validations else {}
    if validator.recipe.patience:
        after = go_back_to_the_best(checkpoints, log)
    prompts, answers = validator.sample_answers()  # before saving, since it refuses a model that has diverged
    save_model(checkpoints, log)
    summary = {
        "steps": progress.step,
        "before": progress.validations[0] if progress.validations else {},
        "after": after,
        "answers": [
            {"prompt": prompt, "before": before, "after": now}
            for prompt, before, now in zip(prompts, progress.answers_before or [], answers, strict=False)
        ],
        "peak_memory_bytes": device.gather(device.peak_memory()),
    }
    device.on_main(lambda: mark_finished(checkpoints.run, summary))
    return summary


def mark_finished(run: RunFolder, summary: dict[str, Any]) -> None:
    for folder in filter(Path.exists, (run["model"], run["adapter"])):
        write_model_card(folder, run.settings, summary)
    run.write("summary", summary)


def go_back_to_the_best(checkpoints: Checkpoints, log: Log) -> dict[str, Any]:
    """Returns the validation of the weights that the model then has."""
    checkpoints.save(log)  # the last step, so that a failure from here on cannot save other weights under its name
    for row in sorted(checkpoints.progress.validations, key=lambda row: row["val_loss"]):
        path = checkpoints.run.checkpoint(row["step"])
        if row["step"] == checkpoints.progress.step:
            break
        if checkpoints.device.on_main(partial(is_whole, path)):
            checkpoints.load_tensors(path)
            break
        log.note(f"Step {row['step']} validated better, but its checkpoint is damaged or gone.")
    log.note(f"The model to keep is that of step {row['step']}.")
    return row


def save_model(checkpoints: Checkpoints, log: Log) -> None:
    """The adapter comes first: it holds all that was learnt, and does not need the base's files."""
    run, device, template = checkpoints.run, checkpoints.device, checkpoints.template
    weights = checkpoints.current_weights()
    # A split model's tensors are gathered by all ranks together, in this order, even if rank 0 fails to write them.
    to_gather = deque(tensor_shapes(weights.config) if device.splits_model and not weights.adapter else ())

    def read(name: str) -> Tensor:
        if to_gather:
            to_gather.remove(name)
        return weights.read(name)

    def write() -> None:
        if weights.adapter:
            with atomic_folder(run["adapter"]) as draft:
                write_description(draft, weights, template)
        with atomic_folder(run["model"]) as draft:
            write_model(draft, merged(replace(weights, read=read)), template)
        if weights.file_layout:
            saved = replace(weights, read=open_weights(str(run["model"]), ModelOptions()).read)
            write_state_dict(run["state_dict"], saved, weights.file_layout)
        try:
            plot_losses(run)
        except Exception as error:  # a picture is not worth an unfinished run
            log.note(f"{run['plot']} was not drawn: {error}")

    with device.failing_together():
        try:
            if device.rank == 0:
                write()
        finally:
            while to_gather:
                read(to_gather[0])


def already_finished(run: RunFolder, summary: dict[str, Any]) -> dict[str, Any]:
    say(f"{run.path} holds this run, finished. Nothing was changed.")
    return summary | {"folder": str(run.path)}


def announce(run: RunFolder, summary: dict[str, Any]) -> dict[str, Any]:
    if is_main_rank():
        print_summary(summary)
        try_it = command_line("sample", "--init", str(run.path), "--prompt", "Name three colours.")
        print(f"\nThe model is in {run['model']}. Try it:\n  {try_it}")
    return summary | {"folder": str(run.path)}


def print_summary(summary: dict[str, Any]) -> None:
    def shown(words: str) -> str:
        return repr(words[:300] + "..." * (len(words) > 300))

    for example in summary["answers"]:
        print(f"\nPrompt: {shown(example['prompt'])}")
        print(f"Before: {shown(example['before'])}\nAfter:  {shown(example['after'])}")
    print()
    before, after = summary["before"], summary["after"]
    for name in (name for name in before if name in after and name != "step"):
        title = name.replace("val_loss", "Validation loss")
        print(f"{title}: {round(before[name], 4)} before, {round(after[name], 4)} after")
