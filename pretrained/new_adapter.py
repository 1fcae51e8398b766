"""The adapter that a LoRA run starts from."""

from dataclasses import replace

import torch
from torch import Tensor

from config import LoraOptions
from pretrained.adapter import ROWS, A, Adapter, B
from pretrained.architectures import is_in_a_block, their_layers, their_matrices
from pretrained.read import TABLES, Weights, generator_for, merged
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
    trained_on = {weights.source: weights.fingerprint}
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
        return merged(weights)
    own_stop = weights.hf_config.get("eos_token_id", template.stop_ids[0])
    never_learnt = set(template.stop_ids[:1]) - set(own_stop if isinstance(own_stop, list) else [own_stop])
    token_ids = sorted({*template.tokenizer.added_ids, *never_learnt})  # frozen, these could not be learnt
    if weights.adapter:
        say(f"Going on with the adapter's own rank ({weights.adapter.rank}), alpha and layers.")
    adapter = with_trained_rows(weights.adapter or new_adapter(weights, options), weights, token_ids)
    rope_scale = options.rope_scale or adapter.rope_scale
    return replace(weights, adapter=replace(adapter, dropout=options.lora_dropout, rope_scale=rope_scale))
