"""Times prepare_alpaca.py, as a whole process, beside the usual script, and again on ten times the data.

python bench/prepare.py finetune_data/alpaca.parquet
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq

ROOT = Path(__file__).resolve().parent.parent
REPEATS = 3
# It builds its encoding from the model's files as we do, since tiktoken's own download is often blocked.
USUAL_SCRIPT = """
import sys, pandas, torch
from pretrained.tokenizer import load_tokenizer
encode = load_tokenizer("gpt2").encode
table = pandas.read_parquet(sys.argv[1])
rows = [(encode(text), encode(output)) for text, output in zip(table["text"], table["output"])]
"""
# All that finetune.py does with its data before the first update.
OPEN_FOR_TRAINING = """
import sys, time, config, prepared
from pretrained.tokenizer import load_tokenizer
tokenizer, start = load_tokenizer("gpt2"), time.perf_counter()
prepared.open_datasets(config.Options(dataset=(sys.argv[1],)), tokenizer, 1024)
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


def main(alpaca: Path) -> None:
    table = pq.read_table(alpaca)
    with pq.ParquetWriter("tenfold.parquet", table.schema) as writer:
        for _ in range(10):
            writer.write_table(table)
    jobs: dict[str, tuple] = {
        "usual script": ("-c", USUAL_SCRIPT, alpaca),
        "ours": (ROOT / "prepare_alpaca.py", alpaca, "--output_dir", "ours"),
        "ours, 10x data": (ROOT / "prepare_alpaca.py", "tenfold.parquet", "--output_dir", "ours, 10x data"),
    }
    times = [{name: seconds(*job) for name, job in jobs.items()} for _ in range(REPEATS)]  # interleaved, against drift
    print(f"{len(table):,} rows, {os.cpu_count()} cores, median of {REPEATS}")
    print(f"{'':16}{'wall s':>8}{'CPU s':>8}{'peak MiB':>10}{'open ms':>9}")
    for name, job in jobs.items():
        wall, cpu = (statistics.median(run[name][index] for run in times) for index in (0, 1))
        line = f"{name:16}{wall:8.2f}{cpu:8.2f}{peak_mib(*job):10.0f}"
        if name != "usual script":
            line += f"{1000 * float(finish(start('-c', OPEN_FOR_TRAINING, name)).split()[-1]):9.0f}"
        print(line)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_file():
        sys.exit(__doc__)
    source = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(source)
        os.chdir(ROOT)
