"""Looks at the model during a run: the validation loss, other metrics, and a few of its answers."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from inference.generate import generate
from inference.metrics import answer_metrics, check_questions, score_answers
from loss import summed_loss
from training.job import Job
from util import UserError

SHOWN_ANSWERS, SHOWN_TOKENS = 3, 48


@contextmanager
def evaluating(job: Job) -> Iterator[None]:
    job.model.eval()
    try:
        yield
    finally:
        job.model.train()
        if job.device.sharded:  # a forward pass alone leaves the embeddings gathered
            job.model.reshard()  # type: ignore[operator]


def check_metrics(job: Job) -> None:
    """At every launch, since a resume may ask for other metrics."""
    if answer_metrics(job.options):
        for split in job.data.val.values():
            check_questions(split.questions(), job.options)


def validate(job: Job, stop: Callable[[], bool]) -> None:
    """Reports the loss over all validation sets together and, if there are several, each under its own name."""
    sets, layout = job.data.val, replace(job.layout, share_prefixes=True)
    with evaluating(job):
        sums = {name: summed_loss(job.run_batch, split, layout, stop) for name, split in sets.items()}
        loss = sum(total for total, _ in sums.values()) / sum(labels for _, labels in sums.values())
        if not math.isfinite(loss):
            raise UserError(f"the validation loss is not finite at step {job.progress.step}; {job.cure_for_overflow}")
        row: dict[str, Any] = {"step": job.progress.step, "val_loss": loss}
        for name, split in sets.items():
            figures = {"val_loss": sums[name][0] / sums[name][1]}
            if "perplexity" in job.options.metrics:
                figures["perplexity"] = math.exp(min(figures["val_loss"], 700))
            if answer_metrics(job.options):
                options = replace(job.options, batch_size=None)  # that one counts an update's examples
                figures |= score_answers(job.model, job.data.template, job.device, split.questions(), options, stop)
            row |= {f"{figure}/{name}" if len(sets) > 1 else figure: value for figure, value in figures.items()}
    job.progress.validations.append(row)
    job.report.validation(row)


def sample_answers(job: Job, known: list[str] | None = None) -> tuple[list[str], list[str]]:
    """The same few prompts each time, the shortest among the first of the validation set, and their answers.

    A resumed run gives the answers that are `known` from its start, since its TensorBoard is drawn anew."""
    split = next(iter(job.data.val.values()), job.data.train)
    questions = [split.question(index) for index in range(min(len(split), 4 * SHOWN_ANSWERS))]
    questions = sorted((q for q in questions if q.prompt_ids), key=lambda q: len(q.prompt_ids))[:SHOWN_ANSWERS]
    prompts, prompt_ids = [q.prompt for q in questions], [q.prompt_ids for q in questions]
    options = replace(job.options, max_new_tokens=min(job.options.max_new_tokens, SHOWN_TOKENS), batch_size=None)
    with evaluating(job):
        answers = known or generate(job.model, job.data.template, job.device, prompt_ids, options)
    job.report.answers(0 if known else job.progress.step, prompts, answers)
    return prompts, answers
