"""Times whole commands, from process start to exit, beside the shortest transformers script that does the same.

python bench/commands.py MODEL ALPACA.parquet DTYPE [REPEATS]

MODEL is a hub name or a Hugging Face folder. The sides take turns, and each figure is the median of the repeats.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

ROOT = Path(__file__).resolve().parent.parent
FROM_PYTHON = "import sys; sys.path.insert(0, {!r}); import nanosft; nanosft.{}(*sys.argv[1:])"
OPENING = """
import json, os, sys, torch, transformers
device = "cuda" if torch.cuda.is_available() else "cpu"
compute_dtype = getattr(torch, sys.argv[2])
rows = [json.loads(line) for line in open("rows.jsonl")]
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], padding_side="left")
tokenizer.pad_token = tokenizer.eos_token

def load(name=sys.argv[1], dtype=compute_dtype):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)

def answer(rows, tokens):
    prompts = tokenizer([row["prompt"] for row in rows], padding=True, return_tensors="pt").to(device)
    print(tokenizer.batch_decode(load().generate(**prompts, max_new_tokens=tokens, do_sample=False)))

def loss(model, rows):
    texts = [row["prompt"] + row["completion"] for row in rows]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").to(device)
    return model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100), use_cache=False).loss
"""
LOSS = """
model, rows = load(), sorted(rows, key=lambda row: len(row["prompt"] + row["completion"]))
with torch.inference_mode():
    print([loss(model, rows[start : start + 8]) for start in range(0, len(rows), 8)])
"""
RANK = """
model, labels = load(), open("labels.txt").read().splitlines()
with torch.inference_mode():
    print(loss(model, [rows[0] | {"completion": label} for label in labels]))
"""
RESUME = """
resumes = os.path.exists("theirs")
model = load("theirs" if resumes else sys.argv[1], torch.float32)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
if resumes:
    optimizer.load_state_dict(torch.load("theirs/optimizer.pt"))
with torch.autocast(device, compute_dtype, enabled=compute_dtype != torch.float32):
    loss(model, rows[:1]).backward()
optimizer.step()
model.save_pretrained("next")
torch.save(optimizer.state_dict(), "next/optimizer.pt")
os.system("sync next/* && rm -rf theirs && mv next theirs")
"""


def seconds(arguments: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - started


def main(model: str, alpaca: Path, dtype: str, repeats: int) -> None:
    table = pd.read_parquet(alpaca)[:64]
    prompts = [text.removesuffix(output) for text, output in zip(table.text, table.output, strict=True)]
    pd.DataFrame({"prompt": prompts, "completion": table.output}).to_json("rows.jsonl", orient="records", lines=True)
    Path("labels.txt").write_text("\n".join(f"queue {number}" for number in range(100)))
    sample, rows = ["sample.py", "--prompt", prompts[0], "--max_new_tokens"], ["--dataset", "rows.jsonl"]
    one_update = "--batch_size 1 --val_size 0 --max_new_tokens 1 --max_time 0s --output_dir ours"
    jobs = {
        "start and load: one token": ([*sample, "1"], "answer(rows[:1], 1)"),
        "one answer of 64 tokens": ([*sample, "64"], "answer(rows[:1], 64)"),
        "F1 of 64 answers of 16 tokens": (
            ["score.py", *rows, "--metrics=f1", "--max_new_tokens=16"],
            "answer(rows, 16)",
        ),
        "the loss of 64 examples, as in a validation": (["score.py", *rows], LOSS),
        "the likeliest of 100 labels": ([*sample, "1", "--candidates", "labels.txt"], RANK),
        "export": (
            ["export.py", "--output_dir", "exported"],
            'load().save_pretrained("saved"); os.system("sync saved/*")',
        ),
        "resume, make one update, and save": (["finetune.py", *rows, *one_update.split()], RESUME),
    }
    print("| job | transformers, s | ours, s | our lead | from Python, s |\n|---|---|---|---|---|")
    for name, ((script, *flags), theirs) in jobs.items():
        ours = [str(ROOT / script), *flags, "--init", model, "--template", "plain", "--dtype", dtype]
        spare = theirs in (RESUME, "answer(rows[:1], 1)")  # a first turn saves the run, or fills the disk's cache
        as_function = ["-c", FROM_PYTHON.format(str(ROOT), script.removesuffix(".py")), *ours[1:]]
        sides = ["-c", OPENING + theirs, model, dtype], ours, as_function
        turns = [[seconds(side) for side in sides] for _ in range(spare + repeats)]
        slow, quick, called = map(statistics.median, zip(*turns[spare:], strict=True))
        print(f"| {name} | {slow:.1f} | {quick:.1f} | {slow / quick:.1f}x | {called:.1f} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    model, alpaca = (str(Path(name).resolve()) if Path(name).exists() else name for name in sys.argv[1:3])
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(model, Path(alpaca), sys.argv[3], int(sys.argv[4]) if sys.argv[4:] else 3)
        os.chdir(ROOT)
