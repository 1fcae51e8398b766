"""AdamW on one flat buffer a group, so that the norm, the all-reduce and the step are one call each.

It also keeps each weight's `working` copy in the compute dtype, which autocast would make anew in every pass.
"""

import torch
from torch import Tensor

from config import Options
from device import Device
from model import GPT, head_centre, needs_centring
from optimizer import EPSILON, AdamW, Group
from util import round_up

ALIGNMENT = 1024  # elements; matrix units want aligned tensors, and the kernel wants whole blocks


class FlatAdamW(AdamW):
    def __init__(self, model: GPT, device: Device, options: Options, use_kernel: bool) -> None:
        self.model, self.use_kernel = model, use_kernel
        self.working: list[Tensor] = []  # one a group
        super().__init__(model, device, options)
        self.weights_changed()

    def make_group(self, names: list[str], decay: float) -> Group:
        members = [self.parameters[name] for name in names]
        sizes = [round_up(weight.numel(), ALIGNMENT) for weight in members]

        def views(flat: Tensor) -> list[Tensor]:
            return [
                slot[: weight.numel()].view_as(weight) for slot, weight in zip(flat.split(sizes), members, strict=True)
            ]

        weights = torch.zeros(sum(sizes), device=self.device.where)
        for weight, view in zip(members, views(weights), strict=True):
            weight.data = view.copy_(weight.detach())
        gradients, means, squares = (torch.zeros_like(weights) for _ in range(3))
        self.working.append(weights.to(self.device.dtype))
        for weight, gradient, working in zip(members, views(gradients), views(self.working[-1]), strict=True):
            weight.grad, weight.working = gradient, working  # type: ignore[attr-defined]
        for kind, flat in (("weight", weights), ("mean", means), ("square", squares)):
            self.state |= {f"{kind}.{name}": view for name, view in zip(names, views(flat), strict=True)}
        return Group(decay, [weights], [gradients], [means], [squares])

    def squared_norm(self) -> Tensor:
        # A GPU sums as a tree. A CPU sums in a row, so it takes pieces short enough to stay exact.
        pieces = [piece for flat in self.gradients for piece in flat.split(2**20 if self.device.is_host else 2**30)]
        return torch.stack([piece.dot(piece) for piece in pieces]).sum()

    def step(self, count: int, rate: float, gradient_scale: float) -> None:
        if not self.use_kernel:
            return super().step(count, rate, gradient_scale)
        from fast.kernels.adamw import adamw_kernel

        corrections = (1 - self.betas[0] ** count, 1 - self.betas[1] ** count)
        for group, working in zip(self.groups, self.working, strict=True):
            buffers = (*group.weights, *group.gradients, *group.means, *group.squares, working)
            settings = (gradient_scale, rate, group.decay, *self.betas, *corrections, EPSILON)
            adamw_kernel[(len(working) // ALIGNMENT,)](*buffers, *map(float, settings), ALIGNMENT)
        self.centre_the_head()

    def weights_changed(self) -> None:
        for group, working in zip(self.groups, self.working, strict=True):
            working.copy_(group.weights[0])
        self.centre_the_head()

    @torch.no_grad()
    def centre_the_head(self) -> None:
        """Only the head reads this working copy. A tied embedding reads the weight itself."""
        head = self.model.lm_head.weight
        if hasattr(head, "working") and needs_centring(self.model.config, self.device.dtype):
            centre = head_centre(head)
            for rows, working in zip(head.split(8192), head.working.split(8192), strict=True):  # small temporaries
                torch.sub(rows, centre, out=working)
