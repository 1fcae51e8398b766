"""What a run shows as it goes: its opening lines, the progress bar, metrics.jsonl, the sinks and the loss plot."""

import json
import math
import os
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from config import RunOptions
from data import Loader, Update
from model import GPT
from training.profiler import Profiler
from training.progress import Progress
from training.recipe import Recipe
from training.run_folder import RunFolder
from training.sinks import Sinks
from util import command_line, every, is_main_rank, printable, say


class Log:
    """Writes nothing on ranks other than 0."""

    def __init__(self, run: RunFolder, progress: Progress, recipe: Recipe, options: RunOptions) -> None:
        self.run, self.progress, self.recipe, self.options = run, progress, recipe, options
        self.active = is_main_rank()
        self.resume_command = command_line("finetune", *sys.argv[1:], *["--output_dir", str(run.path)] * run.is_new)
        self.profiler = Profiler(run, recipe.max_steps - progress.step, self.note) if options.profile else None

    def opening(self, model: GPT, loader: Loader) -> None:
        settings, recipe, layout = self.run.settings, self.recipe, loader.layout
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        share = trained / sum(parameter.numel() for parameter in model.parameters())
        say(
            f"Training {trained:,} parameters ({100 * share:.3g}%) of {settings['init']} on {len(loader.split):,} "
            f"examples: {recipe.max_steps:,} updates of {recipe.batch_size}, at a peak learning rate of "
            f"{recipe.learning_rate:g}, in {self.run.path}.\n"
            f"{settings['hardware']['ranks']} x {settings['hardware']['device']}, {settings['dtype']}, "
            f"{settings['layout']} micro-batches of up to {layout.budget:,} tokens."
        )
        if self.run.is_new:
            say(f"If it is interrupted, this resumes it: {self.resume_command}")
        self.run.record(micro_batch_tokens=layout.budget)

    def __enter__(self) -> "Log":
        if self.active:
            self.file = self.run["metrics"].open("ab", buffering=0)
            self.file.truncate(min(self.progress.metrics_bytes, self.file.tell()))  # the rest is about to happen again
            interval = 0.5 if sys.stderr.isatty() else 10
            steps, step = self.recipe.max_steps, self.progress.step
            self.bar = tqdm(total=steps, initial=step, unit="update", mininterval=interval, dynamic_ncols=True)
            self.sinks = Sinks(self.run, self.options, self.note)
            for row in read_metrics(self.run["metrics"]):
                self.sinks.figures(row)
        if self.profiler:
            self.profiler.step()
        return self

    def __exit__(self, *error: object) -> None:
        if self.profiler:
            self.profiler.stop()
        if self.active:
            self.bar.close()
            self.file.close()
            self.sinks.close()

    def write(self, row: dict[str, Any]) -> None:
        self.file.write(json.dumps(row).encode() + b"\n")
        self.sinks.figures(row)

    def update(self, update: Update, loss: float, lr: float, norm: float, seconds: float) -> None:
        if self.profiler:
            self.profiler.step()
        if not self.active:
            return
        row: dict[str, Any] = {"step": self.progress.step, "loss": loss, "lr": lr, "grad_norm": norm}
        if not math.isfinite(loss + norm):
            row |= {"loss": None, "grad_norm": None}  # JSON has no NaN
        if every(self.options.log_interval, self.progress.step):
            self.write(row | {"examples": update.examples, "tokens": update.tokens, "seconds": seconds})
        self.bar.set_postfix_str(f"loss {loss:.3f}, {update.tokens / seconds:,.0f} tokens/s", refresh=False)
        self.bar.update()

    def validation(self, row: dict[str, Any]) -> None:
        if self.active:
            self.write(row)
            self.note(f"step {row['step']}: " + ", ".join(f"{k} {round(v, 4)}" for k, v in row.items() if k != "step"))

    def answers(self, step: int, prompts: list[str], answers: list[str]) -> None:
        if self.active and prompts:
            pairs = "\n\n".join(f"> {prompt}\n{answer}" for prompt, answer in zip(prompts, answers, strict=True))
            self.sinks.text("answers", pairs, step)

    @staticmethod
    def note(message: str) -> None:
        if is_main_rank():
            tqdm.write(printable(message), file=sys.stderr)

    def sync(self) -> int:
        """Puts metrics.jsonl on disk, and returns its size, for a checkpoint to remember."""
        os.fsync(self.file.fileno())
        return os.fstat(self.file.fileno()).st_size


def read_metrics(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def plot_losses(run: RunFolder) -> None:
    from matplotlib.figure import Figure

    rows, figure = read_metrics(run["metrics"]), Figure(figsize=(7, 4), dpi=120)
    axes = figure.subplots()
    for name, label, style in (
        ("loss", "training", {"alpha": 0.5, "lw": 1}),
        ("val_loss", "validation", {"marker": "o"}),
    ):
        if points := [(row["step"], row[name]) for row in rows if row.get(name) is not None]:
            axes.plot(*zip(*points, strict=True), label=label, **style)  # type: ignore[arg-type]
    axes.set(xlabel="update", ylabel="loss")
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend()
    figure.savefig(run["plot"])
