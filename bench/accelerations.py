"""Times one update, and some answers, with each acceleration left out in turn. One that gains under 3% should go.

python bench/accelerations.py [finetune.py's flags]

The variants take turns on the same examples, and each figure is the best of its rounds.
"""

import io
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import fast
from corpus.open import open_datasets
from data import Loader
from device import DataParallel, Device, scale_grads
from flags import parse
from inference.engine import Engine
from inference.generate import generate
from inference.memory import make_layout
from loss import Loss
from pretrained.build import build_model
from pretrained.new_adapter import with_adapter
from pretrained.open import context_of, open_pretrained
from training.recipe import make_recipe

FOR_ANSWERS = ("PooledCache", "FewRowsLinear")
options = parse("finetune", sys.argv[1:])
device = Device(options)
ROUNDS = 4 if device.kind == "cpu" else 12
weights, tokenizer = open_pretrained(options.init or "gpt2", options)
data = open_datasets(options, tokenizer, context_of(weights.config, options))
weights, recipe = with_adapter(weights, options, data.template), make_recipe(options, data, options.use_peft)
checked: dict[str, None] = {}  # the accelerations' names, in order


def without(left_out: str) -> dict[str, Callable[[], Any]]:
    """The two jobs, on a model for which this acceleration failed its check."""
    agrees, parallel = fast.check.agrees, DataParallel(device)

    def fails_one(name: str, *arguments: Any) -> bool:
        checked[name] = None
        return name != left_out and agrees(name, *arguments)

    model = build_model(weights, parallel, options, train=True)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True)
    with patch.object(fast.check, "agrees", fails_one), redirect_stderr(io.StringIO()):
        plain = Loss(model, device), Engine(model, data.template, device)
        criterion, engine, _ = fast.accelerate(*plain, options, optimizer, recipe, {})
    update = Loader(data.train, recipe.batch_size, options.seed, make_layout(criterion, parallel, options)).next_batch()
    prompts = [data.train.question(index).prompt_ids for index in range(recipe.batch_size)]

    def train() -> None:
        for batch in update.batches:
            criterion.train()(batch, 1 / update.labels).backward()
        scale_grads(trained, 1 / max(1, parallel.grad_norm(trained).item()))
        optimizer.step()
        optimizer.zero_grad()

    def answer() -> None:
        criterion.eval()
        generate(engine, prompts, replace(options, max_new_tokens=16))

    return {"an update": train, "answers": answer}


def seconds(job: Callable[[], Any]) -> float:
    started = time.perf_counter()
    job()
    device.module.synchronize()
    return time.perf_counter() - started


with_all = without("")
print("| left out | job | ms with it | ms without | gain |\n" + "|---" * 5 + "|")
for name in list(checked):
    job = "answers" if name in FOR_ANSWERS else "an update"
    jobs = with_all[job], without(name)[job]
    quick, slow = map(min, zip(*(map(seconds, jobs) for _ in range(ROUNDS)), strict=True))
    print(f"| {name} | {job} | {1000 * quick:,.1f} | {1000 * slow:,.1f} | {slow / quick - 1:.0%} |", flush=True)
