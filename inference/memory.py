"""Finds the micro-batch size from the device's memory."""

from config import Options
from data import Layout
from device import Device
from model import GPTConfig


def bytes_per_token(config: GPTConfig, device: Device, checkpointing: bool) -> int:
    """A generous count of what the plain forward pass keeps for the backward pass."""
    size = device.dtype.itemsize
    attention = 8 * config.n_head * config.head_size * size  # with the copies that unsharing and rotating make
    block = config.n_embd * (16 + 4 * size) + attention + 4 * config.n_hidden * size
    blocks = 2 * block + config.n_layer * config.n_embd * 8 if checkpointing else (config.n_layer + 1) * block
    logits = config.vocab_size * (size if device.is_tuned else size + 12)  # the plain head also holds them in float32
    return blocks + logits


def micro_batch_tokens(config: GPTConfig, device: Device, options: Options, earlier: int | None = None) -> int:
    """The least over all ranks. A resumed run keeps its `earlier` size while that fits, and so rounds alike."""
    if options.micro_batch_tokens:
        return options.micro_batch_tokens
    scratch = 8 * config.vocab_size * config.n_embd  # the head's gradient, on its way to the sum
    fits = (device.free_memory() - scratch) // bytes_per_token(config, device, options.gradient_checkpointing)
    fits = min(device.gather(fits))
    if earlier and earlier <= fits:
        return earlier
    fast_enough = 2048 if device.is_host else 8192  # more would cost memory and gain no speed
    return max(64, min(fast_enough, int(0.8 * fits) // 64 * 64))


def make_layout(device: Device, budget: int, share_prefixes: bool = True) -> Layout:
    worth_a_cut = 64 if device.is_host else 4096  # an accelerator pays for each micro-batch in kernel launches
    return Layout(device.packed, budget, device.rank, device.world_size, share_prefixes, worth_a_cut)
