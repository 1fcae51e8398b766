"""Scores a model on examples that it was not trained on, and prints the figures as one JSON object.

python score.py --init runs/x --metrics accuracy,macro_f1            # on the run's own validation set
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
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from config import DataOptions, Options
from corpus.split import Question
from device import DataParallel, Device
from inference import metrics
from inference.classes import Confusions, label_table, macro_f1
from inference.engine import Engine
from inference.generate import NOT_FINITE
from inference.memory import make_layout
from inference.per_set import check_sets, options_for_set
from inference.predict import predict
from inference.scored_sets import ScoredSet, add_shots, keep_common_rows, open_named_sets, open_validation_sets
from loss import Loss, summed_loss
from pretrained.build import build_model
from pretrained.hub import newest_run
from pretrained.open import context_of, open_pretrained
from pretrained.read import Weights, for_inference
from util import UserError, say, short_errors, write_atomically


@dataclass
class Entry:
    """A model whose weights are not read yet, and the examples in its own tokens."""

    weights: Weights
    sets: dict[str, ScoredSet]


@dataclass
class Result:
    """Sums and counts over a set's rows, so that the results of several sets add up."""

    examples: int = 0
    loss: float = 0.0
    labels: int = 0
    marks: list[dict[str, float]] = field(default_factory=list)
    confusions: Confusions = field(default_factory=Counter)  # if macro_f1 is asked for
    predictions: list[dict[str, Any]] = field(default_factory=list)

    def __add__(self, other: "Result") -> "Result":
        return Result(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"examples": self.examples}
        if self.labels:
            figures |= {"loss": self.loss / self.labels, "perplexity": math.exp(self.loss / self.labels)}
        figures |= metrics.summarise(self.marks)
        return figures | ({"macro_f1": macro_f1(self.confusions)} if self.confusions else {})


def open_entry(init: str, options: Options, run: Path | None, is_baseline: bool) -> Entry:
    """`run` is the one behind --init, also for the baseline, which must answer the same questions."""
    weights, tokenizer = open_pretrained(init, options)
    positions, trained = weights.config.block_size, flags.options_of_run(run) if run else None
    if trained and is_baseline and options.system is None:  # the run's own model has it in its template
        options = replace(options, system=trained.system)
    if run and trained and not options.dataset:
        fingerprint = None if is_baseline else flags.stored_run(run)["fingerprints"]["validation data"]
        return Entry(weights, open_validation_sets(options, trained, tokenizer, positions, fingerprint))
    options = replace(options, dataset=options.dataset or DataOptions.dataset)
    return Entry(weights, open_named_sets(options, trained, tokenizer, context_of(weights.config, options)))


def open_entries(options: Options) -> list[Entry]:
    init = options.init or newest_run()
    run = flags.run_behind(init)
    entries = [open_entry(init, options, run, is_baseline=False)]
    if options.baseline:
        entries.append(open_entry(options.baseline, options, run, is_baseline=True))
        if entries[0].sets.keys() != entries[1].sets.keys():
            raise UserError("the model and the baseline cannot read the same sets; score them apart")
    for name in entries[0].sets:
        versions = [entry.sets[name] for entry in entries]
        if options.shots:
            add_shots(versions, options.shots)
        if options.baseline:
            keep_common_rows(versions)
    if run and not options.dataset:
        count = sum(len(scored.split) for scored in entries[0].sets.values())
        say(f"Scoring {count:,} examples of the run's validation set.")
    return entries


def check_writable(path: Path) -> None:
    """Only earlier predictions may be replaced."""
    if path.exists():
        with path.open("rb") as file:
            opening = file.read(32)
        if opening and not opening.startswith(b'{"prediction": '):
            raise UserError(f"{path} exists, and score.py did not write it; choose another --predictions")
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()


def mark_answers(engine: Engine, questions: list[Question], options: Options, show_labels: bool) -> Result:
    predictions = predict(engine, questions, options)
    marks = metrics.mark(questions, predictions, metrics.answer_metrics(options))
    rows = [
        {"prediction": answer} | ({"ranking": ranking} if options.candidates else {}) | own
        for (answer, ranking), own in zip(predictions, marks, strict=True)
    ]
    confusions = metrics.count_confusions(questions, predictions)
    if show_labels and {"accuracy", "macro_f1"} & set(options.metrics):
        say(label_table(confusions))
    return Result(marks=marks, confusions=confusions if "macro_f1" in options.metrics else Counter(), predictions=rows)


