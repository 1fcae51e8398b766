"""Trains with and without int8 products, and sets the gap between them beside the gap between two seeds.

python bench/int8_quality.py DATA_FOLDER RUNS_FOLDER [TASK ...]

DATA_FOLDER holds alpaca.parquet, gsm8k_train.jsonl and grammar.csv. Repeating the command resumes it.
"""

import json
import subprocess
import sys
from itertools import product
from pathlib import Path

# These batches are small, so that the table takes hours and not days. They get the int8 head all the same.
FINETUNE = f"""
import runpy, sys
sys.path.insert(0, {str(Path(__file__).resolve().parent.parent)!r})
import fast
fast.int8_head.LEAST_ROWS = 2
runpy.run_module("finetune", run_name="__main__")
"""
MODELS = {"GPT-2": "gpt2", "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M"}
TUNINGS = {"in full": "", "LoRA": "--use_peft", "QLoRA": "--use_peft --quantize nf4"}
TASKS = {
    "Alpaca": "alpaca.parquet --max_steps 24 --batch_size 8 --val_size 48 --max_new_tokens 1",
    "GSM8K": "gsm8k_train.jsonl --max_steps 24 --batch_size 2 --val_size 16 --max_new_tokens 1",
    "grammar": "grammar.csv --max_steps 24 --batch_size 4 --val_size 32 --metrics f1 --max_new_tokens 32",
    "long": "alpaca.parquet --max_steps 500 --batch_size 2 --val_size 100 --max_new_tokens 1",  # GPT-2 in full alone
}
VARIANTS = {
    "exact": "--dtype float32 --int8 false",
    "another seed": "--dtype float32 --int8 false --seed 1",
    "int8": "--dtype float32 --int8 true",
    "exact in bfloat16": "--dtype bfloat16 --int8 false",
    "int8 in bfloat16": "--dtype bfloat16 --int8 true",
}


def result(data: str, folder: Path, flags: str) -> str:
    words = f"--dataset {data}/{flags} --eval_interval 0 --output_dir {folder}".split()
    subprocess.run([sys.executable, "-c", FINETUNE, *words], check=True, capture_output=True)
    after = json.loads((folder / "summary.json").read_text())["after"]
    return f"{after['val_loss']:.4f}" + (f", F1 {after['f1']:.3f}" if "f1" in after else "")


def main(data: str, runs: str, *tasks: str) -> None:
    print(f"| task | model | tuning | {' | '.join(VARIANTS)} |\n" + "|---" * (3 + len(VARIANTS)) + "|")
    for task in tasks or TASKS:
        for model, tuning in list(product(MODELS, TUNINGS))[: 1 if task == "long" else None]:
            flags, name = f"{TASKS[task]} --init {MODELS[model]} {TUNINGS[tuning]}", f"{task} {model} {tuning}"
            folders = {Path(runs, f"{name} {variant}".replace(" ", "-")): own for variant, own in VARIANTS.items()}
            cells = [result(data, folder, f"{flags} {own}") for folder, own in folders.items()]
            print(f"| {task} | {model} | {tuning} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
