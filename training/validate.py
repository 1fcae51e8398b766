"""Looks at the model during a run: the validation loss, other metrics, and a few of its answers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from config import ScoringOptions
from corpus.open import Datasets
from corpus.split import PreparedSplit
from device import DataParallel
from inference.engine import Engine
from inference.generate import generate
from inference.metrics import answer_metrics, score_answers
from inference.per_set import check_sets, options_for_set
from loss import Abandoned, Loss, summed_loss
from training.best import Best
from training.recipe import Recipe
from training.recovery import Recovery
from training.stop import Stopper
from util import UserError, every

SHOWN_ANSWERS, SHOWN_TOKENS = 3, 48


def check_validation(data: Datasets, test: dict[str, PreparedSplit], recipe: Recipe, options: ScoringOptions) -> None:
    """At every launch, since a resume may ask for other metrics."""
    has_metrics = options.candidates or set(options.metrics) != {"loss"}
    if not data.val and (recipe.patience or (has_metrics and not test)):
        raise UserError("patience and metrics need examples to validate on; set --val_size or --val_dataset")
    check_sets(data.val | test, options)


@dataclass
class Validator:
    data: Datasets
    criterion: Loss
    engine: Engine
    parallel: DataParallel
    recovery: Recovery
    stopper: Stopper
    best: Best
    options: ScoringOptions

    def __post_init__(self) -> None:
        self.options = replace(self.options, batch_size=None)  # that one counts an update's examples
        self.progress, self.recipe, self.log = self.recovery.progress, self.recovery.recipe, self.recovery.log

    def is_due(self) -> bool:
        step = self.progress.step
        is_time = step in (0, self.recipe.max_steps) or every(self.recipe.eval_interval, step)
        return bool(self.data.val) and is_time and not self.progress.is_validated

    def is_out_of_patience(self) -> bool:
        if not self.recipe.patience or not self.progress.validations:
            return False
        since = max(self.progress.best["step"], self.recipe.extended_at)
        return sum(row["step"] > since for row in self.progress.validations) >= self.recipe.patience

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.criterion.eval()
        try:
            yield
        finally:
            self.criterion.train()

    def validate(self) -> None:
        """Logs the loss over all validation sets together and, if there are several, each under its own name."""
        try:
            row = self.measure(self.data.val, "val_loss")
        except Abandoned:
            return
        self.best.consider(row)
        self.progress.validations.append(row)
        self.log.validation(row)

    def measure(self, sets: dict[str, PreparedSplit], loss_name: str) -> dict[str, Any]:
        with self.evaluating():
            sums = {name: self.summed_loss(split) for name, split in sets.items()}
            loss = sum(total for total, _ in sums.values()) / sum(labels for _, labels in sums.values())
            if not math.isfinite(loss):
                raise self.recovery.not_finite("validation loss" if loss_name == "val_loss" else "test loss")
            row: dict[str, Any] = {"step": self.progress.step, loss_name: loss}
            for name, split in sets.items():
                options, figures = options_for_set(self.options, name), {loss_name: sums[name][0] / sums[name][1]}
                if "perplexity" in options.metrics:
                    figures["perplexity"] = math.exp(min(figures[loss_name], 700))
                if answer_metrics(options):
                    self.criterion.release()
                    figures |= score_answers(self.engine, split.questions(), options, self.stopper.wants_to_stop)
                row |= {f"{figure}/{name}" if len(sets) > 1 else figure: value for figure, value in figures.items()}
        return row

    def summed_loss(self, split: PreparedSplit) -> tuple[float, int]:
        layout = self.recovery.loader.layout
        while True:
            try:
                return summed_loss(self.criterion, self.parallel, split, layout, self.stopper.wants_to_stop)
            except (RuntimeError, MemoryError) as error:
                self.recovery.shrink_micro_batches(error)

    def sample_answers(self, known: list[str] | None = None) -> tuple[list[str], list[str]]:
        """The same few prompts each time, the shortest among the first of the validation set, and their answers.

        A resumed run gives the answers that are `known` from its start, since its TensorBoard is drawn anew."""
        split = next(iter(self.data.val.values()), self.data.train)
        questions = [split.question(index) for index in range(min(len(split), 4 * SHOWN_ANSWERS))]
        questions = sorted((q for q in questions if q.prompt_ids), key=lambda q: len(q.prompt_ids))[:SHOWN_ANSWERS]
        prompts, prompt_ids = [q.prompt for q in questions], [q.prompt_ids for q in questions]
        options = replace(self.options, max_new_tokens=min(self.options.max_new_tokens, SHOWN_TOKENS))
        self.criterion.release()
        with self.evaluating():
            answers = known or generate(self.engine, prompt_ids, options)
        self.log.answers(0 if known else self.progress.step, prompts, answers)
        return prompts, answers
