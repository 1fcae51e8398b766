"""What prepare and finetune say of their data: all that was dropped, cut or added, and one example as it is trained."""

from itertools import groupby

import numpy as np

from corpus.folder import Prepared
from corpus.shapes import by_name, clean_name
from corpus.split import PreparedSplit
from pretrained.template import Template
from util import NO_LABEL

# Fields that are used only if --columns asks for them.
ASKED_FOR = by_name(
    {
        "to cite {0}, pass --columns source={0}": "source sources",
        "to train {0} before the answer, pass --columns reasoning={0}": "reasoning thinking rationale cot complex_cot",
        "to leave out the rows whose {0} is false or 0, pass --columns kto_tag={0}": "label",
    }
)


def listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{reason}: {count:,}" for reason, count in counts.items())


def summary(data: Prepared) -> str:
    meta = data.meta
    lines = [f"{data.name}: kept {meta['kept']:,} examples"]
    for title, counts in (("left out", meta["left_out"]), ("shortened", meta["shortened"])):
        if counts:
            lines[0] += f"; {title} {sum(counts.values()):,} ({listed(counts)})"
    if unused := meta.get("unused"):
        lines.append(f"not using these fields, by the rows that fill them: {listed(unused)}")
        lines += [ASKED_FOR[clean_name(name)].format(name) for name in unused if clean_name(name) in ASKED_FOR]
    lines += [f"{count:,} rows take their answer from {name}" for name, count in meta.get("answer_columns", {}).items()]
    lines += [f"{count:,} rows {note}" for note, count in meta.get("notes", {}).items()]
    return "\n  ".join(lines)


def why_no_validation(data: Prepared) -> str:
    if data.meta.get("held_out"):
        cause = "all that it held out is too long, or is trained on in another set"
    elif data.meta["kept"] < 20:
        cause = "it has fewer than 20 examples"
    else:
        cause = "it holds none out, or too many of its examples share each question or document"
    return f"{data.name} has no validation set, since {cause}; to have one, give --val_size or --val_dataset"


def histogram(lengths: np.ndarray) -> str:
    powers = np.ceil(np.log2(lengths)).astype(int)
    counts = np.bincount(powers)
    return "\n".join(
        f"  up to {2**power:>6,} tokens {counts[power]:>9,} {'#' * int(np.ceil(40 * counts[power] / counts.max()))}"
        for power in range(powers.min(), len(counts))
    )


def first_example(split: PreparedSplit, template: Template) -> str:
    """With what is trained in [[double brackets]], and a backslash before text that only spells a control token."""
    tokenizer, controls = template.tokenizer, set(template.tokenizer.controls.values())
    parts, spelled = [], 0
    for trained, pairs in groupby(zip(*split[0], strict=True), key=lambda pair: pair[1] != NO_LABEL):
        text = ""
        for is_control, ids in groupby((token for token, _ in pairs), key=controls.__contains__):
            run = tokenizer.decode(ids)
            run, count = (run, 0) if is_control else tokenizer.to_hide.subn(r"\\\g<0>", run)
            text, spelled = text + run, spelled + count
        text = text if len(text) <= 1000 else f"{text[:500]} ... {text[-500:]}"
        parts.append(f"[[{text}]]" if trained else text)
    legend = "the trained part in [[ ]]" + (", and \\ before text that spells a control token" if spelled else "")
    return f"The first example, in the template {template.name}, with {legend}:\n\n{''.join(parts)}\n"
