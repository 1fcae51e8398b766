"""Works out, before any weight is read, whether a job fits its devices, and whether it needs gradient checkpointing."""

import sys
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import psutil
import torch

from config import DeviceOptions
from data import Layout, Loader, Split
from device import DataParallel, Device
from inference.memory import activation_bytes, int8_bytes, logit_bytes, may_use_int8
from model import GPTConfig
from pretrained.architectures import is_in_a_block, tensor_shapes, their_matrices
from pretrained.quantize import BYTES_A_WEIGHT
from pretrained.read import Weights
from training.recipe import Recipe
from util import NO_LABEL, UserError, say

FAST_LOSS_ROWS = 1024, 2048  # the fast loss holds this many labels' logits at a time, if there are more


@dataclass(frozen=True)
class Job:
    """All that decides one rank's memory. Micro-batches shrink as needed, but never below one example."""

    config: GPTConfig
    dtype: torch.dtype
    tokens: int  # of the longest example
    labels: int  # of that example
    adapter_size: int = 0  # its parameters; 0 if the whole model is trained
    quantized: bool = False
    fast: bool = True
    int8: bool = False
    checkpoint_every: int = 0
    shards: int = 1  # the ranks that share out the weights
    ranks_an_example: int = 1  # those that share out one example's activations

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        return tensor_shapes(self.config)

    def matrices(self) -> int:
        """The weights of the blocks' linear layers."""
        return sum(shape.numel() for name, shape in self.shapes.items() if is_in_a_block(name) and len(shape) == 2)

    def weight_bytes(self) -> tuple[float, float]:
        """What is held throughout, and the gradients."""
        total = sum(shape.numel() for shape in self.shapes.values())
        matrices, size = self.matrices(), self.dtype.itemsize
        if self.adapter_size:
            frozen = matrices * (BYTES_A_WEIGHT if self.quantized else size) + (total - matrices) * size
            return (frozen + 12 * self.adapter_size) / self.shards, 4 * self.adapter_size / self.shards
        has_working_copies = self.fast and self.shards == 1 and self.dtype != torch.float32
        held = 12 * total + has_working_copies * matrices * size  # a float32 weight and its two moments
        return held / self.shards, 4 * total / self.shards

    def least_bytes(self) -> float:
        """A lower bound, even with gradient checkpointing, which keeps each block's input."""
        config, (held, gradients) = self.config, self.weight_bytes()
        rows = min(self.labels, FAST_LOSS_ROWS[0]) if self.fast else self.labels
        kept = self.tokens * config.n_layer * config.n_embd * 4 + rows * config.vocab_size * self.dtype.itemsize
        return held + max(gradients, kept / self.ranks_an_example)  # the one is freed as the other is made

    def likely_bytes(self) -> float:
        config, size = self.config, self.dtype.itemsize
        activations = self.tokens * activation_bytes(config, self.dtype, self.checkpoint_every)
        rows = min(self.labels, FAST_LOSS_ROWS[1]) if self.fast else self.labels
        logits = rows * logit_bytes(config, self.dtype, is_plain=not self.fast)
        unpacked = self.quantized * 2 * config.n_hidden * config.n_embd * size  # the largest matrix, for one product
        gathered = (self.shards > 1) * config.vocab_size * config.n_embd * (size + 4)  # a table and its gradient
        rounded = int8_bytes(0 if self.quantized else self.matrices(), config) if self.int8 else 0
        split_by = max(1, self.ranks_an_example // 2)  # not all that the ranks keep is split
        return sum(self.weight_bytes()) + unpacked + gathered + rounded + (activations + logits) / split_by


def longest_example(split: Split, recipe: Recipe, seed: int) -> tuple[int, int]:
    """Its tokens and labels. A short run meets only some of the examples."""
    met = np.arange(len(split))
    if recipe.max_steps * recipe.batch_size < len(split):
        loaders = (Loader(split, recipe.batch_size, seed, Layout(True, 1), step) for step in range(recipe.max_steps))
        met = np.concatenate([loader.indices() for loader in loaders])
    tokens, labels = split[int(met[split.lengths[met].argmax()])]
    return len(tokens) - 1, int((labels[1:] != NO_LABEL).sum())


def most_memory(device: Device) -> float:
    """All that a job could get. A host can swap, and macOS and Windows make room by themselves."""
    if hasattr(device.module, "mem_get_info"):
        return device.free_memory()
    if device.kind == "qaic":  # a release that does not report its memory
        return float("inf")
    if sys.platform == "linux":
        return device.free_memory() + psutil.swap_memory().free
    return psutil.virtual_memory().total + psutil.swap_memory().total


def gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def remedies(job: Job, free: float, device: Device) -> list[str]:
    """The flags with which the job would likely fit, and its memory then."""
    job = replace(job, checkpoint_every=1)
    usual_adapter = 16 * sum(sum(shape) for name, shape in their_matrices(job.config).items() if is_in_a_block(name))
    lora = replace(job, adapter_size=job.adapter_size or usual_adapter)
    to_lora = [] if job.adapter_size else ["--use_peft"]
    others = [(to_lora, lora)]
    if job.dtype == torch.float32 and device.kind == "cpu":
        others.append(([*to_lora, "--dtype bfloat16"], replace(lora, dtype=torch.bfloat16, int8=False)))
    if job.shards == 1 and not job.quantized and device.kind != "qaic":
        others.append(([*to_lora, "--quantize nf4"], replace(lora, quantized=True)))

    found = []
    for flags, other in [([], job), *(pair for pair in others if pair[0])]:
        lengths = [job.tokens, *(2**power for power in range(20, 7, -1) if 2**power < job.tokens)]
        shortened = (replace(other, tokens=length, labels=min(job.labels, length)) for length in lengths)
        if fitting := next((short for short in shortened if short.likely_bytes() <= free), None):
            cut = [f"--context_length {fitting.tokens} --truncate"] * (fitting.tokens < job.tokens)
            found.append(f"{' '.join(flags + cut)} (about {gib(fitting.likely_bytes())})")
    if not job.quantized and device.kind in ("cuda", "qaic"):
        counts = (count for count in (2, 4, 8, 16, 32, 64) if replace(job, shards=count).likely_bytes() <= free)
        if count := next(counts, None):
            found.append(f"--parallel fsdp on {count} such devices")
    return found


def check_quantize(options: DeviceOptions, device: Device) -> None:
    if options.splits_model:
        raise UserError(
            "a 4-bit base (--quantize) cannot be split by --parallel fsdp, --tensor_parallel or --pipeline_parallel; "
            "drop those, and each rank holds all of it"
        )
    if device.kind == "qaic":
        raise UserError("bitsandbytes does not run on qaic; train the original model, without --quantize")


def fit_in_memory(
    weights: Weights, split: Split, recipe: Recipe, parallel: DataParallel, options: DeviceOptions
) -> int:
    """Returns how often to checkpoint a block: as asked if that fits. Refuses only what cannot possibly fit."""
    device = parallel.device
    if weights.quantize:
        check_quantize(options, device)
    ranks_an_example = device.world_size // parallel.ranks
    job = Job(
        weights.config,
        device.dtype,
        *longest_example(split, recipe, options.seed),
        adapter_size=sum(tensor.numel() for tensor in weights.adapter.tensors.values()) if weights.adapter else 0,
        quantized=bool(weights.quantize),
        fast=options.fast and device.is_mainstream,
        int8=may_use_int8(device, options),
        checkpoint_every=options.checkpoint_every or int(options.gradient_checkpointing),
        shards=device.world_size if options.parallel == "fsdp" else ranks_an_example,
        ranks_an_example=ranks_an_example,
    )
    most = min(device.gather(most_memory(device)))
    free = min(most, *device.gather(device.free_memory()))
    checkpointed = replace(job, checkpoint_every=1)
    if job.least_bytes() > most:
        ways = remedies(job, free, device) or ["a smaller model, or a device with more memory"]
        raise UserError(
            f"this job needs at least {gib(job.least_bytes())} of memory on each device, even with gradient "
            f"checkpointing, and {gib(most)} is free. It should fit with:\n  " + "\n  ".join(ways)
        )
    if job.likely_bytes() <= free or job.likely_bytes() <= checkpointed.likely_bytes():
        return job.checkpoint_every
    say(
        f"Turning on gradient checkpointing, which is slower and changes no result. With an example of "
        f"{job.tokens + 1:,} tokens the job needs about {gib(job.likely_bytes())} as asked, and "
        f"{gib(checkpointed.likely_bytes())} with it; {gib(free)} is free."
    )
    return 1
