"""Prints the peak memory and the time of an update for one process, and for two ranks under each kind of split.

python bench/parallel.py [--dataset alpaca.parquet]

The model is GPT-2's design at 204M parameters, with random weights. Any flags go to finetune.py.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
JOB = "--init scratch --n_embd 1024 --batch_size 16 --max_steps 3 --val_size 8 --eval_interval 0 --max_new_tokens 1"
TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
SPLITS = ["", "--parallel fsdp", "--tensor_parallel 2", "--pipeline_parallel 2"]


def measure(split: str) -> tuple[int, float]:
    """The highest peak of any rank over the whole job, and the median time of the updates after the first."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [*f"{JOB} --compile false {split}".split(), *sys.argv[1:], "--output_dir", folder]
        launcher = TWO_RANKS if split else []
        done = subprocess.run([sys.executable, *launcher, ROOT / "finetune.py", *flags], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
        peaks = json.loads(Path(folder, "summary.json").read_text())["peak_memory_bytes"]
    return max(peaks), statistics.median([row["seconds"] for row in rows if "seconds" in row][1:])


if __name__ == "__main__":
    print("| split | a rank's peak, GiB | share of one process's | an update, s |\n|---|---|---|---|")
    alone = 0
    for split in SPLITS:
        peak, seconds = measure(split)
        alone = alone or peak
        name = f"`{split}`" if split else "one process"
        print(f"| {name} | {peak / 2**30:.2f} | {peak / alone:.2f} | {seconds:.1f} |", flush=True)
