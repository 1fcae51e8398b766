"""The adapter that a LoRA run starts from."""

from dataclasses import replace

import torch
from torch import Tensor

from config import LoraOptions
from pretrained.adapter import ROWS, A, Adapter, B
from pretrained.architectures import is_in_a_block, their_layers, their_matrices
from pretrained.hub import split_revision
from pretrained.read import TABLES, Weights, generator_for, merged
from pretrained.records import language_model_of
from pretrained.template import Template
from util import UserError, say


def new_adapter(weights: Weights, options: LoraOptions) -> Adapter:
    """An adapter that changes nothing yet: A is random and B is zero."""
    config, rank = weights.config, options.lora_rank
    linear = {part: shape for part, shape in their_matrices(config).items() if is_in_a_block(part)}
    known = sorted({part.rpartition(".")[2] for part in linear})
    tensors: dict[str, Tensor] = {}
    for target in known if options.lora_targets in ((), ("all-linear",)) else options.lora_targets:
        if not (parts_named := [part for part in linear if f".{part}".endswith(f".{target}")]):
            raise UserError(f"lora_targets: this model has no layer {target}; it has {', '.join(known)}")
        for part in parts_named:
            out, width = linear[part]
            uniform = torch.rand(rank, width, generator=generator_for(part, options.seed))
            tensors |= {part + A: (2 * uniform - 1) / width**0.5, part + B: torch.zeros(out, rank)}
    trained_on = {split_revision(weights.source)[0]: weights.fingerprint}
    return Adapter(weights.source, rank, options.lora_alpha, [], tensors, n_head=config.n_head, trained_on=trained_on)


def with_trained_rows(adapter: Adapter, weights: Weights, token_ids: list[int]) -> Adapter:
    """The adapter, with these tokens' rows of the embedding and the head among what it trains."""
    config, ids, tensors = weights.config, sorted({*adapter.token_ids, *token_ids}), dict(adapter.tensors)
    for name in TABLES[: 1 if config.tied_head else 2] if ids else ():
        table = their_layers(config, name.removesuffix(".weight"))[0]
        tensors[table + ROWS] = adapter.merge(config, name, weights.read(name))[ids]
    return replace(adapter, token_ids=ids, tensors=tensors)


def with_adapter(weights: Weights, options: LoraOptions, template: Template) -> Weights:
    """With LoRA, an adapter given as `init` goes on training. Without, it is merged into its base."""
    if not options.use_peft:
        if options.quantize or (weights.quantize and not weights.adapter):
            raise UserError("4-bit weights (--quantize, or a bnb-4bit model) are frozen; add --use_peft")
        return merged(weights)
    token_ids = list(template.tokenizer.added_ids)  # frozen, their rows could not be learnt
    own_stops = language_model_of(weights.hf_config).get("eos_token_id", template.stop_ids)
    is_new_stop = template.stop_ids[0] not in [*(own_stops if isinstance(own_stops, list) else [own_stops]), *token_ids]
    if is_new_stop and options.lora_train_stop:
        token_ids.append(template.stop_ids[0])
        say(
            f"The adapter also trains the embedding of {template.stop_tokens[0]}, which ends a turn and is not the "
            "base model's own end token. llama.cpp and vLLM refuse such an adapter: give them the merged model, or "
            "for a portable adapter pass --lora_train_stop false."
        )
    if options.rope_scale:
        say("PEFT does not apply --rope_scale by itself: load the base with the config.json in the adapter's folder.")
    if weights.adapter:
        say(f"Going on with the adapter's own rank ({weights.adapter.rank}), alpha and layers.")
    adapter = with_trained_rows(weights.adapter or new_adapter(weights, options), weights, token_ids)
    rope_scale = options.rope_scale or adapter.rope_scale
    adapter = replace(adapter, dropout=options.lora_dropout, rope_scale=rope_scale, quantize=weights.quantize)
    return replace(weights, adapter=adapter)
