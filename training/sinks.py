"""Where a run's figures go, beside metrics.jsonl: TensorBoard, and the trackers that --report_to names.

A sink that fails is dropped for the rest of the launch, and one that is slow never holds an update up."""

import importlib.util
import json
import os
import re
import secrets
import shutil
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from config import FIELDS, RunOptions
from training.run_folder import RunFolder
from util import UserError, read_json, write_atomically

Row = dict[str, Any]
SECONDS_TO_CATCH_UP = 20  # at the end of a launch; torchrun kills its workers 30 s after a signal


def figures_in(row: Row) -> dict[str, float]:
    return {name: value for name, value in row.items() if name != "step" and value is not None}


class TensorBoard:
    """It starts empty at every launch, and is given the run so far again."""

    def __init__(self, folder: Path) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary
        from torch.utils.tensorboard import SummaryWriter

        shutil.rmtree(folder, ignore_errors=True)
        self.writer: Any = SummaryWriter(folder, max_queue=1000, flush_secs=10)
        self.summary = Summary

    def figures(self, row: Row) -> None:
        """As one event. With an add_scalar for each, a GPU would wait a millisecond for every update's."""
        values = [{"tag": name, "simple_value": value} for name, value in figures_in(row).items()]
        self.writer.file_writer.add_summary(self.summary(value=values), row["step"])

    def text(self, name: str, content: str, step: int) -> None:
        self.writer.add_text(name, textwrap.indent(content, "    "), step)  # indented, Markdown shows it as it is

    def close(self) -> None:
        self.writer.close()


class WandB:
    def __init__(self, run: RunFolder, options: dict[str, Any], run_id: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # By default it would also upload the console, which quotes the user's examples, and the working folder's state.
        only_figures = wandb.Settings(console="off", save_code=False, disable_git=True, x_disable_meta=True)
        self.id = run_id or secrets.token_hex(8)
        self.tracked = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "nanosft"),
            name=os.environ.get("WANDB_NAME", run.path.resolve().name),
            id=self.id,
            resume="allow",
            dir=run["trackers"],
            config=options,
            allow_val_change=True,
            settings=only_figures,
        )
        self.tracked.define_metric("*", step_metric="step")  # its own counter cannot give one step two rows

    def send(self, rows: list[Row]) -> None:
        for row in rows:
            self.tracked.log({"step": row["step"], **figures_in(row)})

    def close(self, is_finished: bool) -> None:
        self.tracked.finish()


class MLflow:
    def __init__(self, run: RunFolder, options: dict[str, Any], run_id: str | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self.client, self.entities = mlflow.MlflowClient(), mlflow.entities
        self.id = run_id or self.create(run.path.resolve().name)
        self.client.update_run(self.id, status="RUNNING")
        # MLflow refuses to change a parameter, so an option that a later launch changes becomes a tag.
        first, now = self.client.get_run(self.id).data.params, {name: str(value) for name, value in options.items()}
        params = [self.entities.Param(name, value) for name, value in now.items() if name not in first]
        tags = [self.entities.RunTag(name, value) for name, value in now.items() if first.get(name, value) != value]
        self.client.log_batch(self.id, params=params, tags=tags)

    def create(self, name: str) -> str:
        title = os.environ.get("MLFLOW_EXPERIMENT_NAME", "nanosft")
        experiment = self.client.get_experiment_by_name(title)
        experiment_id = experiment.experiment_id if experiment else self.client.create_experiment(title)
        return self.client.create_run(experiment_id, run_name=name).info.run_id

    def send(self, rows: list[Row]) -> None:
        now = int(1000 * time.time())
        metrics = [
            self.entities.Metric(re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_")), value, now, row["step"])
            for row in rows
            for name, value in figures_in(row).items()
        ]
        self.client.log_batch(self.id, metrics=metrics)

    def close(self, is_finished: bool) -> None:
        self.client.set_terminated(self.id, "FINISHED" if is_finished else "KILLED")


TRACKERS: dict[str, type[WandB | MLflow]] = {"wandb": WandB, "mlflow": MLflow}


def check_trackers(options: RunOptions) -> None:
    for name in TRACKERS:
        if name in options.report_to and not importlib.util.find_spec(name):
            raise UserError(f"--report_to {name} needs that package; run pip install {name}")


def place_of(row: Row) -> list[int]:
    """Orders rows: a step's validation follows its update."""
    return [row["step"], int("lr" not in row)]


class Feeder(threading.Thread):
    """Feeds one tracker. A file remembers its run's id and the last row sent, so a resume sends just the rest."""

    def __init__(self, name: str, folder: RunFolder, note: Callable[[str], None]) -> None:
        super().__init__(name=name, daemon=True)
        self.folder, self.note = folder, note
        self.rows: SimpleQueue[Row] = SimpleQueue()
        self.closing = threading.Event()
        self.start()

    def run(self) -> None:
        try:
            self.feed()
        except Exception as error:
            self.note(f"{self.name} failed, and the run goes on without it: {error}")

    def feed(self) -> None:
        run, file = self.folder, self.folder["trackers"] / f"{self.name}.json"
        file.parent.mkdir(exist_ok=True)
        state = read_json(file) if file.exists() else {"id": None, "sent": []}
        options = {name: value for name, value in run.settings.items() if name in FIELDS}
        tracker = TRACKERS[self.name](run, options, state["id"])
        state["id"] = tracker.id
        write_atomically(file, json.dumps(state))
        is_last = False
        while not is_last:
            is_last = self.closing.wait(timeout=2)
            waiting = [self.rows.get() for _ in range(self.rows.qsize())]
            if rows := [row for row in waiting if place_of(row) > state["sent"]]:
                tracker.send(rows)
                state["sent"] = place_of(rows[-1])
                write_atomically(file, json.dumps(state))
        tracker.close(is_finished=run["summary"].exists())


class Sinks:
    def __init__(self, run: RunFolder, options: RunOptions, note: Callable[[str], None]) -> None:
        self.note = note
        self.feeders = [Feeder(name, run, note) for name in TRACKERS if name in options.report_to]
        self.board: TensorBoard | None = None
        with self.dropping_the_board_on_failure():
            self.board = TensorBoard(run["tensorboard"])
        self.text("options", run["config"].read_text(), 0)

    @contextmanager
    def dropping_the_board_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.board = None
            self.note(f"TensorBoard failed, and the run goes on without it: {error}")

    def figures(self, row: Row) -> None:
        for feeder in filter(Feeder.is_alive, self.feeders):
            feeder.rows.put(row)
        if self.board:
            with self.dropping_the_board_on_failure():
                self.board.figures(row)

    def text(self, name: str, content: str, step: int) -> None:
        """It may quote the user's examples, so no tracker gets it."""
        if self.board:
            with self.dropping_the_board_on_failure():
                self.board.text(name, content, step)

    def close(self) -> None:
        deadline = time.monotonic() + SECONDS_TO_CATCH_UP
        for feeder in self.feeders:
            feeder.closing.set()
        if self.board:
            with self.dropping_the_board_on_failure():
                self.board.close()
        for feeder in self.feeders:
            feeder.join(deadline - time.monotonic())
            if feeder.is_alive():
                self.note(f"{feeder.name} has not answered, and may lack some figures. metrics.jsonl has them all.")
