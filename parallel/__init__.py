"""Ways to split a model over the ranks. Each is a subclass of device.DataParallel."""

from config import DeviceOptions
from device import DataParallel, Device
from util import UserError


def choose_parallelism(device: Device, options: DeviceOptions) -> DataParallel:
    if not device.splits_model:
        return DataParallel(device)
    if not device.is_mainstream:
        raise UserError(f"FSDP needs collectives that {device.kind} lacks; pass --parallel ddp")
    from parallel.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(device)
