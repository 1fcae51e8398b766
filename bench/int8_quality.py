"""Trains with and without int8 products, and sets the gap between them beside the gap between two seeds.

python bench/int8_quality.py DATA_FOLDER RUNS_FOLDER

DATA_FOLDER holds alpaca.parquet, gsm8k_train.jsonl and grammar.csv. Repeating the command resumes it.
"""

import json
import subprocess
import sys
from itertools import product
from pathlib import Path

FINETUNE = Path(__file__).resolve().parent.parent / "finetune.py"
MODELS = {"GPT-2": "gpt2", "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M"}
TUNINGS = {"in full": "", "LoRA": "--use_peft"}
TASKS = {
    "Alpaca": "alpaca.parquet --batch_size 8 --val_size 48 --max_new_tokens 1",
    "GSM8K": "gsm8k_train.jsonl --batch_size 4 --val_size 24 --max_new_tokens 1",
    "grammar": "grammar.csv --batch_size 8 --val_size 48 --metrics f1 --max_new_tokens 40",
}
VARIANTS = {"exact": "--int8 false", "another seed": "--int8 false --seed 1", "int8": "--int8 true"}


def result(data: str, folder: Path, flags: str) -> str:
    words = f"--dataset {data}/{flags} --eval_interval 0 --output_dir {folder}".split()
    subprocess.run([sys.executable, str(FINETUNE), *words], check=True, capture_output=True)
    after = json.loads((folder / "summary.json").read_text())["after"]
    return f"{after['val_loss']:.4f}" + (f", F1 {after['f1']:.3f}" if "f1" in after else "")


def main(data: str, runs: str) -> None:
    jobs = [(*job, 24) for job in product(TASKS, MODELS, TUNINGS)]
    jobs.insert(4, ("Alpaca", "GPT-2", "in full", 500))
    print(f"| data | model | tuning | updates | {' | '.join(VARIANTS)} |\n" + "|---" * 7 + "|")
    for task, model, tuning, steps in jobs:
        flags = f"{TASKS[task]} --init {MODELS[model]} {TUNINGS[tuning]} --max_steps {steps}"
        flags += " --batch_size 4" * (steps > 100)
        name = f"{task}-{model}-{tuning}-{steps}".replace(" ", "-")
        cells = [result(data, Path(runs, f"{name}-{n}"), f"{flags} {own}") for n, own in enumerate(VARIANTS.values())]
        print(f"| {task} | {model} | {tuning} | {steps} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
