"""All that it takes to answer a prompt."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from device import Device
from inference.decoder import Decoder
from model import GPT
from pretrained.template import Template


@dataclass
class Engine:
    model: GPT
    template: Template
    device: Device
    decoder: Callable[[GPT, Device, int, int], Decoder] = Decoder  # fast/ has quicker ones

    def agree_on(self, choices: Tensor) -> None:
        """Ranks that run one model together and rounded differently would stop at different times, and hang.

        The last rank decides, since in a pipeline only the last stage has the head."""
        if self.device.splits_model:
            dist.broadcast(choices, src=self.device.world_size - 1)
