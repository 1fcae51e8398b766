"""Times prepare_alpaca.py, as a whole process, beside the usual script.

python bench/prepare.py finetune_data/alpaca.parquet [--tokenizer HuggingFaceTB/SmolLM2-135M] [--tenfold]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

ROOT = Path(__file__).resolve().parent.parent
REPEATS = 3
# It runs tiktoken or tokenizers as they come. tiktoken's ranks are from the model, as its download is often blocked.
USUAL_SCRIPT = """
import sys, pandas, torch, tiktoken, tiktoken_ext.openai_public as public
from pretrained.encoders import byte_ranks
from pretrained.tokenizer import load_tokenizer
tokenizer = load_tokenizer(sys.argv[2])
if tokenizer.is_gpt2:
    ranks = byte_ranks(tokenizer.spec["model"]["vocab"])
    encoding = tiktoken.Encoding("gpt2", pat_str=public.r50k_pat_str, mergeable_ranks=ranks, special_tokens={})
    encode = encoding.encode_ordinary
else:
    encode = lambda text: tokenizer.backend.encode(text).ids
table = pandas.read_parquet(sys.argv[1])
rows = [(encode(text), encode(output)) for text, output in zip(table["text"], table["output"])]
"""
# How finetune.py opens a prepared folder.
OPEN_FOR_TRAINING = """
import sys, time, config, corpus.open
from pretrained.tokenizer import load_tokenizer
tokenizer, start = load_tokenizer(sys.argv[2]), time.perf_counter()
corpus.open.open_datasets(config.DataOptions(dataset=(sys.argv[1],)), tokenizer, tokenizer.context_length)
print(time.perf_counter() - start)
"""


def start(*arguments: str | Path) -> psutil.Popen:
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return psutil.Popen([sys.executable, *arguments], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def finish(process: psutil.Popen) -> str:
    output = process.communicate()[0].decode()
    if process.returncode:
        sys.exit(output)
    return output


def seconds(*arguments: str | Path) -> tuple[float, float]:
    """Wall time, and the CPU time of the process and its workers."""
    before, began = sum(os.times()[2:4]), time.perf_counter()
    finish(start(*arguments))
    return time.perf_counter() - began, sum(os.times()[2:4]) - before


def peak_mib(*arguments: str | Path) -> float:
    """Of the process and its workers together, with the pages that they share counted once."""
    process, peak = start(*arguments), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            usage = [each.memory_full_info() for each in (process, *process.children())]
            peak = max(peak, sum(getattr(each, "pss", each.rss) for each in usage))
        time.sleep(0.05)
    finish(process)
    return peak / 2**20


def main(alpaca: Path, tokenizer: str, tenfold: bool) -> None:
    table, ours = pq.read_table(alpaca), (ROOT / "prepare_alpaca.py", "--tokenizer", tokenizer, "--output_dir")
    jobs: dict[str, tuple] = {"usual script": ("-c", USUAL_SCRIPT, alpaca, tokenizer)}
    jobs["ours"] = (*ours, "ours", "--dataset", alpaca)
    if tenfold:
        pq.write_table(pa.concat_tables([table] * 10), "tenfold.parquet", row_group_size=len(table))
        jobs["tenfold"] = (*ours, "tenfold", "--dataset", "tenfold.parquet")
    times = [{name: seconds(*job) for name, job in jobs.items()} for _ in range(REPEATS)]  # interleaved, against drift
    print(f"{len(table):,} rows, {os.cpu_count()} cores, median of {REPEATS}")
    print(f"{'':16}{'wall s':>8}{'CPU s':>8}{'peak MiB':>10}{'open ms':>9}")
    for name, job in jobs.items():
        wall, cpu = (statistics.median(run[name][index] for run in times) for index in (0, 1))
        line = f"{name:16}{wall:8.2f}{cpu:8.2f}{peak_mib(*job):10.0f}"
        if name != "usual script":
            line += f"{1000 * float(finish(start('-c', OPEN_FOR_TRAINING, name, tokenizer)).split()[-1]):9.0f}"
        print(line)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("alpaca", type=Path)
    parser.add_argument("--tokenizer", default="gpt2")
    parser.add_argument("--tenfold", action="store_true", help="also on ten times the data")
    arguments = parser.parse_args()
    source, tokenizer = arguments.alpaca.resolve(), arguments.tokenizer
    tokenizer = str(Path(tokenizer).resolve()) if Path(tokenizer).exists() else tokenizer
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(source, tokenizer, arguments.tenfold)
        os.chdir(ROOT)
