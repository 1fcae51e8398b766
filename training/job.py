"""Everything that one run holds, and how it is set up from the options."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

import fast
from config import Options
from corpus.open import Datasets, open_datasets
from data import Layout
from device import Device, reuse_freed_memory
from inference.memory import make_layout, micro_batch_tokens
from loss import Pass
from model import GPT
from optimizer import AdamW
from pretrained.architectures import tensor_shapes
from pretrained.build import build_model
from pretrained.new_adapter import with_adapter
from pretrained.open import open_pretrained
from pretrained.read import Weights
from training import checkpoint, run_folder
from training.checkpoint import Progress
from training.recipe import Recipe, make_recipe
from training.report import Report
from util import UserError, say


@dataclass
class Job:
    options: Options
    recipe: Recipe
    device: Device
    folder: Path
    data: Datasets
    start: Weights  # what the run started from
    model: GPT
    optimizer: AdamW
    run_batch: Pass
    layout: Layout
    progress: Progress
    report: Report
    saved_step: int  # of the newest checkpoint; -1 without one
    save_seconds: float  # what the last save took
    saved_at: float = field(default_factory=time.monotonic)

    @property
    def cure_for_overflow(self) -> str:
        if self.device.dtype == torch.float16:
            return "float16 may be overflowing: pass --dtype float32 or bfloat16, or lower --learning_rate"
        return "lower --learning_rate, or check that the weights of --init are sound"


@contextmanager
def open_job(options: Options, device: Device) -> Iterator[Job | None]:
    """Makes every check before the weights are read. Yields None if the folder holds this run, finished."""
    with ExitStack() as held:
        inputs: list[Any] = []  # read on every rank, and not sent between them
        device.together(lambda: inputs.extend(open_inputs(options)))
        weights, data = inputs
        val_size = sum(map(len, data.val.values()))
        recipe = make_recipe(options, len(data.train), val_size)
        fingerprints = {"model": weights.fingerprint, "training data": data.train.fingerprint}
        fingerprints["validation data"] = " ".join(split.fingerprint for split in data.val.values())
        if any(theirs != fingerprints for theirs in device.gather(fingerprints)):
            raise UserError("the hosts see different models or data; give each the same files")
        folder = Path(options.output_dir or device.on_main(run_folder.new_run_folder))
        options = replace(options, output_dir=str(folder))
        resolved = replace(
            recipe.applied_to(options),
            **{size: getattr(weights.config, size) for size in ("n_layer", "n_embd", "n_head", "block_size")},
            val_size=val_size,
            context_length=options.context_length or weights.config.block_size,
            tokenizer=options.tokenizer or weights.tokenizer,
            template=options.template or data.template.name,
            device=str(device.where),
            dtype=str(device.dtype).removeprefix("torch."),  # type: ignore[arg-type]
            layout="packed" if device.packed else "padded",
        )

        def claim() -> bool:
            held.callback(run_folder.lock(folder).release)
            run_folder.start_or_match(folder, run_folder.describe(resolved, fingerprints, device))
            if not (finished := (folder / "summary.json").exists()):
                run_folder.check_room(
                    folder, sum(4 * shape.numel() for shape in tensor_shapes(weights.config).values())
                )
            return finished

        if device.on_main(claim):
            yield None
            return
        if device.sharded:
            run_folder.check_shared(folder, device)
        job = load_job(options, recipe, device, folder, data, weights)
        held.callback(job.report.close)
        yield job


def open_inputs(options: Options) -> tuple[Weights, Datasets]:
    assert options.init
    weights, tokenizer = open_pretrained(options.init, options)
    data = open_datasets(options, tokenizer, options.context_length or weights.config.block_size)
    return with_adapter(weights, options, data.template), data


def load_job(options: Options, recipe: Recipe, device: Device, folder: Path, data: Datasets, weights: Weights) -> Job:
    model = build_model(weights, device, options, train=True)
    model.gradient_checkpointing = options.gradient_checkpointing
    tokens = recipe.max_steps * recipe.batch_size * data.train.lengths.mean()
    compiled = fast.worth_compiling(model, device, options, recipe.max_steps, tokens)
    optimizer = fast.make_optimizer(model, device, options, compiled)
    progress = Progress()
    if newest := device.on_main(lambda: checkpoint.newest_whole(folder)):
        progress = checkpoint.load(newest, optimizer, device)
        say(f"Resuming from {newest}.")
    if (device.dtype == torch.float16) != (progress.loss_scale > 1):  # at the start, or on resuming in another dtype
        progress.loss_scale = 2.0**16 if device.dtype == torch.float16 else 1.0
    progress.micro_batch_tokens = micro_batch_tokens(model.config, device, options, progress.micro_batch_tokens)
    has_dropout = options.dropout > 0 or (options.use_peft and options.lora_dropout > 0)
    layout = make_layout(device, progress.micro_batch_tokens, share_prefixes=not has_dropout)
    if device.is_host and not device.sharded:  # under FSDP, memory matters more
        reuse_freed_memory()
    trained = sum(parameter.numel() for parameter in optimizer.parameters.values())
    say(
        f"Training {trained:,} parameters of {options.init} on {len(data.train):,} examples: {recipe.max_steps:,} "
        f"updates of {recipe.batch_size}, at a peak rate of {recipe.learning_rate:g}, in {folder}.\n"
        f"{device.world_size} x {device.describe()}, {str(device.dtype).removeprefix('torch.')}, "
        f"{'packed' if layout.packed else 'padded'} micro-batches of up to {layout.budget:,} tokens."
    )
    found = {"compile": str(compiled).lower(), "micro_batch_tokens": layout.budget}
    device.on_main(lambda: run_folder.add_to_config(folder, **found))
    save_seconds = 12 * trained / 400e6  # until one is timed: 12 bytes a parameter, on a modest disk
    report = Report(folder, progress.step, recipe.max_steps, progress.metrics_bytes)
    parts = (model, optimizer, fast.make_pass(model, device, compiled), layout, progress, report)
    return Job(options, recipe, device, folder, data, weights, *parts, progress.step if newest else -1, save_seconds)
