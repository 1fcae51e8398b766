"""Accelerations. Each swaps a named class in for a plain twin, once a check on this machine shows that they agree.

Nothing outside this folder needs it: `--fast false` skips it, and it can be deleted.
"""

import ctypes
import importlib.util
import os
import platform
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from config import DeviceOptions
from device import Device, cpu_has_bfloat16
from fast import check, compiled, four_bit, int8, layers, onednn
from fast.attention_tiles import SDPATiles, TiledAttention
from fast.decoding import DecodingGraphs
from fast.graphs import GraphedLoss
from fast.head import ChunkedCrossEntropy
from fast.int8_head import Int8CrossEntropy
from fast.pooled_cache import PooledCache
from inference.decoder import Decoder
from inference.engine import Engine
from inference.memory import may_use_int8
from loss import Loss, MaskedAttention
from model import GPT
from pretrained.architectures import tensor_shapes
from training.recipe import Recipe
from util import UserError, say

# The work that repays half a minute of compiling on a CPU, in GPT-2's positions for each thread.
INT8_FROM, COMPILE_FROM = 40_000, 250_000
LEAST_INT8_GAIN = 1.4  # of the products alone; less would go on rounding their factors


def accelerate(
    criterion: Loss,
    engine: Engine,
    options: DeviceOptions,
    optimizer: torch.optim.Optimizer,
    recipe: Recipe,
    stored: dict[str, Any],
) -> tuple[Loss, Engine, dict[str, Any]]:
    """For training. `stored` is the run's config.json so far, and what was used is returned, to add to it."""
    model, device = criterion.model, criterion.device
    if not device.is_mainstream:
        return criterion, engine, {"compile": "false", "accelerations": []}
    accelerate_loss(criterion, options)
    is_int8 = wants_int8(model, device, options, recipe, stored) and check.int8(model, device)
    if is_int8:
        int8.use_int8(model, device.dtype)
        if check.int8_head(head := Int8CrossEntropy(device.dtype), model.config, device):
            criterion.cross_entropy = head
        say("Matrix products are int8 in training. Validation and the saved model are exact.")
    has_whole_layers = not device.splits_model or (options.parallel == "ddp" and options.tensor_parallel == 1)
    if has_whole_layers and check.linear(model, device):
        layers.cache_weights(model, device.dtype, optimizer)
        speed_up_few_rows(model, device)
    is_compiled = is_worth_compiling(model, device, options, recipe)
    if is_compiled:
        classes = fused_classes() if has_triton(device, options) else compiled.classes_for(model.config)
        check.swap_elementwise(model, device, classes)
    if is_compiled and has_graphs(device, options) and fits_a_graph(criterion, options):
        graphed = GraphedLoss(criterion)
        criterion = graphed if check.graph(graphed) else criterion
    engine = with_fast_decoder(engine, options, criterion.attention)
    used = {type(module).__name__ for module in criterion.modules() if type(module).__module__.startswith("fast.")}
    choices = {"compile": str(is_compiled).lower(), "int8": str(is_int8).lower()}
    return criterion, engine, choices | {"accelerations": sorted(used)}


def accelerate_inference(engine: Engine, options: DeviceOptions, criterion: Loss | None = None) -> Engine:
    """For a frozen model, and its loss if that is wanted."""
    model, device = engine.model, engine.device
    if not device.is_mainstream:
        return engine
    if is_bfloat16_cpu(device) and check.frozen_linear("OneDNNLinear", onednn.OneDNNLinear, model, device):
        onednn.lay_out_weights(model)
    else:
        layers.cache_weights(model, device.dtype)
        speed_up_few_rows(model, device)
    if criterion:
        accelerate_loss(criterion, options)
    elif is_bfloat16_cpu(device):  # with the many rows of a loss, unpacking is quicker
        four_bit.read_directly(model, device)
    return with_fast_decoder(engine, options, criterion.attention if criterion else None)


def accelerate_loss(criterion: Loss, options: DeviceOptions) -> None:
    config, device = criterion.model.config, criterion.device
    attentions, losses = [tiled_attention(device)], [ChunkedCrossEntropy(device.dtype)]
    if has_triton(device, options):
        from fast.kernels import attention, cross_entropy

        losses.insert(0, cross_entropy.TritonCrossEntropy(device.dtype))
        if config.head_size in attention.HEAD_SIZES:
            attentions.insert(0, attention.TritonAttention())
    if not config.attention_dropout:
        criterion.attention = next((a for a in attentions if check.attention(a, config, device)), criterion.attention)
    if options.tensor_parallel > 1:  # the logits are split, and parallel/ has the loss for that
        return
    criterion.cross_entropy = next(
        (c for c in losses if check.cross_entropy(c, config, device)), criterion.cross_entropy
    )


