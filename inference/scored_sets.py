"""The examples that score.py marks a model on, in that model's tokens: named sets, or a run's own validation sets."""

from collections import Counter
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np

from config import DataOptions
from corpus.carried_columns import carried_columns
from corpus.labels import Labeller
from corpus.open import open_datasets, open_for_scoring
from corpus.sources import find_source, is_prepared
from corpus.split import PreparedSplit
from inference.shots import draw_shots, with_shots
from pretrained.template import Template, own_template
from pretrained.tokenizer import Tokenizer
from util import UserError, say


@dataclass
class ScoredSet:
    split: PreparedSplit
    template: Template
    options: DataOptions  # with which its rows were read
    context: int

    def labeller(self) -> Labeller:
        return Labeller(self.template, self.options, self.context)


def open_named_sets(
    options: DataOptions, run: DataOptions | None, tokenizer: Tokenizer, context: int
) -> dict[str, ScoredSet]:
    """Each of options.dataset, under the name that finetune.py gives it."""
    sets: dict[str, ScoredSet] = {}
    for number, dataset in enumerate(options.dataset, 1):
        own = replace(options, dataset=(dataset,), columns=options.columns or carried_columns(run, dataset))
        split, template = open_for_scoring(own, tokenizer, context)
        name = Path(dataset).resolve().name if is_prepared(dataset) else find_source(dataset).name
        sets[f"{name}_{number}" if name in sets else name] = ScoredSet(split, template, own, context)
    return sets


def open_validation_sets(
    options: DataOptions, run: DataOptions, tokenizer: Tokenizer, positions: int, fingerprint: str | None
) -> dict[str, ScoredSet]:
    """What the run validated on. `fingerprint` is the one that it stored, and is None for another model's tokens."""
    # The saved model holds the run's template, whose file may be gone.
    as_trained = replace(run, template=own_template(tokenizer), enable_thinking=None)
    names = [spec.name for spec in fields(DataOptions) if spec.name not in ("dataset", "val_dataset", "val_size")]
    given = {name: value for name in names if (value := getattr(options, name)) != getattr(DataOptions, name)}
    as_asked = replace(as_trained, **given)
    context = min(as_asked.context_length or positions, positions)
    if run.val_dataset and run.val_size != 0:
        files = replace(as_asked, dataset=run.val_dataset, val_size=options.val_size or run.val_size)
        return open_named_sets(files, None, tokenizer, context)

    held_out = data = open_datasets(as_trained, tokenizer, min(run.context_length or positions, positions))
    if not held_out.val:
        raise UserError("the run had no validation set; name the examples to score with --dataset")
    if fingerprint not in (None, " ".join(split.fingerprint for split in held_out.val.values())):
        raise UserError(
            f"{', '.join(run.dataset)} no longer gives the validation set of the run, and the rows that it holds out "
            "now may have been trained on; name other examples with --dataset"
        )
    if as_asked != as_trained:
        data = open_datasets(as_asked, tokenizer, context)
    sets = {}
    for name in (name for name in data.val if name in held_out.val):
        split = data.val[name]  # other options may hold out other rows, which the run has trained on
        split = split.where(np.isin(split.groups(), held_out.val[name].groups()))
        if len(split):
            sets[name] = ScoredSet(split.first(options.val_size or None), data.template, as_asked, context)
    if not sets:
        raise UserError("with these options, none of the run's validation examples is left; name others with --dataset")
    return sets


def add_shots(models: list[ScoredSet], count: int) -> None:
    """`models` holds one set, as each model reads it. All get the same shots."""
    shots, examples = draw_shots(models[0].split, models[0].labeller(), models[0].options, count)
    for scored in models:
        scored.split = with_shots(shots, examples, scored.labeller())


def keep_common_rows(models: list[ScoredSet]) -> None:
    """A row may fit one model's context and not the other's."""
    keys = [[(question.prompt, *question.answers) for question in scored.split.questions()] for scored in models]
    common = Counter(keys[0]) & Counter(keys[1])
    if not common:
        raise UserError("no row fits both the model and the baseline; score them apart")
    if common.total() < max(map(len, keys)):
        say(f"scoring the {common.total():,} rows that fit both models")
    for scored, own in zip(models, keys, strict=True):
        seen, keep = Counter[tuple](), []
        for key in own:
            seen[key] += 1
            keep.append(seen[key] <= common[key])
        scored.split = scored.split.where(np.array(keep))
