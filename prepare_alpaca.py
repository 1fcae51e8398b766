"""Turns Alpaca, or any file of examples, into tokens with labels that are -100 on all but the answers.

python prepare_alpaca.py
python prepare_alpaca.py my_examples.csv --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
"""

import flags

if __name__ == "__main__":
    options = flags.from_command_line("prepare", __doc__)

import sys
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from config import Options
from corpus.open import Prepared, lock_on, read_folder, read_meta, summary
from corpus.sources import DATA_FOLDER, Source, find_source, is_prepared
from corpus.write import template_for, write_folder
from pretrained.tokenizer import Tokenizer, load_tokenizer
from util import NO_LABEL, UserError, command_line, short_errors


def histogram(lengths: np.ndarray) -> str:
    powers = np.ceil(np.log2(lengths)).astype(int)
    counts = np.bincount(powers)
    return "\n".join(
        f"  up to {2**power:>6,} tokens {counts[power]:>9,} {'#' * int(np.ceil(40 * counts[power] / counts.max()))}"
        for power in range(powers.min(), len(counts))
    )


def marked(input_ids: np.ndarray, labels: np.ndarray, tokenizer: Tokenizer) -> str:
    """An example's text, with what is trained in [[double brackets]]."""
    parts = []
    for trained, pairs in groupby(zip(input_ids, labels, strict=True), key=lambda pair: pair[1] != NO_LABEL):
        text = tokenizer.decode([token for token, _ in pairs])
        text = text if len(text) <= 1000 else f"{text[:500]} ... {text[-500:]}"
        parts.append(f"[[{text}]]" if trained else text)
    return "".join(parts)


def report(data: Prepared, tokenizer: Tokenizer) -> None:
    meta, lengths = data.meta, np.concatenate([data.train.lengths, data.val.lengths])
    print(f"{data.name}: {summary(meta)}")
    print(f"{len(data.train):,} to train on, {len(data.val):,} to validate on; {meta['duplicates']:,} are duplicates")
    print(f"{lengths.sum():,} tokens, {meta['trained_share']:.0%} of them trained; template {meta['template']}")
    print(histogram(lengths))
    print(f"\nThe first example, with the trained part in [[ ]]:\n\n{marked(*data.train[0], tokenizer)}\n")


def check_replaceable(folder: Path) -> None:
    """Only an earlier prepared folder, with nothing else in it, may be replaced."""
    held = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if held and not (is_prepared(folder) and held <= {"meta.json", "train.arrow", "val.arrow"} and read_meta(folder)):
        raise UserError(f"{folder} holds files that prepare did not write; choose another --output_dir")


def tokenizer_name(options: Options) -> str:
    init = options.init or "gpt2"
    return options.tokenizer or ("gpt2" if init == "scratch" or Path(init).is_file() else init)


def main(options: Options) -> dict[str, Any]:
    """Returns meta.json's content, and the folder."""
    sources = [find_source(dataset) for dataset in options.dataset]
    validation = [find_source(dataset) for dataset in options.val_dataset]
    if len(sources + validation) > 1 and not all(source.train for source in sources + validation):
        raise UserError("custom_dataset is prepared on its own; finetune.py can mix it with other sets")
    val_files = [path for source in validation for path in source.val or source.train]
    source = Source(
        "+".join(source.name for source in sources)[:100],
        [path for source in sources for path in source.train],
        val_files or [path for source in sources for path in source.val],
    )
    shown = options.output_dir or str(DATA_FOLDER / source.name)
    folder = Path(shown).resolve()
    check_replaceable(folder)
    tokenizer = load_tokenizer(tokenizer_name(options), options.add_tokens)
    # Plain completions take the template of the sets that they are mixed with.
    template = min((template_for(each, options, tokenizer) for each in sources), key=lambda own: own.name == "plain")
    with lock_on(folder):
        write_folder(folder, source, template, options, options.context_length or tokenizer.context_length)
        report(read_folder(folder, source.name), tokenizer)
    command = ["--dataset", shown]
    for name, values in (
        ("init", [options.init]),
        ("tokenizer", [options.tokenizer]),
        ("add_tokens", options.add_tokens),
    ):
        command += [f"--{name}", *map(str, values)] if any(values) else []
    print(f"Wrote {shown}. To train on it: {command_line('finetune', *command)}")
    return read_meta(folder) | {"folder": shown}


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # the example may hold any text
    with short_errors():
        main(options)