def score(entry: Entry, device: Device, options: Options, show_labels: bool) -> dict[str, Result]:
    parallel = DataParallel(device)
    model = build_model(for_inference(entry.weights), parallel, options, train=False)
    criterion, engine = Loss(model, device), Engine(model, next(iter(entry.sets.values())).template, device)
    asked = {name: options_for_set(options, name) for name in entry.sets}
    wants_loss = [name for name, own in asked.items() if {"loss", "perplexity"} & set(own.metrics)]
    if options.fast:
        from fast import accelerate_inference

        engine = accelerate_inference(engine, options, criterion if wants_loss else None)
    results = {name: Result(examples=len(scored.split)) for name, scored in entry.sets.items()}
    for name in wants_loss:
        layout = make_layout(criterion, parallel, options)
        total, labels = summed_loss(criterion, parallel, entry.sets[name].split, layout)
        if not total / labels < 700:  # NaN, or more than exp can take
            raise UserError(NOT_FINITE)
        results[name] += Result(loss=total, labels=labels)
    for name, scored in entry.sets.items():
        if metrics.answer_metrics(asked[name]) or options.predictions:
            engine.template = scored.template
            if len(entry.sets) > 1:
                say(f"Answering {name}.")
            results[name] += mark_answers(engine, scored.split.questions(), asked[name], show_labels)
    return results


def figures_of(results: dict[str, Result]) -> dict[str, Any]:
    """Over all rows together and, if there are several sets, for each under its own name, as in f1/billing."""
    figures = sum(results.values(), Result()).figures()
    for name, result in results.items() if len(results) > 1 else ():
        figures |= {f"{figure}/{name}": value for figure, value in result.figures().items()}
    return figures


def write_predictions(path: Path, sets: dict[str, ScoredSet], results: list[dict[str, Result]]) -> None:
    """`results` are the model's, and then the baseline's if there is one."""
    lines = []
    for name, scored in sets.items():
        predictions = [own[name].predictions for own in results]
        for question, row, *baseline in zip(scored.split.questions(), *predictions, strict=True):
            row |= {"prompt": question.prompt, "answers": question.answers}
            row |= {"sources": question.sources} if question.sources else {}
            row |= {"set": name} if len(sets) > 1 else {}
            row |= {"baseline": baseline[0]} if baseline else {}
            lines.append(json.dumps(row, ensure_ascii=False) + "\n")
    write_atomically(path, "".join(lines))


def side_by_side(before: dict[str, Any], after: dict[str, Any]) -> str:
    def cell(figures: dict[str, Any], name: str) -> str:
        if name not in figures:
            return "-"
        figure, slash, set_name = name.partition("/")
        value, error = figures[name], figures.get(f"{figure}_stderr{slash}{set_name}")
        text = f"{value:,}" if isinstance(value, int) else f"{value:.3f}"
        return text if error is None else f"{text} ± {error:.3f}"

    names = [name for name in after if not name.partition("/")[0].endswith("_stderr")]
    rows = [("", "baseline", "model"), *((name, cell(before, name), cell(after, name)) for name in names)]
    width = max(20, *map(len, names))
    return "\n".join(f"{name:<{width}}  {baseline:<18}{model}" for name, baseline, model in rows)


def main(options: Options) -> dict[str, Any]:
    """Returns the figures that it prints."""
    device = Device(options)
    path = Path(options.predictions or "")
    if options.predictions:
        device.on_main(lambda: check_writable(path))
    model, *baseline = open_entries(options)
    check_sets({name: scored.split for name, scored in model.sets.items()}, options)
    results = [score(entry, device, options, show_labels=entry is model) for entry in (model, *baseline)]
    figures = figures_of(results[0])
    if baseline:
        say(side_by_side(figures_of(results[1]), figures))
        figures["baseline"] = figures_of(results[1])
    if device.rank == 0:
        print(json.dumps(figures), flush=True)
    if options.predictions:
        device.on_main(lambda: write_predictions(path, model.sets, results))
    device.close()
    return figures


if __name__ == "__main__":
    with short_errors():
        main(options)
