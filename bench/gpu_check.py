"""Checks the CUDA path on your card, and then times it. It needs no network and no weights, and under ten minutes.

make gpu-check        # or: python bench/gpu_check.py [RESULTS.md] [flags for the timed job]

Each result goes to gpu-check.md as soon as it is known. Please send us that file.
"""

import importlib.util
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import tokenizers
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from config import ModelOptions
from model import initial_weight
from pretrained.architectures import tensor_shapes
from pretrained.model_config import read_config
from pretrained.open import open_pretrained
from pretrained.read import Weights
from pretrained.template import load_template
from pretrained.write import write_model
from util import usable_cores

ROOT = Path(__file__).resolve().parent.parent
DEADLINE = time.monotonic() + 570
HAS_NAME = len(sys.argv) > 1 and not sys.argv[1].startswith("-")
RESULTS, FLAGS = Path(sys.argv[1] if HAS_NAME else "gpu-check.md").resolve(), sys.argv[1 + HAS_NAME :]
VOCABULARY = 50257
LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA |= {"hidden_size": 512, "intermediate_size": 1024, "max_position_embeddings": 1024, "vocab_size": VOCABULARY}
SMALL_JOB = "--dataset rows.jsonl --batch_size 16 --max_steps 8 --val_size 8 --eval_interval 0 --max_new_tokens 8"
RECIPES = {
    "GPT-2": "--init gpt2-small",
    "GPT-2 in float16, several micro-batches": "--init gpt2-small --dtype float16 --micro_batch_tokens 512",
    "Llama": "--init llama",
    "Llama with LoRA and a new token": "--init llama --use_peft --add_tokens <new>",
}


def report(text: str) -> None:
    print(text, flush=True)
    with RESULTS.open("a", encoding="utf-8") as file:
        print(text, file=file)


def run(script: str, *words: str) -> str:
    """What the script printed. It has until the deadline."""
    command = [sys.executable, str(ROOT / script), *words]
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        output = process.communicate(timeout=max(1, DEADLINE - time.monotonic()))[0]
    except subprocess.TimeoutExpired as error:
        for each in [*process.children(recursive=True), process]:
            each.kill()
        raise RuntimeError(f"{error.output.decode() if error.output else ''}\nThe ten minutes ran out.") from None
    if process.returncode:
        raise RuntimeError(output[-3000:])
    return output


def write_inputs() -> None:
    """Random models, and rows of random one-token words that are as long as Alpaca's are."""
    Path("words").mkdir()
    words = {f"w{number}": number for number in range(VOCABULARY - 1)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_special_tokens(["<|endoftext|>"])
    backend.save("words/tokenizer.json")
    gpt2, tokenizer = open_pretrained("scratch", ModelOptions(tokenizer="words"))
    small = open_pretrained("scratch", ModelOptions(tokenizer="words", n_layer=2, n_embd=256))[0]
    config = read_config(LLAMA)
    shapes = tensor_shapes(config)
    llama = Weights(config, lambda name: initial_weight(config, name, shapes[name]), "", "", hf_config=LLAMA)
    for name, weights in (("gpt2", gpt2), ("gpt2-small", small), ("llama", llama)):
        Path(name).mkdir()
        write_model(Path(name), weights, load_template(tokenizer, "alpaca"))

    draw = random.Random(0)

    def text(mean_length: int) -> str:
        return " ".join(
            f"w{draw.randrange(1, 1000)}" for _ in range(1 + min(400, int(draw.expovariate(1 / mean_length))))
        )

    rows = ({"instruction": text(14), "input": text(13) * (n % 5 < 2), "output": text(57)} for n in range(10_000))
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def train(flags: str) -> tuple[list[float], list[str], str]:
    """A small job's losses, what it said of accelerations that it could not use, and its folder."""
    folder = tempfile.mkdtemp(dir=".")
    said = run("finetune.py", *SMALL_JOB.split(), "--device", "cuda", "--output_dir", folder, *flags.split())
    rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    notices = [line for line in said.splitlines() if "plain twin" in line or "CUDA graphs" in line]
    return [row.get("loss", row.get("val_loss")) for row in rows], notices, folder


def check_recipe(flags: str) -> str:
    ours, notices, folder = train(f"{flags} --compile true")
    plain = train(f"{flags} --fast false --dtype float32")[0]
    gap = max(abs(a - b) / max(b, 1e-9) for a, b in zip(ours, plain, strict=True))
    used = ", ".join(json.loads(Path(folder, "config.json").read_text())["accelerations"])
    verdict = "right" if gap < 0.005 and min(plain) > 0 else "**WRONG**"
    return "\n".join([f"{verdict}: losses are within {gap:.3%} of plain float32's, using {used}", *notices])


def check_answers() -> str:
    ask = partial(run, "sample.py", "--init", "llama", "--device", "cuda", "--dtype", "float32", "--prompt", "w1 w2 w3")
    ours, plain = (ask("--max_new_tokens", "32", "--fast", fast) for fast in ("true", "false"))
    return "right: greedy answers equal the plain path's" if ours == plain else f"**WRONG**:\n{ours}\n{plain}"


def time_main_job() -> str:
    peers = "loop+plain" + ",trl+packing" * bool(importlib.util.find_spec("trl"))
    job = "--init gpt2 --dataset rows.jsonl --device cuda --batch_size 64 --max_steps 120 --warm_up 40 --val_size 64"
    job += " --eval_interval 0 --max_new_tokens 1 --compile true"
    output = run("bench/train.py", *job.split(), "--peers", peers, *FLAGS)
    return "\n".join(line for line in output.splitlines() if line.startswith("|") or "failed" in line or "rror" in line)


def section(title: str, work: Callable[[], str]) -> bool:
    started = time.monotonic()
    try:
        result = work()
    except RuntimeError as error:
        result = f"**FAILED**\n```\n{error}\n```"
    report(f"\n## {title} ({time.monotonic() - started:.0f} s)\n\n{result}")
    return "**WRONG**" not in result and "**FAILED**" not in result


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("error: torch sees no CUDA device; check nvidia-smi, and that this torch is a CUDA build")
    card = torch.cuda.get_device_properties(0)
    triton = importlib.import_module("triton").__version__ if importlib.util.find_spec("triton") else "absent"
    RESULTS.write_text("")
    report(f"# {card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB")
    report(f"\ntorch {torch.__version__}, CUDA {torch.version.cuda}, Triton {triton}, Python {sys.version.split()[0]}")
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_inputs()
        checks = {title: partial(check_recipe, flags) for title, flags in RECIPES.items()}
        with ThreadPoolExecutor(min(4, usable_cores())) as pool:  # their time goes on starting and compiling
            passed = list(pool.map(section, [*checks, "Generation"], [*checks.values(), check_answers]))
        passed.append(section("Speed: GPT-2 124M at batch 64", time_main_job))
        os.chdir(ROOT)
    print(f"\nThe results are in {RESULTS}.")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
