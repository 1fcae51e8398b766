"""Turns Alpaca, or any file of examples, into tokens with labels that are -100 on all but the answers.

python prepare_alpaca.py
python prepare_alpaca.py my_examples.csv --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
"""

import flags

if __name__ == "__main__":
    options = flags.from_command_line("prepare", __doc__)

import sys
from pathlib import Path
from typing import Any

import numpy as np

from config import Options
from corpus.folder import Prepared, describe, read_folder, read_meta
from corpus.report import first_example, histogram, summary, why_no_validation
from corpus.sources import DATA_FOLDER, Source, find_source, is_prepared, lock_on
from corpus.write import label_splits, read_splits, template_for, write_folder
from pretrained.template import Template
from pretrained.tokenizer import load_tokenizer, tokenizer_of
from util import UserError, command_line, printable, short_errors


def prepare(source: Source, template: Template, options: Options, folder: Path) -> None:
    context_length = options.context_length or template.tokenizer.context_length
    meta = describe(source, template, options, context_length) | {"val_given": bool(options.val_dataset)}

    # 1. Read the rows, as they are needed: {"instruction": ..., "input": ..., "output": ...}
    splits = read_splits(source, template, options, context_length)

    # 2. A row of any shape becomes a conversation: the user's message, and the assistant's answer. The template
    #    writes the prompt, and the tokenizer encodes it and the answer apart (corpus/labels.py):
    #      input_ids = prompt               + answer + stop token
    #      labels    = [-100] * len(prompt) + answer + stop token
    chunks = label_splits(splits, template, options, context_length)

    # 3. Hold out the validation split, by a hash of each question, and write train.arrow, val.arrow and meta.json.
    write_folder(folder, chunks, source, meta, options)


def joined_source(options: Options) -> Source:
    sources = [find_source(dataset) for dataset in options.dataset]
    validation = [find_source(dataset) for dataset in options.val_dataset]
    if len(sources + validation) > 1 and not all(source.train for source in sources + validation):
        raise UserError("custom_dataset is prepared on its own; finetune.py can mix it with other sets")
    name = "+".join(source.name for source in sources)[:100]
    val_files = [path for source in validation for path in source.val or source.train]
    return Source(
        name,
        train=[path for source in sources for path in source.train],
        val=val_files or [path for source in sources for path in source.val],
        archives=[path for source in sources + validation for path in source.archives],
        # Whatever is prepared as finetune_data/alpaca becomes the named set.
        is_named=name == "alpaca" or all(source.is_named for source in sources),
    )


def check_replaceable(folder: Path) -> None:
    """Only an earlier prepared folder, with nothing else in it, may be replaced."""
    held = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if held and not (is_prepared(folder) and held <= {"meta.json", "train.arrow", "val.arrow"} and read_meta(folder)):
        raise UserError(f"{folder} holds files that prepare did not write; choose another --output_dir")


def report(data: Prepared, template: Template, options: Options) -> None:
    meta, lengths = data.meta, np.concatenate([data.train.lengths, data.val.lengths])
    print(printable(summary(data)))
    print(f"{len(data.train):,} to train on, {len(data.val):,} to validate on; {meta['duplicates']:,} are duplicates")
    if not len(data.val) and options.val_size != 0:
        print(printable(why_no_validation(data)))
    print(f"{lengths.sum():,} tokens, {meta['trained_share']:.0%} of them trained; template {meta['template']}")
    print(histogram(lengths), end="\n\n")
    print(printable(first_example(data.train, template)))


def finetune_command(folder: str, options: Options) -> str:
    words = ["--dataset", folder]
    given = {"init": [options.init], "tokenizer": [options.tokenizer], "add_tokens": options.add_tokens}
    for name, values in given.items():
        words += [f"--{name}", *map(str, values)] if any(values) else []
    return command_line("finetune", *words)


def main(options: Options) -> dict[str, Any]:
    """Returns meta.json's content, and the folder."""
    source = joined_source(options)
    shown = options.output_dir or str(DATA_FOLDER / source.name)
    folder = Path(shown).resolve()
    check_replaceable(folder)
    tokenizer = load_tokenizer(options.tokenizer or tokenizer_of(options.init or "gpt2"), options.add_tokens)
    template = template_for(source, options, tokenizer)
    with lock_on(folder):
        prepare(source, template, options, folder)
        data = read_folder(folder, source.name)
    report(data, template, options)
    print(f"Wrote {shown}. To train on it: {finetune_command(shown, options)}")
    return data.meta | {"folder": shown}


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # the example may hold any text
    with short_errors():
        main(options)
