"""FSDP: each data rank keeps a slice of every weight, and gathers the rest of a block while that block computes."""

import warnings

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from model import GPT


def shard(module: nn.Module, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    """Called on each block, and last on the whole model."""
    warnings.filterwarnings("ignore", ".*returned a view tensor")  # no block's output is changed in place
    # The head is gathered as it is stored, so that it is centred before it is rounded.
    gathered_dtype = None if isinstance(module, GPT) else dtype
    precision = MixedPrecisionPolicy(gathered_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    of_other_stages = {parameter for parameter in module.parameters() if parameter.is_meta}
    sharded = fully_shard(module, mesh=mesh, mp_policy=precision, ignored_params=of_other_stages)
    sharded.set_force_sum_reduction_for_comms(True)  # gloo cannot average, so sum and then divide
    if isinstance(module, GPT):
        register_fsdp_forward_method(module, "run_stage")
