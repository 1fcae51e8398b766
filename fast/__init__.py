"""Accelerations. Each has a plain twin outside this folder, and the tests hold it to that twin."""

from functools import partial

from torch import nn

from config import Options
from device import Device
from fast import layers
from fast.blockwise_attention import blockwise_attention
from fast.flat_adamw import FlatAdamW
from fast.graphs import ReplayedPass
from fast.head import chunked_head, softmax_gradient
from loss import Pass
from model import GPT, Activation, Norm, Rotate
from optimizer import AdamW


def worth_compiling(model: GPT, device: Device, options: Options, updates: int) -> bool:
    """With cold caches, compiling and capturing take seconds, which about a hundred updates of GPT-2 repay."""
    if options.compile != "auto":
        return options.compile == "true"
    size = max(1.0, sum(parameter.numel() for parameter in model.parameters()) / 124e6)
    return device.has_kernels and updates * size >= 100


def make_optimizer(model: GPT, device: Device, options: Options, compiled: bool) -> AdamW:
    if not device.is_tuned or device.sharded:
        return AdamW(model, device, options)
    optimizer = FlatAdamW(model, device, options, use_kernel=compiled and device.has_kernels)
    for module in model.modules():
        if isinstance(module, nn.Linear) and module.weight.requires_grad:
            module.forward = partial(layers.linear, module)  # type: ignore[method-assign]
        elif isinstance(module, nn.Embedding) and module.weight.requires_grad:
            module.forward = partial(layers.embedding, module)  # type: ignore[method-assign]
    return optimizer


def make_pass(model: GPT, device: Device, compiled: bool = False) -> Pass:
    if not device.is_tuned:
        return Pass(model, device)
    if compiled:
        fuse_elementwise(model, device)
    if not device.has_kernels:
        return Pass(model, device, blockwise_attention, partial(chunked_head, softmax_gradient))
    from fast.kernels import attention, cross_entropy

    head = partial(chunked_head, cross_entropy.softmax_gradient)
    if model.config.head_size not in attention.HEAD_SIZES:
        return Pass(model, device, blockwise_attention, head)
    # A graph cannot hold FSDP's collectives, nor the random state that checkpointing saves.
    replay = compiled and device.has_graphs and device.packed and not (device.sharded or model.gradient_checkpointing)
    return (ReplayedPass if replay else Pass)(model, device, attention.tree_attention, head, attention.BLOCK)


def fuse_elementwise(model: GPT, device: Device) -> None:
    """Our kernels compile in a fraction of the time that torch.compile takes, which serves where they cannot run."""
    modules = [module for module in model.modules() if isinstance(module, Norm | Activation | Rotate)]
    if not device.has_kernels:
        for module in modules:
            module.compile(dynamic=True)
        return
    from fast.kernels import activation, norm, rotate

    for module in modules:
        if isinstance(module, Activation):
            module.forward = partial(activation.activate, module.kind)  # type: ignore[method-assign]
        elif isinstance(module, Rotate):
            module.forward = rotate.rotate  # type: ignore[method-assign]
        elif len(module.weight) == model.config.n_embd:  # not the narrow norms of queries and keys
            module.forward = partial(norm.add_and_norm, module, device.dtype)  # type: ignore[method-assign]
