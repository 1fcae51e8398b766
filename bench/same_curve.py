"""Trains on the fast path and on the plain one, and compares their losses update by update.

python bench/same_curve.py --init scratch --n_layer 2 --n_embd 64 --batch_size 8 --max_steps 300

Every flag goes to finetune.py.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np


def losses(*flags: str) -> tuple[np.ndarray, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(Path(__file__).parent.parent / "finetune.py"), *sys.argv[1:], *flags]
        subprocess.run([*command, "--output_dir", folder], check=True, stdout=subprocess.DEVNULL)
        rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return np.array([row["loss"] for row in rows if "loss" in row]), rows[-1]["val_loss"]


(fast, fast_end), (plain, plain_end) = losses(), losses("--layout", "padded", "--fast", "false")
gaps = np.abs(fast / plain - 1)
print(f"{len(gaps)} updates, from a loss of {plain[0]:.3f} to {plain[-1]:.3f}")
print(f"the paths differ by {gaps.mean():.4%} on average, and {gaps.max():.4%} at most")
print(f"validation loss {fast_end:.4f} on the fast path, {plain_end:.4f} on the plain one")