def with_fast_decoder(engine: Engine, options: DeviceOptions, checked: MaskedAttention | None) -> Engine:
    """`checked` is the loss's attention. It serves prompts too, unless it needs whole blocks."""
    config, device = engine.model.config, engine.device
    attention = checked if checked and checked.multiple == 1 else tiled_attention(device)
    if attention is not checked and not check.attention(attention, config, device):
        attention = MaskedAttention()
    decoder = partial(Decoder, attention=attention)
    if has_graphs(device, options):
        return replace(engine, decoder=partial(DecodingGraphs().decoder, attention=attention))
    if device.kind == "cpu":
        if not device.splits_model:  # there, memory matters more
            reuse_freed_memory()
        if check.cache(PooledCache, config, device):
            decoder = partial(decoder, cache=PooledCache)
    return replace(engine, decoder=decoder)


def speed_up_few_rows(model: GPT, device: Device) -> None:
    """The gain was measured with AVX2. With AVX-512, oneDNN has other kernels."""
    is_avx2 = device.kind == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2"
    is_quicker = is_avx2 and device.dtype == torch.float32 and not device.splits_model
    fast = partial(onednn.FewRowsLinear, dtype=torch.float32)
    if not device.any(not is_quicker) and check.frozen_linear("FewRowsLinear", fast, model, device):
        onednn.use_for_few_rows(model)


def is_bfloat16_cpu(device: Device) -> bool:
    return device.kind == "cpu" and device.dtype == torch.bfloat16 and cpu_has_bfloat16()


def tiled_attention(device: Device) -> MaskedAttention:
    if device.kind == "cuda":
        return SDPATiles()
    return TiledAttention(torch.bfloat16 if is_bfloat16_cpu(device) else torch.float32)


def has_triton(device: Device, options: DeviceOptions) -> bool:
    """Our kernels need half precision on an NVIDIA card from Ampere on."""
    if device.kind != "cuda" or device.dtype == torch.float32 or options.compile == "false":
        return False
    is_installed = os.name == "posix" and importlib.util.find_spec("triton") is not None
    return is_installed and torch.version.hip is None and torch.cuda.get_device_capability() >= (8, 0)


def has_graphs(device: Device, options: DeviceOptions) -> bool:
    """Graphs beside NCCL are untried."""
    return device.kind == "cuda" and device.world_size == 1 and options.compile != "false"


def fits_a_graph(criterion: Loss, options: DeviceOptions) -> bool:
    """A graph cannot hold a wait for the host, the random state that checkpointing saves, or padded batches' shapes."""
    waits = isinstance(criterion.attention, SDPATiles)
    return not (waits or criterion.model.checkpoint_every or options.layout == "padded")


def fused_classes() -> dict[type[nn.Module], type[nn.Module]]:
    """Our kernels compile in a fraction of the time that torch.compile takes."""
    from fast.kernels import activation, norm, rotate

    return {fused.__bases__[0]: fused for fused in (norm.FusedNorm, activation.FusedActivation, rotate.FusedRotate)}


def wants_int8(model: GPT, device: Device, options: DeviceOptions, recipe: Recipe, stored: dict[str, Any]) -> bool:
    is_possible = device.kind == "cpu" and int8.has_int8_instructions() and device.dtype != torch.float16
    is_possible = not device.splits_model and not device.any(not is_possible)
    if options.int8 == "true" and not is_possible:
        raise UserError("int8 needs a CPU with AVX2, float32 or bfloat16, and a whole model a rank; pass --int8 false")
    earlier = stored.get("int8", "false") if stored else "auto"  # a run goes on as it began
    if (choice := earlier if options.int8 == "auto" else options.int8) != "auto":
        return is_possible and choice == "true"
    # Rounding a weight costs the same for any number of tokens, and a narrow product is mostly rounding.
    is_quicker = recipe.positions_an_update / device.world_size >= 512 and model.config.n_embd >= 512
    is_quicker &= has_work_for(INT8_FROM, model, device, recipe)
    if device.any(not (is_possible and is_quicker and may_use_int8(device, options))):
        return False
    return check.int8_product(device) and not device.any(int8.products_gain(device.dtype) < LEAST_INT8_GAIN)


def size_in_gpt2s(model: GPT) -> float:
    return sum(shape.numel() for shape in tensor_shapes(model.config).values()) / 124e6


def has_work_for(least: int, model: GPT, device: Device, recipe: Recipe) -> bool:
    positions_a_thread = recipe.max_steps * recipe.positions_an_update / device.world_size / torch.get_num_threads()
    return device.any(positions_a_thread * size_in_gpt2s(model) >= least)


def is_worth_compiling(model: GPT, device: Device, options: DeviceOptions, recipe: Recipe) -> bool:
    """Whether a job of this length repays the seconds that compiling takes with cold caches."""
    if options.compile != "auto":
        return options.compile == "true"
    if device.kind == "cpu":
        return has_work_for(COMPILE_FROM, model, device, recipe)
    return has_triton(device, options) and recipe.max_steps * max(1.0, size_in_gpt2s(model)) >= 100


def reuse_freed_memory() -> None:
    """glibc gives big buffers back to the kernel, and each update would then pay for their page faults again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
