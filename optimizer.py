"""AdamW on float32 weights, with gradients that add up in place over an update's micro-batches."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from config import Options
from device import Device, local
from model import GPT

EPSILON = 1e-8


@dataclass
class Group:
    """Parameters that share a weight decay. Under FSDP, gradients and moments are this rank's slices."""

    decay: float
    weights: list[Tensor]
    gradients: list[Tensor]
    means: list[Tensor]
    squares: list[Tensor]


class AdamW:
    def __init__(self, model: GPT, device: Device, options: Options) -> None:
        self.device, self.betas = device, (options.beta1, options.beta2)
        self.parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.state: dict[str, Tensor] = {}  # all that a checkpoint holds, by "weight.", "mean." or "square." + name
        matrices = [name for name, weight in self.parameters.items() if weight.dim() >= 2]
        vectors = [name for name, weight in self.parameters.items() if weight.dim() < 2]
        decays = ((matrices, options.weight_decay), (vectors, 0.0))
        self.groups = [self.make_group(names, decay) for names, decay in decays if names]

    def make_group(self, names: list[str], decay: float) -> Group:
        group = Group(decay, [], [], [], [])
        for name in names:
            weight = self.parameters[name]
            weight.grad, mean, square = (torch.zeros_like(weight) for _ in range(3))
            self.state |= {f"weight.{name}": weight, f"mean.{name}": mean, f"square.{name}": square}
            group.weights.append(weight)  # not its slice, which FSDP may move
            group.gradients.append(local(weight.grad))
            group.means.append(local(mean))
            group.squares.append(local(square))
        return group

    @property
    def gradients(self) -> list[Tensor]:
        return [gradient for group in self.groups for gradient in group.gradients]

    def squared_norm(self) -> Tensor:
        # In pieces, because one float32 sum over millions of terms drops the small ones.
        pieces = [piece for gradient in self.gradients for piece in gradient.flatten().split(2**22)]
        return torch.stack([piece.square().sum() for piece in pieces]).sum()

    def step(self, count: int, rate: float, gradient_scale: float) -> None:
        """Applies the `count`th step, with the gradients times `gradient_scale`, and clears them."""
        for group in self.groups:
            if gradient_scale != 1:
                for gradient in group.gradients:
                    gradient.mul_(gradient_scale)
            where = self.device.where if self.device.is_tuned else "cpu"
            steps_before = list(torch.full((len(group.weights),), count - 1.0, device=where))
            adamw(
                params=[local(weight) for weight in group.weights],
                grads=group.gradients,
                exp_avgs=group.means,
                exp_avg_sqs=group.squares,
                max_exp_avg_sqs=[],
                state_steps=steps_before,
                fused=self.device.is_tuned,
                beta1=self.betas[0],
                beta2=self.betas[1],
                lr=rate,
                weight_decay=group.decay,
                eps=EPSILON,
                amsgrad=False,
                maximize=False,
            )
        self.clear_gradients()
        self.weights_changed()

    def clear_gradients(self) -> None:
        for gradient in self.gradients:
            gradient.zero_()

    def weights_changed(self) -> None:
        """Called after a step or a load, for an optimizer that keeps copies of the weights."""
