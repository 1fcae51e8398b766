"""Writes anything that --init takes as a Hugging Face folder: a run, a checkpoint, an adapter or a .pth.

python export.py --init runs/x --output_dir my-model --dtype bfloat16
python export.py --init runs/x/checkpoints/step-00000600 --output_dir step-600
"""

import flags

if __name__ == "__main__":
    options = flags.from_command_line("export", __doc__)

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from config import Options
from pretrained.hub import newest_run
from pretrained.model_card import find_model_card
from pretrained.open import adapter_of_run, open_pretrained
from pretrained.read import Weights, copied, merged, open_weights
from pretrained.template import template_of_options
from pretrained.write import rounding_of_update, write_model
from util import UserError, atomic_folder, say, short_errors

RECORD = ".exported"  # lists the files that we wrote, so that a second export replaces those and nothing else
MUCH_ROUNDING = 0.1  # of a LoRA update's norm


def check_is_ours(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir() or folder == Path.cwd().resolve():
        raise UserError(f"--output_dir must name a folder for the model alone, not {folder}")
    record = folder / RECORD
    ours = {RECORD, *record.read_text().splitlines()} if record.is_file() else set()
    if others := sorted({path.name for path in folder.iterdir()} - ours):
        raise UserError(f"{folder} holds {others[0]}, which export did not write; choose another --output_dir")


def unmerged(init: str, weights: Weights, options: Options) -> Weights:
    """A finished LoRA run opens as its merged model. Its update is known while its base is still there."""
    if adapter := adapter_of_run(init):
        with suppress(UserError):
            return open_weights(adapter, options)
    return weights


def main(options: Options) -> dict[str, Any]:
    """Returns the folder, its dtype and size, and for LoRA the rounding error over the update's norm."""
    if not options.output_dir:
        raise UserError("name the folder to write with --output_dir")
    init, folder = options.init or newest_run(), Path(options.output_dir).resolve()
    check_is_ours(folder)
    dtype_name = "float32" if options.dtype == "auto" else options.dtype
    dtype = getattr(torch, dtype_name)
    weights, tokenizer = open_pretrained(init, options)
    template = template_of_options(tokenizer, options)
    rounding = None if dtype == torch.float32 else rounding_of_update(unmerged(init, weights, options), dtype)
    with atomic_folder(folder) as draft:
        write_model(draft, merged(copied(weights)), template, dtype)
        if card := find_model_card(init):
            note = f"\nThese weights were rounded to {dtype_name} after training.\n" if dtype != torch.float32 else ""
            (draft / "README.md").write_text(card + note, encoding="utf-8")
        (draft / RECORD).write_text("\n".join(sorted(path.name for path in draft.iterdir())))
        check_is_ours(folder)  # again, since a large model takes minutes
    if rounding is not None and rounding > MUCH_ROUNDING:
        say(
            f"{dtype_name} rounds away much of the LoRA update: the error is {rounding:.0%} of the update's size. "
            "Score the exported model before you use it, or export with --dtype float32."
        )
    if weights.quantize:
        say("The base's weights are the values that its 4 bits stand for, so this model scores as the 4-bit one does.")
    size = sum(path.stat().st_size for path in folder.iterdir())
    say(f"Wrote {options.output_dir}: {size / 1e6:,.0f} MB, in {dtype_name}.")
    return {"folder": str(folder), "dtype": dtype_name, "bytes": size, "update_rounding": rounding}


if __name__ == "__main__":
    with short_errors():
        main(options)
