"""Times our generator beside transformers' generate: the same weights, dtype and prompts, greedy, in one run.

python bench/generate.py --init gpt2 --dataset finetune_data/alpaca.parquet --max_new_tokens 64

It takes score.py's options. --init is a hub name or a Hugging Face folder, such as a run's model/.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
import transformers

import config
import sample
from corpus.examples import read_examples
from device import Device
from flags import parse
from inference.generate import generate
from pretrained.open import context_of
from pretrained.template import Template


def their_answers(
    model: torch.nn.Module, template: Template, prompts: list[list[int]], options: config.Options
) -> list[str]:
    """One left-padded batch, with SDPA and the default cache, in inference mode."""
    width, stops = max(map(len, prompts)), template.stop_ids
    ids = torch.tensor([[stops[0]] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    settings = {"max_new_tokens": options.max_new_tokens, "eos_token_id": stops, "pad_token_id": stops[0]}
    with torch.inference_mode():
        rows = model.generate(ids, attention_mask=mask, do_sample=False, **settings)[:, width:].tolist()
    return [template.tokenizer.decode(takewhile(lambda token: token not in stops, row)) for row in rows]


def timed(work: Callable[[], list[str]]) -> tuple[float, list[str]]:
    start = time.perf_counter()
    answers = work()  # text, so the device has finished
    return time.perf_counter() - start, answers


def main() -> None:
    options = parse("score", ["--init=gpt2", "--max_new_tokens=64", *sys.argv[1:]], __doc__)
    dataset = options.dataset[0] if options.dataset else "sample"
    device = Device(options)
    transformers.logging.disable_progress_bar()
    engine = sample.load(device, options)
    template = engine.template
    peer = transformers.AutoModelForCausalLM.from_pretrained(options.init, dtype=device.dtype).to(device.where).eval()
    every = (template.prompt_ids(example.messages[:-1]) for example in read_examples(dataset, options))
    room = context_of(engine.model.config, options) - options.max_new_tokens
    prompts = list(islice((ids for ids in every if len(ids) < room), 64))
    lengths = sorted(map(len, prompts))
    print(f"{device.describe()}, {device.dtype}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"prompts of {lengths[0]} to {lengths[-1]} tokens; at most {options.max_new_tokens} new tokens; best of 3")
    print("| prompts | transformers, s | ours, s | speed-up | new tokens: theirs, ours | same answers |")
    print("|---|---|---|---|---|---|")
    for batch in (prompts, prompts[:1]):
        runners = partial(their_answers, peer, template, batch), partial(generate, engine, batch)
        for run in runners:  # each loads its kernels
            run(replace(options, max_new_tokens=3))
        rounds = [[timed(partial(run, options)) for run in runners] for _ in range(3)]
        (slow, theirs), (quick, ours) = map(min, zip(*rounds, strict=True))
        counts = ", ".join(str(sum(len(template.tokenizer.encode(text)) for text in texts)) for texts in (theirs, ours))
        same = sum(a == b for a, b in zip(theirs, ours, strict=True))
        print(f"| {len(batch)} | {slow:.3f} | {quick:.3f} | {slow / quick:.1f}x | {counts} | {same} |", flush=True)


if __name__ == "__main__":
    main()
