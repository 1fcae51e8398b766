"""The defaults that depend on the data, and the learning rate's schedule."""

import math
from dataclasses import dataclass

from config import RecipeOptions
from corpus.open import Datasets


@dataclass(frozen=True)
class Recipe:
    """All but the last replace the options of the same names, which may have been left open."""

    batch_size: int  # examples in one update, over all ranks
    max_steps: int
    learning_rate: float
    warmup_steps: int
    schedule: str
    eval_interval: int
    patience: int | None
    tokens_an_update: float

    def lr_at(self, step: int) -> float:
        """Step 1 is the first. Decay starts where warm-up ends, and reaches a tenth of the peak on the last step."""
        peak_step = max(1, self.warmup_steps)
        if step <= peak_step or self.schedule == "constant":
            return self.learning_rate * min(1, step / peak_step)
        done = (step - peak_step) / (self.max_steps - peak_step)
        left = 1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.learning_rate * (0.1 + 0.9 * left)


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
        min(batch_size, train_size) * float(data.train.lengths.mean()),
    )
