"""Ways to split a model over the ranks: a file for each kind, and mesh.py, which combines them."""

import torch

from config import DeviceOptions
from device import DataParallel, Device
from util import UserError


def choose_parallelism(device: Device, options: DeviceOptions) -> DataParallel:
    sizes = {"--tensor_parallel": options.tensor_parallel, "--pipeline_parallel": options.pipeline_parallel}
    asked = " with ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
    if not device.is_mainstream and (asked or device.splits_model):
        raise UserError(
            f"{asked or '--parallel fsdp'} needs collectives that {device.kind} is not known to have; drop it, and "
            "the ranks use --parallel ddp"
        )
    if device.world_size % (needed := options.tensor_parallel * options.pipeline_parallel):
        raise UserError(
            f"{asked} needs {needed} ranks or a multiple of that, and this job has {device.world_size}; launch it "
            f"with torchrun --nproc-per-node {needed}"
        )
    if options.pipeline_parallel > 1 and torch.__version__ < "2.10":  # its stages send one dtype and expect another
        raise UserError("--pipeline_parallel needs torch 2.10 or newer; upgrade it, or use --parallel fsdp")
    if not device.splits_model:
        return DataParallel(device)
    from parallel.mesh import MeshParallel  # DTensor takes a second to import

    return MeshParallel(device, options)
