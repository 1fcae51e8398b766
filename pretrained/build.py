"""`--init` -> a model on the device, one tensor at a time, with no random start and no second copy."""

from dataclasses import replace

import torch
from torch import nn

from config import Options
from device import Device, reuse_freed_memory
from fast.onednn_weights import lay_out_weights
from model import GPT, needs_centring
from pretrained import lora
from pretrained.hub import newest_run
from pretrained.open import open_pretrained
from pretrained.read import (
    Weights,
    merged,
    with_centred_head,
)
from pretrained.template import Template, load_template
from util import UserError


def build_model(weights: Weights, device: Device, options: Options, train: bool) -> GPT:
    """Trained weights are float32. Frozen matrices, under LoRA or for inference, are held in the compute dtype."""
    with torch.device("meta"):
        model = GPT(replace(weights.config, dropout=options.dropout if train else 0.0))
    frozen = not train or weights.adapter is not None
    has_trained_rows = weights.adapter is not None and weights.adapter.token_ids
    level_matters = has_trained_rows or options.repetition_penalty != 1
    if frozen and needs_centring(weights.config, device.dtype) and not level_matters:
        weights = with_centred_head(weights)

    def load(layer: str) -> None:
        module = model.get_submodule(layer)
        for kind, empty in list(module.named_parameters(recurse=False)):
            stored = weights.read(f"{layer}.{kind}")
            if stored.shape != empty.shape:
                raise UserError(f"{weights.source}: {layer}.{kind} is {[*stored.shape]}, not {[*empty.shape]}")
            dtype = device.dtype if frozen and isinstance(module, nn.Linear | nn.Embedding) else torch.float32
            tensor = torch.empty(empty.shape, dtype=dtype, device=device.where)
            tensor.copy_(stored if device.is_tuned else stored.to(dtype).contiguous())  # qaic cannot take bfloat16
            setattr(module, kind, nn.Parameter(tensor, requires_grad=not frozen))
        if weights.adapter:
            lora.adapt(model, layer, weights.adapter)

    layers = [name for name, module in model.named_modules() if list(module.parameters(recurse=False))]
    for index, block in enumerate(model.transformer.h):
        for layer in layers:
            if layer.startswith(f"transformer.h.{index}."):
                load(layer)
        if device.sharded:  # before the next block is loaded, so that no rank holds the whole model
            device.shard(block)
    for layer in layers:
        if ".h." not in layer and not (layer == "lm_head" and weights.config.tied_head):
            load(layer)
    if weights.config.tied_head:  # tied here, on the device: moving a tied model can untie it
        if isinstance(model.transformer.wte, lora.TrainedRows):
            model.set_submodule("lm_head", model.transformer.wte)
        else:
            model.lm_head.weight = model.transformer.wte.weight
    if device.sharded:
        device.shard(model)
    if device.is_bfloat16_cpu and not train:
        lay_out_weights(model)
    if device.is_host and not train:  # a trainer first has to make its optimizer
        reuse_freed_memory()
    return model.train(train)


def load_for_inference(init: str | None, options: Options, device: Device) -> tuple[GPT, Template]:
    weights, tokenizer = open_pretrained(init or newest_run(), options)
    return build_model(merged(weights), device, options, train=False), load_template(tokenizer, options.template)
