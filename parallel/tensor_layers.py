"""The layers that torch's tensor-parallel plans do not cover, as they run on one tensor rank.

An adapter is small, so every rank has all of it, as plain tensors. Each uses a part, and mesh.py sums their gradients.
"""

from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate
from torch.distributed.tensor.parallel import loss_parallel
from torch.utils.checkpoint import checkpoint

from device import local
from loss import CentredHead, CrossEntropy
from model import Norm
from pretrained.lora import LoRALinear, TrainedRows

MOST_LOGITS = {"cpu": 2**24, "cuda": 2**28}  # in a chunk, over all ranks


def become(module: nn.Module, subclass: type[nn.Module], **attributes: Any) -> None:
    """In place, so that the module's parameters keep their names."""
    module.__class__ = subclass
    vars(module).update(attributes)


def as_term(x: Tensor, mesh: DeviceMesh) -> DTensor:
    """This rank's term of a sum over the ranks, which `redistribute` then works out."""
    return DTensor.from_local(x, mesh, [Partial()])


def gather(x: Tensor, mesh: DeviceMesh, placement: Placement) -> tuple[DTensor, Tensor]:
    """All tokens, for a planned layer and as a plain tensor. The backward pass sums the ranks' gradients."""
    whole = DTensor.from_local(x, mesh, [placement]).redistribute(mesh, [Replicate()])
    return whole, whole.to_local(grad_placements=[Partial()])


class SplitEmbedding(nn.Embedding):
    """Each rank looks up the tokens that it has. torch's own plan would make a gradient of the whole table."""

    mesh: DeviceMesh
    stream: Placement
    first: int  # the token of this rank's first row

    def forward(self, input: Tensor) -> Tensor:
        table, rows = local(self.weight), input - self.first
        is_mine = (rows >= 0) & (rows < len(table))
        return self.summed(F.embedding(rows * is_mine, table) * is_mine[..., None])

    def summed(self, x: Tensor) -> Tensor:
        return as_term(x, self.mesh).redistribute(self.mesh, [self.stream]).to_local()


class ReplicatedNorm(Norm):
    mesh: DeviceMesh
    inputs: Placement
    dtype: torch.dtype  # rounding here, and not in the next layer, halves what the ranks exchange

    def forward(self, x: Tensor) -> Tensor:
        return local(super().forward(DTensor.from_local(x, self.mesh, [self.inputs]))).to(self.dtype)


class SharedDropout(nn.Dropout):
    """Ranks draw differently, but their copies of the same tokens must stay the same."""

    mesh: DeviceMesh

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        mask = super().forward(torch.ones_like(input))
        dist.broadcast(mask, group=self.mesh.get_group(), group_src=0)
        return input * mask


class SplitCentredHead(CentredHead):
    def forward(self, x: Tensor) -> Tensor:
        total: Any = self.weight.detach().sum(dim=0)  # a DTensor, with a term on each rank
        return F.linear(x, self.weight - total.redistribute(placements=[Replicate()]) / len(self.weight))


class SplitCrossEntropy(CrossEntropy):
    """On logits that are split by vocabulary, and are never gathered. Only a chunk at a time is in float32."""

    def forward(self, head: nn.Module, hidden: Tensor, targets: Tensor, scale: Tensor) -> Tensor:
        logits = head(hidden)
        rows = MOST_LOGITS[hidden.device.type] // logits.size(1)
        chunks = zip(logits.split(rows), targets.split(rows), strict=True)
        # In training the backward pass needs loss_parallel too, so mesh.py has entered it already.
        with nullcontext() if torch.is_grad_enabled() else loss_parallel():
            losses = [checkpoint(self.summed, *chunk, use_reentrant=False) for chunk in chunks]
        return scale * torch.stack(losses).sum()

    def summed(self, logits: Tensor, targets: Tensor) -> Tensor:
        return local(F.cross_entropy(logits.float(), targets, reduction="sum"))


class ColwiseLoRA(LoRALinear):
    mesh: DeviceMesh
    inputs: Placement
    mine: Tensor  # this rank's outputs

    def forward(self, x: Tensor) -> Tensor:
        for_base, x = gather(x, self.mesh, self.inputs)
        return self.base(for_base) + F.linear(F.linear(self.drop(x), self.lora_A), self.up()[self.mine])


class RowwiseLoRA(LoRALinear):
    mesh: DeviceMesh
    stream: Placement

    def forward(self, x: Tensor) -> Tensor:
        down = self.lora_A.chunk(self.mesh.size(), dim=1)[self.mesh.get_local_rank()]
        update = F.linear(F.linear(self.drop(x), down), self.up())
        return (self.base(x) + as_term(update, self.mesh)).redistribute(self.mesh, [self.stream]).to_local()


class SplitTrainedEmbedding(TrainedRows):
    frozen_rows: Tensor  # of the trained tokens, from before the table was split

    def forward(self, x: Tensor) -> Tensor:
        change = (self.rows - self.frozen_rows) / self.base.mesh.size()  # every rank adds an equal term
        return self.base(x) + self.base.summed(self.look_up(x, change))


class SplitTrainedHead(TrainedRows):
    mesh: DeviceMesh
    mine: Tensor  # which of the trained rows are in this rank's share of the vocabulary
    columns: Tensor  # and where they are in it

    @classmethod
    def adopt(cls, head: TrainedRows, mesh: DeviceMesh, tokens: Tensor) -> None:
        mine, columns = (head.ids[:, None] == tokens.to(head.ids.device)).nonzero().T
        become(head, cls, mesh=mesh, mine=mine, columns=columns)

    def forward(self, x: Tensor) -> Tensor:
        for_base, x = gather(x, self.mesh, Replicate())
        change = self.rows[self.mine] - local(self.base.weight)[self.columns]
        return self.base(for_base).index_add(-1, self.columns, F.linear(x, change))
