"""The defaults that depend on the data, and the learning rate's schedule."""

import math
from dataclasses import dataclass, replace
from typing import Any

from config import RecipeOptions
from corpus.open import Datasets
from data import Layout, Loader, Split


@dataclass(frozen=True)
class Recipe:
    """A field with the name of an option replaces that option, which may have been left open."""

    batch_size: int  # examples in one update, over all ranks
    max_steps: int
    learning_rate: float
    warmup_steps: int
    schedule: str
    eval_interval: int
    patience: int | None
    positions_an_update: float  # on average, with a prefix that its examples share counted once
    extended_at: int = 0  # the step after which the run was last made longer
    extension_warmup: int = 0  # updates to warm up again from there, where AdamW's moments were lost

    def lr_at(self, step: int) -> float:
        is_warming_again = 0 < step - self.extended_at < self.extension_warmup
        return self.scheduled_lr(step) * ((step - self.extended_at) / self.extension_warmup if is_warming_again else 1)

    def scheduled_lr(self, step: int) -> float:
        """Step 1 is the first. Decay starts where warm-up ends, and reaches a tenth of the peak on the last step."""
        peak_step = max(1, self.warmup_steps)
        if step <= peak_step or self.schedule == "constant":
            return self.learning_rate * min(1, step / peak_step)
        done = (step - peak_step) / (self.max_steps - peak_step)
        left = 1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.learning_rate * (0.1 + 0.9 * left)


def positions_an_update(train: Split, batch_size: int) -> float:
    """One update shows what share of the tokens has to be computed."""
    update = Loader(train, batch_size, seed=0, layout=Layout(packed=True, budget=2**31)).next_batch()
    return update.examples * float(train.lengths.mean()) * update.batches[0].tokens.size / update.tokens


def make_recipe(options: RecipeOptions, data: Datasets, use_peft: bool) -> Recipe:
    train_size, val_size = len(data.train), sum(map(len, data.val.values()))
    default_batch = max(4, min(64, train_size // 32))  # a small set still gets 32 updates an epoch
    batch_size = (options.batch_size or default_batch) * options.gradient_accumulation_steps
    epochs = options.num_epochs or (None if options.max_steps else 2)
    limits = options.max_steps, epochs and epochs * math.ceil(train_size / batch_size)
    steps = min(limit for limit in limits if limit)
    default_lr = 1e-3 if use_peft else 1e-4
    # Ten validations a run, or fewer where they would take more than a twentieth of its time.
    interval = max(math.ceil(steps / 10), 7 * val_size // batch_size)
    return Recipe(
        batch_size,
        steps,
        default_lr if options.learning_rate is None else options.learning_rate,
        min(100, steps // 20) if options.warmup_steps is None else options.warmup_steps,
        options.schedule,
        interval if options.eval_interval is None else options.eval_interval,
        options.patience,
        positions_an_update(data.train, batch_size),
    )


def carried_over(recipe: Recipe, options: RecipeOptions, stored: dict[str, Any]) -> Recipe:
    """An extended run keeps the defaults that its first length gave it. `stored` is its config.json, if it has one."""
    extension = stored.get("extension", {})
    if not extension and stored.get("max_steps", recipe.max_steps) == recipe.max_steps:
        return recipe
    if options.warmup_steps is None:
        recipe = replace(recipe, warmup_steps=stored["warmup_steps"])
    if options.eval_interval is None and recipe.patience:  # which counts validations
        recipe = replace(recipe, eval_interval=stored["eval_interval"])
    return replace(recipe, extended_at=extension.get("step", 0), extension_warmup=extension.get("warmup_steps", 0))
