"""Makes a run longer. A finished one first becomes a paused one, so from there on it is an ordinary resume."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from pretrained.checkpoint_files import is_whole
from pretrained.read import Weights
from training.checkpoint import Checkpoints
from training.progress import Progress
from training.recipe import Recipe
from training.run_folder import RunFolder
from training.saved_weights import saved_in
from util import UserError, say


class Extension:
    """Does nothing to a run that is not being extended. Until `resume`, it changes nothing on disk."""

    def __init__(self, run: RunFolder) -> None:
        self.run, self.device, self.summary = run, run.device, run.summary()
        self.old_length = run.stored().get("max_steps", run.settings["max_steps"])
        self.is_asked = run.settings["max_steps"] > self.old_length
        self.model_folder: Path | None = None  # set where no checkpoint is as new as the finished model
        if self.is_asked and self.summary:
            self.model_step = self.summary["after"].get("step", self.summary["steps"])  # with patience, not the last
            self.model_folder = self.device.on_main(self.model_if_newest)

    def model_if_newest(self) -> Path | None:
        if any(is_whole(folder) for folder in self.run.checkpoints() if folder >= self.run.checkpoint(self.model_step)):
            return None
        folder = self.run["adapter" if self.run.settings["use_peft"] else "model"]
        if not folder.exists():
            raise UserError(f"{folder} is gone, and no checkpoint holds its weights; put it back to extend the run")
        return folder

    def starting_weights(self, start: Weights) -> Weights:
        """Where every rank holds the whole model, the others get rank 0's weights on resuming."""
        is_reader = self.device.rank == 0 or self.device.splits_model
        return saved_in(self.model_folder, start) if self.model_folder and is_reader else start

    def resume(self, checkpoints: Checkpoints, recipe: Recipe) -> tuple[Progress, Recipe]:
        if self.summary and self.model_folder:
            answers = [example["before"] for example in self.summary["answers"]]
            checkpoints.progress = Progress(self.model_step, applied=0, answers_before=answers)
        else:
            checkpoints.resume()
        progress = checkpoints.progress
        if not self.is_asked:
            return progress, recipe
        if self.summary:
            self.reopen(checkpoints)
        has_fresh_moments = progress.step > 0 and progress.applied == 0
        warmup = max(2, min(100, (recipe.max_steps - progress.step) // 10)) if has_fresh_moments else 0
        recipe = replace(recipe, extended_at=progress.step, extension_warmup=warmup)
        changed = {name: self.run.settings[name] for name in ("max_steps", "num_epochs", "eval_interval", "asked")}
        self.run.record(**changed, extension={"step": progress.step, "warmup_steps": warmup})
        say(self.describe(recipe))
        return progress, recipe

    def reopen(self, checkpoints: Checkpoints) -> None:
        """Leaves a checkpoint that knows every validation so far, and only then unmarks the run as finished."""
        progress = checkpoints.progress
        validations, size = self.device.on_main(lambda: history(self.run["metrics"], progress.step))
        if self.model_folder or len(validations) > len(progress.validations):
            progress.validations, progress.metrics_bytes = validations, size
            checkpoints.write()
            checkpoints.load_tensors(self.run.checkpoint(progress.step))
        self.device.on_main(self.run["summary"].unlink)

    def describe(self, recipe: Recipe) -> str:
        step, last, warmup = recipe.extended_at, recipe.max_steps, recipe.extension_warmup
        lines = [f"Extending {self.run.path} from {self.old_length:,} to {last:,} updates, after step {step:,}."]
        if warmup:
            lines.append(
                "The finished run did not keep the optimizer's state, so AdamW starts afresh, and the learning rate "
                f"warms up again over {warmup} updates."
            )
        else:
            lines.append("The optimizer's state is kept.")
        lines.append(
            f"The learning rate follows the {recipe.schedule} schedule of the longer run: "
            f"{recipe.lr_at(step + 1):.3g} next, and {recipe.lr_at(last):.3g} at the end."
        )
        if recipe.patience:
            lines.append("Patience counts afresh, and the best model so far is kept unless a better one comes.")
        return "\n".join(lines)


def history(metrics: Path, last_step: int) -> tuple[list[dict[str, Any]], int]:
    """The validations up to this step, and the bytes that the file has up to there."""
    if not metrics.exists():
        raise UserError(f"{metrics} is gone; put it back to extend the run, or start a new one with --init")
    lines = [line for line in metrics.read_bytes().splitlines(keepends=True) if json.loads(line)["step"] <= last_step]
    return [row for row in map(json.loads, lines) if "lr" not in row], sum(map(len, lines))
