"""Times finetune.py beside its peers: the same examples, batches, recipe and precision, in one run.

python bench/train.py --peers loop,trl+packing --dataset alpaca --batch_size 64 --max_steps 150

Every other flag goes to finetune.py, and the peers take their settings from the run that it writes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import fast
from corpus.open import open_datasets
from corpus.split import PreparedSplit
from data import Layout, Loader
from device import DataParallel, Device
from flags import parse
from inference.memory import make_layout
from loss import Loss, summed_loss
from pretrained.build import build_model
from pretrained.read import open_weights
from pretrained.tokenizer import load_tokenizer
from training.log import read_metrics
from training.recipe import make_recipe

ROOT = Path(__file__).resolve().parent.parent
parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--peers", default="loop,trl+packing", help="see bench/peers.py")
parser.add_argument("--warm_up", type=int, default=20, help="updates left out of the speed, at least 1")
parser.add_argument("--twice", action="store_true", help="run each again, with warm compile caches")
parser.add_argument("--exact", action="store_true", help="also time ours with --int8 false")
parser.add_argument("--caches", type=Path, help="a folder that keeps our compile caches, which otherwise start cold")
parser.add_argument("--ranks", type=int, default=1, help="run under torchrun")
ARGS, FLAGS = parser.parse_known_args()


@dataclass
class Timing:
    examples_a_second: float  # after the warm-up
    to_first_update: float
    whole_job: float
    peak_bytes: int
    val_loss: float


def run(command: list[str], caches: Path, first_sign: Path | None = None) -> tuple[float, float, float]:
    """Returns when it started, when `first_sign` first held an update, and when it ended."""
    settings = {"TRITON_CACHE_DIR": str(caches / "triton"), "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor")}
    caches.mkdir(exist_ok=True)
    settings["TMPDIR"] = str(caches)  # where torch.compile keeps its precompiled headers
    if "+malloc" in command[1]:
        settings |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ARGS.ranks}"] * (ARGS.ranks > 1)
    with tempfile.TemporaryFile("w+") as log:
        started, first = time.time(), 0.0
        process = subprocess.Popen(
            [sys.executable, *launcher, *command], stdout=log, stderr=log, env=os.environ | settings
        )
        while first_sign and not first and process.poll() is None:
            time.sleep(0.02)
            first = time.time() if first_sign.exists() and '"lr"' in first_sign.read_text() else 0.0
        if process.wait():
            log.seek(0)
            raise RuntimeError(log.read()[-1500:])
        return started, first, time.time()


def time_ours(folder: Path, caches: Path, *more_flags: str) -> Timing:
    command = [str(ROOT / "finetune.py"), *FLAGS, *more_flags, "--output_dir", str(folder)]
    started, first, ended = run(command, caches, folder / "metrics.jsonl")
    rows = [row for row in read_metrics(folder / "metrics.jsonl") if "lr" in row][ARGS.warm_up :]
    summary = json.loads((folder / "summary.json").read_text())
    speed = sum(row["examples"] for row in rows) / sum(row["seconds"] for row in rows)
    return Timing(
        speed, first - started, ended - started, max(summary["peak_memory_bytes"]), summary["after"]["val_loss"]
    )


def loss_of(saved: Path, val: PreparedSplit) -> float:
    """TRL reports a mean of its batches' means, so its saved model is scored as ours is."""
    options = parse("finetune", FLAGS)
    parallel = DataParallel(Device(options))
    criterion = Loss(build_model(open_weights(str(saved), options), parallel, options, train=False), parallel.device)
    fast.accelerate_loss(criterion, options)
    total, labels = summed_loss(criterion, parallel, val, make_layout(criterion, parallel, options))
    return total / labels


