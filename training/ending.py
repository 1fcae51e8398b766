"""How a launch ends: paused, or finished with its model saved."""

from functools import partial
from pathlib import Path
from typing import Any

from config import LoraOptions
from device import is_out_of_memory
from loss import NotFinite
from pretrained.architectures import tensor_shapes
from pretrained.checkpoint_files import is_whole
from pretrained.model_card import write_model_card
from pretrained.read import Weights, copied, merged
from pretrained.write import write_description, write_model, write_state_dict
from training.checkpoint import Checkpoints
from training.log import Log, plot_losses
from training.run_folder import RunFolder
from training.saved_weights import saved_in, write_on_main
from training.stop import Stopper
from training.validate import Validator
from util import UserError, atomic_folder, command_line, is_main_rank, remove_folder, say


def pause(checkpoints: Checkpoints, stopper: Stopper, log: Log, merges: bool) -> dict[str, Any]:
    checkpoints.save(log)
    signal, step = max(checkpoints.device.gather(stopper.signal)), checkpoints.progress.step
    if not signal:  # max_time, which leaves time to spare
        save_model(checkpoints, log, merges)
    log.note(f"Paused after step {step}. To go on: {log.resume_command}")
    if signal:
        raise SystemExit(128 + signal)
    return {"steps": step, "paused": True, "folder": str(checkpoints.run.path)}


def finish(checkpoints: Checkpoints, validator: Validator, log: Log, merges: bool) -> dict[str, Any]:
    progress, device = checkpoints.progress, checkpoints.device
    after = progress.validations[-1] if progress.validations else {}
    if validator.recipe.patience:
        after = go_back_to_the_best(checkpoints, log)
    # Weights that no validation has tried must answer first, since that refuses a model that has diverged.
    answers = None if after else compare_answers(validator, log)
    save_model(checkpoints, log, merges)
    summary = {"steps": progress.step, "before": progress.validations[0] if after else {}, "after": after}
    if best := validator.best.settle(after):
        summary["best"] = best
    device.on_main(lambda: mark_finished(checkpoints.run, summary | {"answers": []}))

    # The run is safe, so what follows can cost no work.
    summary["answers"] = compare_answers(validator, log) if answers is None else answers
    summary["peak_memory_bytes"] = device.gather(device.peak_memory())
    device.on_main(lambda: checkpoints.run.write("summary", summary))
    return summary


def compare_answers(validator: Validator, log: Log) -> list[dict[str, str]]:
    try:
        prompts, answers = validator.sample_answers()
    except Exception as error:
        if isinstance(error, NotFinite) or log.run.device.world_size > 1:  # the other ranks would wait for this one
            raise
        log.note(f"The sample answers are left out: {error!r}")
        return []
    triples = zip(prompts, log.progress.answers_before or [], answers, strict=False)
    return [{"prompt": prompt, "before": before, "after": now} for prompt, before, now in triples]


def mark_finished(run: RunFolder, summary: dict[str, Any]) -> None:
    for folder in filter(Path.exists, (run["model"], run["adapter"])):
        write_model_card(folder, run.settings, summary)
    if "best" in summary:
        write_model_card(run["best"], run.settings, summary | {"after": summary["best"]})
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


def bytes_to_save(weights: Weights, options: LoraOptions) -> int:
    """What the finished run's model/ and adapter/ will take. It also refuses a --merge that would leave no model."""
    if options.merge is False and not options.use_peft:
        raise UserError("--merge false leaves a LoRA adapter unmerged; add --use_peft, or drop it")
    if weights.source == "scratch" and not options.merges:
        raise UserError("an adapter is of no use without its base, and a random base is not saved; pass --merge true")
    adapter = sum(tensor.nbytes for tensor in weights.adapter.tensors.values()) if weights.adapter else 0
    return adapter + options.merges * sum(4 * shape.numel() for shape in tensor_shapes(weights.config).values())


def save_model(checkpoints: Checkpoints, log: Log, merges: bool) -> None:
    """The adapter comes first: it holds all that was learnt, and does not need the base's files."""
    run, template = checkpoints.run, checkpoints.template

    def write_whole(weights: Weights) -> None:
        with atomic_folder(run["model"]) as draft:
            write_model(draft, weights, template)
        if weights.file_layout:
            write_state_dict(run["state_dict"], saved_in(run["model"], weights), weights.file_layout)

    def write_adapted(weights: Weights) -> None:
        with atomic_folder(run["adapter"]) as draft:
            write_description(draft, weights, template)
        if not merges:  # an earlier launch may have merged an older adapter
            remove_folder(run["model"])
            return run["state_dict"].unlink(missing_ok=True)
        try:
            write_whole(merged(copied(weights)))
        except (UserError, OSError, RuntimeError, MemoryError) as error:
            raise UserError(
                f"the adapter is safe in {run['adapter']}, but was not merged into its base: "
                f"{'out of memory' if is_out_of_memory(error) else error}. Repeat the command to try again, or add "
                "--merge false to finish without model/"
            ) from error

    write = write_adapted if checkpoints.start.adapter else write_whole
    write_on_main(checkpoints.current_weights(), checkpoints.device, write)
    try:
        if is_main_rank():
            plot_losses(run)
    except Exception as error:  # a picture is not worth an unfinished run
        log.note(f"{run['plot']} was not drawn: {error}")


def already_finished(run: RunFolder, summary: dict[str, Any]) -> dict[str, Any]:
    say(f"{run.path} holds this run, finished. Nothing was changed. A greater --num_epochs or --max_steps extends it.")
    return summary | {"folder": str(run.path)}


def announce(run: RunFolder, summary: dict[str, Any]) -> dict[str, Any]:
    if is_main_rank():
        print_summary(summary)
        if best := summary.get("best"):
            print(
                f"The last model is clearly worse than that of step {best['step']}, whose validation loss was "
                f"{round(best['val_loss'], 4)}. That one is in {run['best']}; --init {run['best']} uses it."
            )
        try_it = command_line("sample", "--init", str(run.path), "--prompt", "Name three colours.")
        kind = "model" if run["model"].exists() else "adapter"
        print(f"\nThe {kind} is in {run[kind]}. Try it:\n  {try_it}")
        if kind == "adapter":
            merge = command_line("export", "--init", str(run.path), "--output_dir", f"{run.path}-merged")
            print(f"To merge it into its base:\n  {merge}")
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
    for name, value in summary.get("test", {}).items():
        print(f"Test {name.removeprefix('test_')}: {round(value, 4)}")
