"""Which metrics and which list each set is scored with."""

import os
from dataclasses import replace
from typing import TypeVar

from config import HITS, ScoringOptions
from corpus.split import PreparedSplit
from inference.metrics import answer_metrics, check_options, check_questions
from util import UserError

AnyOptions = TypeVar("AnyOptions", bound=ScoringOptions)


def by_set(items: tuple[str, ...]) -> dict[str, list[str]]:
    """SET=VALUE is for that set. A bare value is for every set, and goes under the empty name."""
    grouped: dict[str, list[str]] = {}
    for item in items:
        name, value = item.split("=", 1) if "=" in item and not os.path.exists(item) else ("", item)
        grouped.setdefault(name, []).append(value)
    return grouped


def options_for_set(options: AnyOptions, name: str) -> AnyOptions:
    """A set's own metrics add to those for every set, and its own list replaces theirs. Hits need a list."""
    lists, metrics = by_set(options.candidates), by_set(options.metrics)
    candidates = lists.get(name) or lists.get("", [])
    shared = [metric for metric in metrics.get("", []) if candidates or not lists or metric not in HITS]
    return replace(options, candidates=tuple(candidates), metrics=(*shared, *metrics.get(name, [])))


def check_sets(sets: dict[str, PreparedSplit], options: ScoringOptions) -> None:
    if unknown := {*by_set(options.candidates), *by_set(options.metrics)} - {"", *sets}:
        raise UserError(f"no set is named {min(unknown)}; before the =, write one of {', '.join(sets)}")
    for name, split in sets.items():
        own = options_for_set(options, name)
        try:
            check_options(own)
            if answer_metrics(own) or own.predictions:
                check_questions(split.questions(), own)
        except UserError as error:
            if len(sets) == 1:
                raise
            raise UserError(f"{name}: {error}. Write SET=METRIC or SET=FILE for what suits one set only") from error