def time_peer(peer: str, job: Path, val: PreparedSplit, folder: Path, caches: Path) -> Timing:
    folder.mkdir()
    started, _, ended = run([str(ROOT / "bench" / "peers.py"), peer, str(job), str(folder)], caches)
    result = json.loads((folder / "marks.json").read_text())
    marks = sorted((int(step), at) for step, at in result["marks"].items())
    speed = result["examples_an_update"] * (marks[-1][0] - marks[-2][0]) / (marks[-1][1] - marks[-2][1])
    if "+packing" in peer:  # its rows mix all the examples, and those of our timed updates may be longer or shorter
        lengths = json.loads(job.read_text())
        speed *= lengths["mean_length"] / lengths["timed_length"]
    val_loss = result["val_loss"] if peer.startswith("loop") else loss_of(folder / "model", val)
    return Timing(speed, marks[0][1] - started, ended - started, result["peak"], val_loss)


def write_examples(path: Path, examples: list[Any]) -> str:
    table = pa.table({"input_ids": [ids for ids, _ in examples], "labels": [labels for _, labels in examples]})
    with pa.ipc.new_file(path, table.schema) as file:
        file.write_table(table)
    return str(path)


def write_job(ours: Path, scratch: Path) -> tuple[Path, PreparedSplit]:
    """The resolved options of our run, with its examples in the order that it took them; and its validation set."""
    job = json.loads((ours / "config.json").read_text())
    options = parse("finetune", FLAGS)
    data = open_datasets(options, load_tokenizer(job["tokenizer"]), job["context_length"])
    steps, train, val = range(job["max_steps"]), data.train, next(iter(data.val.values()))
    loaders = (Loader(train, job["batch_size"], job["seed"], Layout(packed=True, budget=1), step) for step in steps)
    order = [index for loader in loaders for index in loader.indices()]
    recipe = make_recipe(options, data, options.use_peft)
    job |= {"rates": [recipe.lr_at(step + 1) for step in steps], "warm_up": ARGS.warm_up}
    job |= {
        "longest": int(max(train.lengths[order].max(), val.lengths.max())),
        "mean_length": train.lengths[order].mean(),
        "timed_length": train.lengths[order[ARGS.warm_up * job["batch_size"] :]].mean(),
    }
    job["train_file"] = write_examples(scratch / "train.arrow", [train[index] for index in order])
    job["val_file"] = write_examples(scratch / "val.arrow", [val[index] for index in range(len(val))])
    (scratch / "job.json").write_text(json.dumps(job))
    print(
        f"{job['init']}, {job['max_steps']} updates of {job['batch_size']}, {job['dtype']}, {job['hardware']['device']}"
    )
    return scratch / "job.json", val


def show(name: str, cold: Timing, warm: Timing | None, ours: Timing, batch_size: int) -> None:
    again = f"{warm.whole_job:.1f}" if warm else "-"
    print(
        f"| {name} | {cold.examples_a_second:,.1f} | {1000 * batch_size / cold.examples_a_second:,.1f} "
        f"| {ours.examples_a_second / cold.examples_a_second:.2f}x | {cold.to_first_update:.1f} | {cold.whole_job:.1f} "
        f"| {again} | {cold.peak_bytes / 2**30:.2f} | {cold.val_loss:.3f} |",
        flush=True,
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        turns = range(1 + ARGS.twice)
        ours, *again = [time_ours(scratch / f"ours{turn}", ARGS.caches or scratch / "caches") for turn in turns]
        job, val = write_job(scratch / "ours0", scratch)
        batch_size = json.loads(job.read_text())["batch_size"]
        print("| | examples/s | ms an update | our lead | first update, s | job, cold, s | warm, s | GiB | val loss |")
        print("|---" * 9 + "|")
        show("nanoSFT", ours, next(iter(again), None), ours, batch_size)
        if ARGS.exact and json.loads(job.read_text())["int8"] == "true":
            exact = time_ours(scratch / "exact", ARGS.caches or scratch / "exact-caches", "--int8", "false")
            show("nanoSFT, exact", exact, None, ours, batch_size)
        for peer in filter(None, ARGS.peers.split(",")):
            try:
                cold, *again = [time_peer(peer, job, val, scratch / f"{peer}{turn}", scratch / peer) for turn in turns]
                show(peer, cold, next(iter(again), None), ours, batch_size)
            except RuntimeError as error:
                print(f"{peer} failed:\n{error}", file=sys.stderr)


if __name__ == "__main__":
    main()
