"""For torchrun: runs finetune.py once for each argument, a string of flags. Starting the ranks is the slow part.

Each rank also leaves, in the run's folder, the share of the weights and of the residual stream that it held.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch.distributed as dist

import finetune
from device import Device, local
from flags import parse
from model import GPT
from parallel import tensor_layers
from training import checkpoint_tensors

shares, run_blocks = {}, GPT.run_blocks


def run_blocks_and_measure(model, blocks, x, positions, attend):
    if not shares:  # before FSDP has gathered a block
        weights = list(model.transformer.h.parameters())
        shares["weights"] = sum(local(weight).numel() for weight in weights) / sum(weight.numel() for weight in weights)
        shares["tokens"] = x.size(1) / positions.size(1)
    return run_blocks(model, blocks, x, positions, attend)


if __name__ == "__main__":
    GPT.run_blocks = run_blocks_and_measure
    Device.close = lambda self: self.gather(None)  # the next run uses the same process group
    tensor_layers.MOST_LOGITS["cpu"], checkpoint_tensors.PART_BYTES = 30_000, 300_000  # so that there are several
    for flags in sys.argv[1:]:
        shares.clear()
        folder = finetune.main(parse("finetune", flags.split()))["folder"]
        Path(folder, f"shares-{dist.get_rank()}.json").write_text(json.dumps(shares))
    dist.destroy_process_group()
