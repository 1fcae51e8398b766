"""Finds the micro-batch size from the device's memory."""

import torch

from config import DeviceOptions
from data import Layout
from device import DataParallel, Device, local
from loss import CrossEntropy, Loss
from model import GPTConfig


def is_packed(layout: str, device: Device) -> bool:
    return layout == "packed" or (layout == "auto" and device.kind != "qaic")


def activation_bytes(config: GPTConfig, dtype: torch.dtype, checkpoint_every: int) -> int:
    """What the blocks keep of one token for the backward pass, with room for one block's temporaries."""
    size = dtype.itemsize
    attention = 6 * config.n_head * config.head_size * size  # with the copies that rotating and grouping make
    block = config.n_embd * (12 + 2 * size) + attention + 4 * config.n_hidden * size
    recomputed = len(range(0, config.n_layer, checkpoint_every)) if checkpoint_every else 0
    return (config.n_layer - recomputed + 2) * block + recomputed * config.n_embd * 4


def logit_bytes(config: GPTConfig, dtype: torch.dtype, is_plain: bool) -> int:
    """Of one label. The plain loss also holds the logits in float32, with their softmax and its gradient."""
    return config.vocab_size * (dtype.itemsize + 12 * is_plain)


def may_use_int8(device: Device, options: DeviceOptions) -> bool:
    """All that is known before fast/ has seen the job and timed the CPU."""
    has_amx = getattr(torch.cpu, "_is_amx_tile_supported", bool)()  # its bfloat16 may outrun int8 and the rounding
    is_left_to_us = options.dtype == "auto" and options.compile != "false" and not has_amx
    is_wanted = options.int8 == "true" or (options.int8 == "auto" and is_left_to_us)
    return is_wanted and options.fast and device.kind == "cpu" and not device.splits_model


def int8_bytes(matrices: int, config: GPTConfig) -> int:
    """What int8 products add to a pass: a byte for each weight of the matrices, and the head's copies and gradient."""
    return matrices + 7 * config.vocab_size * config.n_embd


def tokens_that_fit(criterion: Loss, options: DeviceOptions) -> int:
    model, device = criterion.model, criterion.device
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    grads = 4 * sum(local(parameter).numel() for parameter in trained if parameter.grad is None)
    logits = logit_bytes(model.config, device.dtype, is_plain=isinstance(criterion.cross_entropy, CrossEntropy))
    token = activation_bytes(model.config, device.dtype, model.checkpoint_every) + logits
    matrices = sum(parameter.numel() for parameter in model.transformer.h.parameters())  # a 4-bit one is no parameter
    rounded = int8_bytes(matrices, model.config) if trained and may_use_int8(device, options) else 0
    return min(device.gather((device.free_memory() - grads - rounded) // token))


def make_layout(
    criterion: Loss,
    parallel: DataParallel,
    options: DeviceOptions,
    earlier_budget: int | None = None,
    share_prefixes: bool = True,
) -> Layout:
    """A resumed run keeps its earlier micro-batch size while that fits, and so rounds alike."""
    on_cpu = criterion.device.kind == "cpu"
    if not (budget := options.micro_batch_tokens):
        split_by = max(1, parallel.tensor_ranks // 2)  # not all that the ranks keep is split
        fits = tokens_that_fit(criterion, options) * split_by
        fast_enough = 2048 if on_cpu else 8192  # more would cost memory and gain no speed
        budget = max(64, min(fast_enough, int(0.9 * fits) // 64 * 64))
        if earlier_budget and earlier_budget <= fits:
            budget = earlier_budget
    worth_a_cut = 64 if on_cpu else 4096  # an accelerator pays for each micro-batch in kernel launches
    packed = is_packed(options.layout, criterion.device)
    short_context, stages = criterion.model.config.short_context, parallel.stages
    return Layout(packed, budget, parallel.rank, parallel.ranks, share_prefixes, worth_a_cut, short_context, stages)
