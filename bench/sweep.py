"""The sweep behind the default learning rates, and how many examples the defaults need to match configs/reference.py.

python bench/sweep.py ALPACA.parquet FOLDER

It trains on 1,000 rows and validates on 100 others. Runs that FOLDER already holds are not repeated.
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd

ROOT = Path(__file__).resolve().parent.parent
SOURCE, FOLDER = sys.argv[1], Path(sys.argv[2])
MODELS = ("gpt2", "HuggingFaceTB/SmolLM2-135M")
RATES = {"": ("3e-5", "1e-4", "3e-4"), "--use_peft": ("3e-4", "1e-3", "3e-3")}
SHAPES = ("--schedule constant", "--schedule cosine", "--warmup_steps 6")  # tried on GPT-2, at the middle rate
LINEAR = "--num_epochs 1 --eval_interval 0 --schedule linear --warmup_steps 1"


def rows_of(run: Path) -> list[dict[str, float]]:
    log = run / "metrics.jsonl"
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def train(model: str, flags: str, until: float = 0.0) -> list[dict[str, float]]:
    """Stops early once the validation loss is at most `until`."""
    run = FOLDER / "".join(filter(str.isalnum, model + flags))
    data = ["--dataset", FOLDER / "train.parquet", "--val_dataset", FOLDER / "val.parquet", "--max_new_tokens", "1"]
    flags = flags.replace("configs", str(ROOT / "configs"))
    command = [sys.executable, ROOT / "finetune.py", "--init", model, *data, "--output_dir", run, *flags.split()]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"})
    while process.poll() is None:
        time.sleep(1)
        if any(row.get("val_loss", 99) <= until for row in rows_of(run)):
            process.kill()
    return rows_of(run)


def final_loss(model: str, flags: str) -> float:
    loss = train(model, flags)[-1]["val_loss"]
    print(f"{model} {flags}: {loss:.4f}", flush=True)
    return loss


def examples_to_match(model: str) -> None:
    goal = final_loss(model, "configs/reference.py")
    rows = train(model, "--eval_interval 2", until=goal)
    reached = min((row["step"] for row in rows if row.get("val_loss", 99) <= goal), default=None)
    seen = reached and sum(row.get("examples", 0) for row in rows if row["step"] <= reached)
    print(f"{model}: the defaults reach {goal:.4f} after {seen} examples", flush=True)


FOLDER.mkdir(parents=True, exist_ok=True)
chosen = pd.read_parquet(SOURCE).sample(1100, random_state=0)
chosen[:1000].to_parquet(FOLDER / "train.parquet", index=False)
chosen[1000:].to_parquet(FOLDER / "val.parquet", index=False)
runs = [
    (model, f"{LINEAR} {kind} --learning_rate {rate}") for kind in RATES for rate in RATES[kind] for model in MODELS
]
runs += [(MODELS[0], f"{LINEAR} --learning_rate {RATES[''][1]} {shape}") for shape in SHAPES]
with ThreadPoolExecutor(os.cpu_count()) as pool:
    list(pool.map(final_loss, *zip(*runs, strict=True)))
    list(pool.map(examples_to_match, MODELS))
