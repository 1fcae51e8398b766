"""For torchrun: runs finetune.py once for each argument, a string of flags. Starting the ranks is the slow part."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch.distributed as dist

import finetune
from device import Device
from flags import parse

if __name__ == "__main__":
    Device.close = lambda self: self.gather(None)  # the next run uses the same process group
    for flags in sys.argv[1:]:
        finetune.main(parse("finetune", flags.split()))
    dist.destroy_process_group()
