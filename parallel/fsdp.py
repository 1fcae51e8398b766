"""FSDP: each rank keeps a slice of every weight, and gathers the rest of a block while that block computes."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from device import DataParallel, Device, local_grads, sum_of_squares
from model import GPT


class FullyShardedDataParallel(DataParallel):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.mesh = init_device_mesh(device.kind, (self.ranks,))
        warnings.filterwarnings("ignore", ".*returned a view tensor")  # no block's output is changed in place

    def place(self, module: nn.Module) -> None:
        # The head is gathered as it is stored, so that it is centred before it is rounded.
        dtype = None if isinstance(module, GPT) else self.device.dtype
        precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        self.outermost = fully_shard(module, mesh=self.mesh, mp_policy=precision)
        self.outermost.set_force_sum_reduction_for_comms(True)  # gloo cannot average, so sum and then divide
        if isinstance(module, GPT):
            register_fsdp_forward_method(module, "hidden")

    def wrap(self, criterion: nn.Module) -> nn.Module:
        return criterion

    def grad_norm(self, parameters: list[nn.Parameter]) -> Tensor:
        return self.sum(sum_of_squares(local_grads(parameters))).sqrt()

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.detach().full_tensor().cpu()  # type: ignore[attr-defined]

    def load(self, state: dict[str, Tensor], read: Callable[[dict[str, Tensor]], None]) -> None:
        self.outermost.reshard()  # a forward pass alone leaves the old embeddings gathered
        read(state)
