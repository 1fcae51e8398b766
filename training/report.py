"""What a run shows: the progress bar, metrics.jsonl, TensorBoard, the loss plot and the closing summary."""

import json
import os
import shutil
import sys
import textwrap
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import text
from tqdm import tqdm

from util import is_main_rank


class Report:
    """Does nothing on ranks other than 0."""

    def __init__(self, folder: Path, step: int, steps: int, metrics_bytes: int) -> None:
        self.active = is_main_rank()
        self.smooth_loss: float | None = None
        if not self.active:
            return
        # What was logged after the checkpoint is about to happen again. TensorBoard is rebuilt from what stays.
        self.file = (folder / "metrics.jsonl").open("ab", buffering=0)
        self.file.truncate(min(metrics_bytes, self.file.tell()))
        shutil.rmtree(folder / "tensorboard", ignore_errors=True)
        (folder / "tensorboard").mkdir()
        # Not SummaryWriter, whose thread would compete with the loop and hide a full disk from it.
        self.board = RecordWriter((folder / "tensorboard" / f"events.out.tfevents.{time.time():.0f}").open("wb", 0))
        self.board.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        self.draw_text("options", (folder / "config.json").read_text(), 0)
        for row in read_metrics(folder):
            self.draw(row)
        interval = 0.5 if sys.stderr.isatty() else 10
        self.bar = tqdm(total=steps, initial=step, unit="update", mininterval=interval, dynamic_ncols=True)

    def draw(self, row: dict[str, Any]) -> None:
        values = [Summary.Value(tag=k, simple_value=v) for k, v in row.items() if k != "step" and v is not None]
        self.add_event(Summary(value=values), row["step"])

    def draw_text(self, name: str, content: str, step: int) -> None:
        self.add_event(text(name, textwrap.indent(content, "    ")), step)  # indented, Markdown shows it as it is

    def add_event(self, summary: Any, step: int) -> None:
        self.board.write(Event(wall_time=time.time(), step=step, summary=summary).SerializeToString())

    def write(self, row: dict[str, Any]) -> None:
        self.file.write(json.dumps(row).encode() + b"\n")
        self.draw(row)

    def update(self, row: dict[str, Any], logged: bool) -> None:
        if not self.active:
            return
        if logged:
            self.write(row)
        if row["loss"] is not None:
            self.smooth_loss = 0.9 * (self.smooth_loss or row["loss"]) + 0.1 * row["loss"]
            speed = row["tokens"] / row["seconds"]
            self.bar.set_postfix_str(f"loss {self.smooth_loss:.3f}, {speed:,.0f} tokens/s", refresh=False)
        self.bar.update()

    def validation(self, row: dict[str, Any]) -> None:
        if self.active:
            self.write(row)
            self.note(f"step {row['step']}: " + ", ".join(f"{k} {round(v, 4)}" for k, v in row.items() if k != "step"))

    def answers(self, step: int, prompts: list[str], answers: list[str]) -> None:
        if self.active and prompts:
            pairs = "\n\n".join(f"> {prompt}\n{answer}" for prompt, answer in zip(prompts, answers, strict=True))
            self.draw_text("answers", pairs, step)

    def note(self, message: str) -> None:
        if self.active:
            self.bar.write(message, file=sys.stderr)

    def sync(self) -> int:
        """Puts metrics.jsonl on disk, and returns its size, for a checkpoint to remember."""
        if not self.active:
            return 0
        os.fsync(self.file.fileno())
        return os.fstat(self.file.fileno()).st_size

    def close(self) -> None:
        if self.active:
            self.bar.close()
            self.file.close()
            self.board.close()


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def plot_losses(folder: Path) -> None:
    from matplotlib.figure import Figure

    rows, figure = read_metrics(folder), Figure(figsize=(7, 4), dpi=120)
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
    figure.savefig(folder / "loss.png")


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
