"""Scores a model on examples that it was not trained on, and prints the figures as one JSON object.

python score.py --init runs/x --dataset test.jsonl --metrics loss,exact_match,f1
python score.py --init runs/x --dataset test.jsonl --metrics f1 --baseline gpt2 --predictions predictions.jsonl
"""

import flags

if __name__ == "__main__":
    options = flags.from_command_line("score", __doc__)

import json
import math
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from config import Options
from corpus.labels import Labeller
from corpus.open import open_for_scoring
from corpus.split import PreparedSplit, Question
from device import DataParallel, Device
from inference import metrics
from inference.engine import Engine
from inference.generate import NOT_FINITE
from inference.memory import make_layout
from inference.predict import predict
from inference.shots import draw_shots, with_shots
from loss import Loss, summed_loss
from pretrained.build import build_model
from pretrained.hub import newest_run
from pretrained.open import open_pretrained
from pretrained.read import Weights, merged
from pretrained.template import Template
from util import UserError, say, short_errors, write_atomically


@dataclass
class Entry:
    """A model whose weights are not read yet, and the examples in its own tokens."""

    weights: Weights
    split: PreparedSplit
    template: Template
    context: int

    def labeller(self, options: Options) -> Labeller:
        return Labeller(self.template, options, self.context)


def open_entry(init: str, options: Options) -> Entry:
    weights, tokenizer = open_pretrained(init, options)
    context = options.context_length or weights.config.block_size
    return Entry(weights, *open_for_scoring(options, tokenizer, context), context)


def keep_common_rows(entries: list[Entry]) -> None:
    """A row may fit one model's context and not the other's."""
    keys = [[(question.prompt, *question.answers) for question in entry.split.questions()] for entry in entries]
    common = Counter(keys[0]) & Counter(keys[1])
    if not common:
        raise UserError("no row fits both the model and the baseline; score them apart")
    if common.total() < max(map(len, keys)):
        say(f"scoring the {common.total():,} rows that fit both models")
    for entry, own in zip(entries, keys, strict=True):
        seen, keep = Counter[tuple](), []
        for key in own:
            seen[key] += 1
            keep.append(seen[key] <= common[key])
        entry.split = entry.split.where(np.array(keep))


def check_writable(path: Path) -> None:
    """Only earlier predictions may be replaced."""
    if path.exists():
        with path.open("rb") as file:
            opening = file.read(32)
        if opening and not opening.startswith(b'{"prediction": '):
            raise UserError(f"{path} exists, and score.py did not write it; choose another --predictions")
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()


def score(entry: Entry, device: Device, options: Options) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The figures, and each row's prediction with its marks."""
    parallel = DataParallel(device)
    model = build_model(merged(entry.weights), parallel, options, train=False)
    criterion, engine = Loss(model, device), Engine(model, entry.template, device)
    wants_loss = bool({"loss", "perplexity"} & set(options.metrics))
    if options.fast:
        from fast import accelerate_inference

        engine = accelerate_inference(engine, options, criterion if wants_loss else None)
    figures: dict[str, Any] = {"examples": len(entry.split)}
    if wants_loss:
        total, labels = summed_loss(criterion, parallel, entry.split, make_layout(criterion, parallel, options))
        if not total / labels < 700:  # NaN, or more than exp can take
            raise UserError(NOT_FINITE)
        figures |= {"loss": total / labels, "perplexity": math.exp(total / labels)}
    if not (names := metrics.answer_metrics(options)) and not options.predictions:
        return figures, []
    questions = entry.split.questions()
    predictions = predict(engine, questions, options)
    marks = metrics.mark(questions, predictions, names)
    rows = [
        {"prediction": answer} | ({"ranking": ranking} if options.candidates else {}) | own
        for (answer, ranking), own in zip(predictions, marks, strict=True)
    ]
    return figures | metrics.summarise(marks), rows


def write_predictions(path: Path, questions: list[Question], results: list[list[dict[str, Any]]]) -> None:
    lines = []
    for question, row, *baseline in zip(questions, *results, strict=True):
        row |= {"prompt": question.prompt, "answers": question.answers}
        row |= {"sources": question.sources} if question.sources else {}
        row |= {"baseline": baseline[0]} if baseline else {}
        lines.append(json.dumps(row, ensure_ascii=False) + "\n")
    write_atomically(path, "".join(lines))


def side_by_side(before: dict[str, Any], after: dict[str, Any]) -> str:
    def cell(figures: dict[str, Any], name: str) -> str:
        error = f" ± {figures[f'{name}_stderr']:.3f}" if f"{name}_stderr" in figures else ""
        return f"{round(figures[name], 3)}{error}" if name in figures else "-"

    rows = [(name, cell(before, name), cell(after, name)) for name in after if not name.endswith("_stderr")]
    return "\n".join("{:<22}{:<18}{}".format(*row) for row in [("", "baseline", "model"), *rows])


def main(options: Options) -> dict[str, Any]:
    metrics.check_options(options)
    device = Device(replace(options, parallel="ddp"))  # a config file may be a training run's
    path = Path(options.predictions or "")
    if options.predictions:
        device.on_main(lambda: check_writable(path))
    entries = [open_entry(init, options) for init in (options.init or newest_run(), options.baseline) if init]
    if options.shots:
        shots, examples = draw_shots(entries[0].split, entries[0].labeller(options), options, options.shots)
        for entry in entries:
            entry.split = with_shots(shots, examples, entry.labeller(options))
    if options.baseline:
        keep_common_rows(entries)
    if metrics.answer_metrics(options) or options.predictions:
        metrics.check_questions(entries[0].split.questions(), options)
    (figures, *baseline), rows = zip(*(score(entry, device, options) for entry in entries), strict=True)
    if baseline:
        say(side_by_side(baseline[0], figures))
        figures["baseline"] = baseline[0]
    if device.rank == 0:
        print(json.dumps(figures), flush=True)
    if options.predictions:
        device.on_main(lambda: write_predictions(path, entries[0].split.questions(), list(rows)))
    device.close()
    return figures


if __name__ == "__main__":
    with short_errors():
        main(options)
