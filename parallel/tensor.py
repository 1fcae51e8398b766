"""Tensor parallelism: each rank has some attention heads, some of the MLP's units and some of the vocabulary.

Weights are DTensors and activations are plain tensors. Between the split layers runs the residual stream. With sequence
parallelism each rank has its own tokens of it, and without, all of them.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from loss import CentredHead
from model import GPT, Attend, Block, GPTConfig, Layer, Norm
from parallel import tensor_layers as layers
from pretrained.lora import LoRALinear, TrainedRows
from util import UserError


def base_of(layer: nn.Module) -> Any:
    """The linear or embedding layer itself, which an adapter may have wrapped."""
    return layer.base if isinstance(layer, LoRALinear | TrainedRows) else layer


class TensorParallel:
    def __init__(self, mesh: DeviceMesh, config: GPTConfig, sequence_parallel: bool, dtype: torch.dtype) -> None:
        self.mesh, self.config, self.dtype, self.size = mesh, config, dtype, mesh.size()
        self.stream: Placement = Shard(1) if sequence_parallel else Replicate()  # of (B, T, n_embd)
        self.token_shares = self.size if sequence_parallel else 1
        common = math.gcd(config.n_head, config.n_kv_head, config.n_hidden)
        if common % self.size:
            sizes = ", ".join(str(size) for size in range(2, common + 1) if common % size == 0)
            raise UserError(
                f"--tensor_parallel {self.size} must divide this model's {config.n_head} heads, {config.n_kv_head} key "
                f"heads and MLP width of {config.n_hidden}; "
                + (f"sizes that would work: {sizes}" if sizes else "no size does, so use --pipeline_parallel or fsdp")
            )

    def row_order(self, name: str, rows: int) -> Tensor | None:
        """For a layer that holds several (query, key and value, or gate and up), an order of its rows in which each
        rank's slice has its share of every part. Files keep the usual order."""
        config = self.config
        if name.endswith(("c_attn.weight", "c_attn.bias")):
            sizes = [heads * config.head_size for heads in (config.n_head, config.n_kv_head, config.n_kv_head)]
        elif name.endswith(("c_fc.weight", "c_fc.bias")):
            sizes = [config.n_hidden] * (rows // config.n_hidden)
        else:
            return None
        return torch.cat([part.view(self.size, -1) for part in torch.arange(rows).split(sizes)], dim=1).flatten()

    def split_block(self, block: Block) -> None:
        block.attn.heads = [heads // self.size for heads in block.attn.heads]
        for name in ("attn.c_attn", "mlp.c_fc"):
            self.split_outputs(block.get_submodule(name), name, self.stream)
        for name in ("attn.c_proj", "mlp.c_proj"):
            self.split_inputs(block.get_submodule(name))
        for name, module in block.named_modules():
            if isinstance(module, Norm):  # attention's own see (B, T, this rank's heads, head_size)
                self.replicate(module, Shard(2) if name.startswith("attn.") else self.stream)
        self.share_draws(block.drop)

    def split_ends(self, model: GPT) -> None:
        """The embeddings, the last norm and the head, or those of them that this stage has."""
        body, head = model.transformer, base_of(model.lm_head)
        self.share_draws(body.drop)
        for embedding in (body.wte, body.wpe):
            if embedding is not None and not base_of(embedding).weight.is_meta:
                self.split_embedding(embedding)
        if not body.ln_f.weight.is_meta:
            self.replicate(body.ln_f, self.stream)
            self.split_outputs(model.lm_head, "lm_head", Replicate())
            model.lm_head.register_forward_hook(lambda _, __, logits: self.as_dtensor(logits))
            if isinstance(head, CentredHead):
                layers.become(head, layers.SplitCentredHead)
        if self.config.tied_head:
            head.weight = base_of(body.wte).weight

    def split_outputs(self, layer: nn.Module, name: str, inputs: Placement) -> None:
        """Each rank reads the whole input, and computes some of the outputs."""
        base = base_of(layer)
        order = self.row_order(f"{name}.weight", len(base.weight))
        mine = (torch.arange(len(base.weight)) if order is None else order).chunk(self.size)[self.mesh.get_local_rank()]
        if isinstance(layer, LoRALinear):
            layers.become(layer, layers.ColwiseLoRA, mesh=self.mesh, inputs=inputs, mine=mine.to(base.weight.device))
        if isinstance(layer, TrainedRows):
            layers.SplitTrainedHead.adopt(layer, self.mesh, mine)
        is_trained = base.weight.requires_grad
        self.distribute(base, order, weight=Shard(0), bias=Shard(0))
        parallelize_module(base, self.mesh, ColwiseParallel(input_layouts=inputs)).requires_grad_(is_trained)

    def split_inputs(self, layer: nn.Module) -> None:
        """Each rank reads its own inputs, and their results are summed into the stream."""
        base, plan = base_of(layer), RowwiseParallel(output_layouts=self.stream)
        if isinstance(layer, LoRALinear):  # which sums its base's results and its own at once
            layers.become(layer, layers.RowwiseLoRA, mesh=self.mesh, stream=self.stream)
            plan = RowwiseParallel(output_layouts=Partial(), use_local_output=False)
        is_trained = base.weight.requires_grad
        self.distribute(base, weight=Shard(1), bias=Replicate())
        parallelize_module(base, self.mesh, plan).requires_grad_(is_trained)

    def split_embedding(self, layer: nn.Module) -> None:
        base = base_of(layer)
        if isinstance(layer, TrainedRows):
            frozen_rows = base.weight[layer.ids]
            layers.become(layer, layers.SplitTrainedEmbedding, frozen_rows=frozen_rows)
        first = self.mesh.get_local_rank() * math.ceil(len(base.weight) / self.size)
        layers.become(base, layers.SplitEmbedding, mesh=self.mesh, stream=self.stream, first=first)
        self.distribute(base, weight=Shard(0))

    def replicate(self, norm: Norm, inputs: Placement) -> None:
        layers.become(norm, layers.ReplicatedNorm, mesh=self.mesh, inputs=inputs, dtype=self.dtype)
        self.distribute(norm, weight=Replicate(), bias=Replicate())

    def share_draws(self, dropout: nn.Dropout) -> None:
        if self.stream.is_replicate():
            layers.become(dropout, layers.SharedDropout, mesh=self.mesh)

    def distribute(self, module: nn.Module, order: Tensor | None = None, **placements: Placement) -> None:
        """Every rank has read the same tensors, so each keeps a copy of its slice and nothing is sent."""
        for kind, whole in list(module.named_parameters(recurse=False)):
            rows = whole.detach() if order is None else whole.detach()[order]
            part = distribute_tensor(rows, self.mesh, [placements[kind]], src_data_rank=None).clone()
            setattr(module, kind, nn.Parameter(part, whole.requires_grad))

    def as_dtensor(self, logits: Tensor) -> DTensor:
        """The shape is given, since the last rank's share of the vocabulary may be smaller."""
        whole = torch.empty(*logits.shape[:-1], self.config.vocab_size, device="meta")
        return DTensor.from_local(
            logits, self.mesh, [Shard(logits.dim() - 1)], shape=whole.shape, stride=whole.stride()
        )

    def fill(self, idx: Tensor, positions: Tensor, attend: Attend) -> tuple[Tensor, Tensor, Attend]:
        """Adds tokens until the ranks can have equally many. Attention never sees them."""
        T = idx.size(1)
        if not (spare := -T % self.token_shares):
            return idx, positions, attend

        def attend_without_them(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
            return F.pad(attend(q[:, :T], k[:, :T], v[:, :T], layer), (0, 0, 0, 0, 0, spare))

        return F.pad(idx, (0, spare)), F.pad(positions, (0, spare)), attend_without_them

    def all_tokens(self, x: Tensor) -> Tensor:
        return DTensor.from_local(x, self.mesh, [self.stream]).full_tensor()
