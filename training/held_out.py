"""--test_dataset: opened before training, and scored once, on the model that was saved."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from config import DataOptions
from corpus.open import Datasets, open_held_back
from corpus.split import PreparedSplit
from loss import Abandoned
from training.validate import Validator
from util import UserError, command_line, say


def open_test_sets(options: DataOptions, data: Datasets) -> dict[str, PreparedSplit]:
    template = data.template
    sets: dict[str, PreparedSplit] = {}
    if options.template is None and template.name != "file":
        options = replace(options, template=template.name)
    for number, dataset in enumerate(options.test_dataset, 1):
        found, split = open_held_back(dataset, options, template.tokenizer, data.context_length)
        if found.meta["template_source"] != template.source:
            raise UserError(f"{found.name} has another template than the training set; give the --template to use")
        if repeats := np.isin(split.groups(), data.train.groups()).sum():
            say(f"{found.name}: {repeats:,} test examples ask what a training example asks")
        sets[f"{found.name}_{number}" if found.name in sets | data.val else found.name] = split
    return sets


def score_test_sets(sets: dict[str, PreparedSplit], validator: Validator, summary: dict[str, Any]) -> dict[str, Any]:
    """The run is already saved and marked as finished, so nothing that happens here loses work."""
    if not sets:
        return summary
    run = validator.log.run
    validator.stopper.deadline = math.inf  # no later launch would score them
    try:
        figures = validator.measure(sets, "test_loss")
    except Exception as error:
        cause = "it was interrupted" if isinstance(error, Abandoned) else repr(error)
        command = command_line("score", "--init", str(run.path), "--dataset", *run.settings["test_dataset"])
        say(f"The run is finished and saved, but its test set was not scored: {cause}. To score it: {command}")
        if run.device.world_size > 1 and not isinstance(error, Abandoned):  # the other ranks would wait for this one
            raise
        return summary
    summary = summary | {"test": {name: value for name, value in figures.items() if name != "step"}}
    run.device.on_main(lambda: run.write("summary", summary))
    return summary
