"""Weights -> a model on the device, one tensor at a time, with no random start and no second copy."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from config import ModelOptions
from device import DataParallel
from loss import CentredHead
from model import GPT
from pretrained.lora import TrainedRows, adapt
from pretrained.quantize import Linear4bit
from pretrained.read import Weights
from util import UserError


def build_model(
    weights: Weights, parallel: DataParallel, options: ModelOptions, train: bool, centre: bool = True
) -> GPT:
    """Trained weights are float32. Frozen matrices, under LoRA or for inference, are held in the compute dtype."""
    device, config = parallel.device, weights.config
    if train:
        config = replace(config, dropout=options.dropout, attention_dropout=options.attention_dropout)
    with torch.device("meta"):
        model = GPT(config)
        # Only models with learned positions, GPT-2's kind, are known to have logits far from zero.
        centre = centre and device.dtype == torch.bfloat16 and model.transformer.wpe is not None
        if centre:
            model.lm_head = CentredHead(config.n_embd, config.vocab_size, bias=False)
    frozen = not train or weights.adapter is not None
    head = "transformer.wte" if config.tied_head else "lm_head"

    def load(layer: str) -> None:
        module: Any = model.get_submodule(layer)
        if (packed := weights.read_packed(f"{layer}.weight", device.where)) and packed.shape == module.weight.shape:
            module = Linear4bit(module, packed, device.dtype)  # its bias is loaded below
            model.set_submodule(layer, module)
        is_lowered = frozen and isinstance(module, nn.Linear | nn.Embedding) and not (centre and layer == head)
        dtype = device.dtype if is_lowered else torch.float32
        module.requires_grad_(not frozen)
        # Another pipeline stage's layer is not read, and stays on the meta device.
        for kind, empty in list(module.named_parameters(recurse=False)) if parallel.holds(layer) else ():
            stored = weights.read(f"{layer}.{kind}")
            if stored.shape != empty.shape:
                raise UserError(f"{weights.source}: {layer}.{kind} is {[*stored.shape]}, not {[*empty.shape]}")
            tensor = torch.empty(empty.shape, dtype=dtype, device=device.where)
            tensor.copy_(stored if device.is_mainstream else stored.to(dtype).contiguous())  # qaic takes no bfloat16
            setattr(module, kind, nn.Parameter(tensor, requires_grad=not frozen))
        if weights.adapter:
            adapt(model, layer, weights.adapter)

    layers = [name for name, module in model.named_modules() if list(module.parameters(recurse=False))]
    for index, block in enumerate(model.transformer.h):
        for layer in layers:
            if layer.startswith(f"transformer.h.{index}."):
                load(layer)
        parallel.place(block)  # before the next is loaded, so that no rank holds all of a model that is split
    for layer in layers:
        if ".h." not in layer and not (layer == "lm_head" and config.tied_head):
            load(layer)
    if config.tied_head:
        tie_head(model, weights.adapter.token_ids if weights.adapter else [])
    parallel.place(model)
    return model.train(train)


def tie_head(model: GPT, trained_tokens: list[int]) -> None:
    """On the device, since moving a tied model can untie it."""
    embedding = model.get_submodule("transformer.wte")
    if isinstance(embedding, TrainedRows):
        model.lm_head.weight = embedding.base.weight
        model.set_submodule("lm_head", TrainedRows(model.lm_head, trained_tokens, embedding.rows))
    else:
        model.lm_head.weight = model.transformer.wte.weight
