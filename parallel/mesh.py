"""Arranges the ranks as (pipeline, data, tensor), applies each kind, and joins up what the kinds have split."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Placement, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel

from config import DeviceOptions
from data import Batch
from device import DataParallel, Device, local, sum_of_squares, whole
from model import GPT, Block, GPTConfig
from parallel import fsdp
from parallel.pipeline import NoLoss, Pipeline, PipelinedLoss
from parallel.split_model import SplitGPT
from parallel.tensor import TensorParallel
from parallel.tensor_layers import SplitCrossEntropy, become


def group_along(grid: Tensor, dim: int, device: Device) -> dist.ProcessGroup:
    """The ranks that differ from this one in that dimension alone. init_device_mesh's groups would take no timeout."""
    lines = grid.movedim(dim, -1).flatten(0, -2).tolist()
    return cast(dist.ProcessGroup, dist.new_subgroups_by_enumeration(lines, timeout=device.timeout)[0])


def placements_of(tensor: Any) -> dict[str, Placement]:
    """By the name of the mesh's dimension."""
    is_plain = not isinstance(tensor, DTensor)
    return {} if is_plain else dict(zip(tensor.device_mesh.mesh_dim_names, tensor.placements, strict=True))


class MeshParallel(DataParallel):
    def __init__(self, device: Device, options: DeviceOptions) -> None:
        super().__init__(device)
        self.options, self.stages, self.tensor_ranks = options, options.pipeline_parallel, options.tensor_parallel
        # Tensor ranks exchange the most, so they are neighbours, which torchrun puts on one host.
        grid = torch.arange(device.world_size).view(self.stages, -1, self.tensor_ranks)
        groups = [group_along(grid, dim, device) for dim in range(3)]
        self.mesh = DeviceMesh.from_group(groups, device.kind, grid, mesh_dim_names=("pipeline", "data", "tensor"))
        self.ends = group_along(grid[[0, -1]], 0, device) if self.stages > 1 else None  # first and last stages
        self.rank, self.ranks = self.mesh["data"].get_local_rank(), self.mesh["data"].size()
        self.is_fsdp = options.parallel == "fsdp" and self.ranks > 1
        self.trained: dict[str, Any] = {}  # this stage's parameters

    def plan(self, config: GPTConfig) -> None:
        self.pipeline, self.tensor = Pipeline(self.mesh["pipeline"], config), None
        if self.tensor_ranks > 1:
            self.tensor = TensorParallel(self.mesh["tensor"], config, self.options.sequence_parallel, self.device.dtype)

    def holds(self, layer: str) -> bool:
        return self.pipeline.stage in self.pipeline.stages_of(layer)

    def place(self, module: nn.Module) -> None:
        if isinstance(module, Block):
            if module.attn.number not in self.pipeline.blocks:
                return
            module.attn.number -= self.pipeline.blocks.start  # its place in this stage's KV cache
            if self.tensor:
                self.tensor.split_block(module)
        if isinstance(module, GPT):
            become(module, SplitGPT, pipeline=self.pipeline, tensor=self.tensor)
            if self.tensor:
                self.tensor.split_ends(module)
            if module.config.tied_head and not self.pipeline.is_last:
                module.set_submodule("lm_head", nn.Identity())  # so that fast/ makes no working copy of it
        if self.is_fsdp:
            fsdp.shard(module, self.mesh["data"], self.device.dtype)
        if isinstance(module, GPT):
            self.model = module
            self.trained = {name: p for name, p in module.named_parameters() if p.requires_grad and not p.is_meta}

    def wrap(self, criterion: Any) -> nn.Module:
        if not self.pipeline.is_last:
            criterion.cross_entropy = NoLoss()
        elif self.tensor:
            criterion.cross_entropy = SplitCrossEntropy()
        return PipelinedLoss(criterion, self.pipeline) if self.stages > 1 else criterion

    def micro_batches(self, batches: list[Batch]) -> Iterator[Any]:
        """A pipeline takes many at a time."""
        part = self.pipeline.stage * self.tensor_ranks + self.mesh.get_local_rank("tensor")
        self.device.seed((torch.initial_seed() + part) % 2**32)  # or all parts of a model would drop the same units
        with loss_parallel() if self.tensor else nullcontext():
            yield from self.pipeline.rounds(batches) if self.stages > 1 else batches
        for name, parameter in self.trained.items():
            self.complete_gradient(name, parameter)

    def complete_gradient(self, name: str, parameter: Any) -> None:
        """Ranks with the same weight have each seen a part of the update. FSDP has already averaged its own."""
        if "tensor" in placements_of(parameter):
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        elif self.tensor:  # an adapter's
            dist.all_reduce(local(parameter.grad), group=self.mesh.get_group("tensor"))
        if len(self.pipeline.stages_of(name)) > 1:
            dist.all_reduce(local(parameter.grad), group=self.ends)
        if self.ranks > 1 and not self.is_fsdp:
            dist.all_reduce(local(parameter.grad).div_(self.ranks), group=self.mesh.get_group("data"))

    def sum(self, value: Tensor) -> Tensor:
        """Of a loss, which every tensor rank of the last stage has. Other stages have 0."""
        dist.all_reduce(value)
        return value / self.tensor_ranks

    def grad_norm(self, parameters: list[nn.Parameter]) -> Tensor:
        by_copies = defaultdict(list)  # each number counts once, however many ranks have it
        for name, parameter in self.trained.items():
            cuts = [kind for kind, placement in placements_of(parameter).items() if not placement.is_replicate()]
            slices = math.prod(self.mesh.get_group(kind).size() for kind in cuts)
            copies = len(self.pipeline.stages_of(name)) * self.ranks * self.tensor_ranks // slices
            by_copies[copies].append(local(parameter.grad))
        total = torch.zeros((), device=self.device.where)
        for copies, grads in by_copies.items():
            total += sum_of_squares(grads) / copies
        dist.all_reduce(total)
        return total.sqrt()

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        tensor = torch.empty_like(tensor, device=self.device.where) if tensor.is_meta else whole(tensor.detach())
        if self.stages > 1:
            tensor = tensor.contiguous()
            dist.broadcast(tensor, group=self.pipeline.group, group_src=min(self.pipeline.stages_of(name)))
        order = self.tensor.row_order(name, len(tensor)) if self.tensor else None
        return (tensor if order is None else tensor[order.argsort()]).cpu()

    @torch.no_grad()
    def load(self, state: dict[str, Tensor], read: Callable[[dict[str, Tensor]], None]) -> None:
        if isinstance(self.model, FSDPModule):
            self.model.reshard()  # a forward pass alone leaves the old embeddings gathered
        held = {name: tensor for name, tensor in state.items() if not tensor.is_meta}
        if not self.tensor:
            return read(held)
        for name, tensor in held.items():  # whole and one at a time, to put its rows in order
            stored = torch.empty(tensor.shape)
            read({name: stored})
            if (order := self.tensor.row_order(name, len(stored))) is not None:
                stored = stored[order]
            if isinstance(tensor, DTensor):
                stored = distribute_tensor(stored, tensor.device_mesh, tensor.placements, src_data_rank=None)
            local(tensor).copy_(local(stored))
