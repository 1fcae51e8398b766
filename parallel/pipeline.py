"""Pipeline parallelism: each stage has a run of the blocks, and torch's 1F1B schedule passes micro-batches along."""

import math
from itertools import accumulate
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from data import Batch
from loss import Loss
from model import GPTConfig, causal_attention
from pretrained.architectures import tensor_shapes
from util import UserError

MOST_BATCHES_A_STAGE = 16  # in one run of the schedule, which keeps a buffer for each micro-batch
LABELLED_SHARE = 2 / 3  # of the tokens, roughly; only those go through the head


def blocks_by_stage(config: GPTConfig, stages: int) -> list[int]:
    """How many blocks each stage gets. Work goes by the number of weights, and the last stage also has the head's."""
    block = sum(shape.numel() for name, shape in tensor_shapes(config).items() if ".h.0." in name)
    head = LABELLED_SHARE * config.vocab_size * config.n_embd / block
    last = max(1, round((config.n_layer + head) / stages - head))
    # Later stages get the odd blocks, since earlier ones have more micro-batches in flight.
    return [(config.n_layer - last + stage) // (stages - 1) for stage in range(stages - 1)] + [last]


class Pipeline:
    """Which stage has what. Without pipeline parallelism there is one stage."""

    def __init__(self, mesh: DeviceMesh, config: GPTConfig) -> None:
        self.group, self.stage, self.stages = mesh.get_group(), mesh.get_local_rank(), mesh.size()
        if self.stages > config.n_layer:
            raise UserError(
                f"--pipeline_parallel {self.stages} needs a block for each stage; this model has {config.n_layer}"
            )
        self.is_first, self.is_last, self.tied_head = self.stage == 0, self.stage == self.stages - 1, config.tied_head
        self.starts = [0, *accumulate(blocks_by_stage(config, self.stages))]
        self.blocks = range(self.starts[self.stage], self.starts[self.stage + 1])

    def stages_of(self, name: str) -> set[int]:
        """Those that have this layer or parameter. A tied head is a second copy of the embedding."""
        if name.startswith("transformer.h."):
            return {sum(start <= int(name.split(".")[2]) for start in self.starts) - 1}
        if name.startswith("transformer.wte") and self.tied_head:
            return {0, self.stages - 1}
        return {0} if name.startswith(("transformer.wte", "transformer.wpe")) else {self.stages - 1}

    def receive(self, x: Tensor) -> Tensor:
        dist.recv(x, group=self.group, group_src=self.stage - 1)
        return x

    def send(self, x: Tensor) -> None:
        dist.send(x.contiguous(), group=self.group, group_dst=self.stage + 1)

    def rounds(self, batches: list[Batch]) -> list[list[Batch]]:
        count = math.ceil(len(batches) / (MOST_BATCHES_A_STAGE * self.stages))
        return [batches[start::count] for start in range(count)]


class NoLoss(nn.Module):
    """The cross-entropy of a stage that does not have the head."""

    def forward(self, head: nn.Module, hidden: Tensor, targets: Tensor, scale: Tensor) -> Tensor:
        return torch.zeros_like(scale)


class Stage(nn.Module):
    """loss.Loss, cut between two blocks.

    The schedule carries tensors of one size, so the stream travels flat and padded. All else is looked up by the
    micro-batch's number."""

    def __init__(self, criterion: Loss, batches: list[Batch], scale: float) -> None:
        super().__init__()
        self.model = cast(Any, criterion.model)  # a SplitGPT
        self.criterion = criterion
        self.scale = torch.full((), scale, device=criterion.device.where)
        self.batches = [criterion.aligned(batch) for batch in batches]
        self.shapes = [self.model.stream_shape(*batch.tokens.shape) for batch in self.batches]
        self.size = max(shape.numel() for shape in self.shapes)

    def forward(self, flat: Tensor, number: Tensor) -> Tensor:
        criterion, batch, shape = self.criterion, self.batches[int(number)], self.shapes[int(number)]
        model, pipeline = self.model, self.model.pipeline
        tokens, positions, rows, targets, *end = criterion.send(batch).split([array.size for array in batch.arrays()])
        attend = criterion.attention(positions, *end) if end else causal_attention
        x = None if pipeline.is_first else flat[: shape.numel()].view(shape)
        with criterion.device.autocast():
            x = model.run_stage(x, tokens.view(batch.tokens.shape), positions.view(batch.tokens.shape), attend)
            if not pipeline.is_last:
                return F.pad(x.flatten(), (0, self.size - x.numel()))
            labelled = x.flatten(0, 1).index_select(0, rows)
            return criterion.cross_entropy(model.lm_head, labelled, targets, self.scale)[None]


class PipelinedLoss(nn.Module):
    """Runs the forward and backward passes of many micro-batches, and leaves the loop's `backward` nothing to do."""

    def __init__(self, criterion: Loss, pipeline: Pipeline) -> None:
        super().__init__()
        self.criterion, self.pipeline = criterion, pipeline

    def forward(self, batches: list[Batch], scale: float) -> Tensor:
        pipeline, where = self.pipeline, self.criterion.device.where
        module, numbers = Stage(self.criterion, batches, scale), torch.arange(len(batches))
        # Told the sizes, the stage need not run a trial pass to find them.
        stream, one = (torch.empty(size, device=where, requires_grad=True) for size in (module.size, 1))
        inputs = numbers[:1] if pipeline.is_first else stream
        outputs = one if pipeline.is_last else stream
        stage = PipelineStage(module, pipeline.stage, pipeline.stages, where, inputs, outputs, group=pipeline.group)
        schedule = Schedule1F1B(stage, len(batches), loss_fn=lambda loss, _: loss.sum(), scale_grads=False)
        arguments = [numbers] if pipeline.is_first else []  # it must have one, and ignores it
        try:
            losses = schedule.step(*arguments, number=numbers, target=numbers)
        except RuntimeError as error:
            raise (error.__cause__ or error) from None  # torch's wrapping hides that memory ran out
        return (losses.detach().sum() if pipeline.is_last else torch.zeros((), device=where)).requires_grad_()
