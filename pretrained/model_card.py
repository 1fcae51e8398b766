"""A saved model's README.md: its base, data, recipe and figures. It names no local path and quotes no example."""

import json
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from pretrained.hub import is_hub_name, model_folder, split_revision

SIGNATURE = "Fine-tuned with nanoSFT"
RECIPE = """num_epochs batch_size gradient_accumulation_steps learning_rate schedule warmup_steps weight_decay grad_clip
    dropout context_length rope_scale quantize dtype seed"""
LORA_RECIPE = "lora_rank lora_alpha lora_targets lora_dropout"


def as_code(text: str) -> str:
    """Shows as it is spelled, in a Markdown table too."""
    return "`" + re.sub(r"[`|\s]", " ", text) + "`"


def public_name(name: str) -> str:
    """Of a path, the last part alone: its folders may name a user or a project."""
    is_public = name.startswith("hf://") or (is_hub_name(name) and not re.search(r"\.[a-z]{2,}$", name))
    return as_code(name if is_public else PureWindowsPath(name).name or "a local folder")  # splits at / and \ alike


def table(header: list[str], rows: list[list[str]]) -> list[str]:
    lines = [header, ["---"] * len(header), *rows]
    return ["| " + " | ".join(cells) + " |" for cells in lines]


def figure_rows(summary: dict[str, Any]) -> list[list[str]]:
    before, after = summary.get("before") or {}, summary.get("after") or {}
    return [
        [public_name(name), f"{before[name]:.4g}" if isinstance(before.get(name), int | float) else "", f"{value:.4g}"]
        for name, value in after.items()
        if name != "step" and isinstance(value, int | float)
    ]


def write_model_card(folder: Path, settings: dict[str, Any], summary: dict[str, Any]) -> None:
    """`settings` is a run's config.json, and `summary` its summary.json."""
    init, is_adapter = settings.get("init") or "scratch", (folder / "adapter_config.json").exists()
    lines = ["---", f"library_name: {'peft' if is_adapter else 'transformers'}", "pipeline_tag: text-generation"]
    if init != "scratch" and is_hub_name(init):
        lines.append(f"base_model: {json.dumps(split_revision(init)[0])}")
    lines += ["tags: [sft, nanosft]", "---", "", f"# {SIGNATURE}", ""]

    facts = [["base", "a random start" if init == "scratch" else public_name(init)]]
    for label, option in (("training data", "dataset"), ("validation data", "val_dataset")):
        if settings.get(option):
            facts.append([label, ", ".join(map(public_name, settings[option]))])
    if settings.get("template"):
        facts.append(["template", public_name(settings["template"])])
    facts.append(["method", "LoRA" if settings.get("use_peft") else "all weights trained"])
    if "steps" in summary:
        facts.append(["updates", f"{summary['steps']:,}"])
    lines += table(["", ""], facts)

    options = RECIPE.split() + (LORA_RECIPE.split() if settings.get("use_peft") else [])
    recipe = [[name, as_code(json.dumps(settings[name]))] for name in options if settings.get(name) not in (None, [])]
    lines += ["", "## Recipe", "", *table(["option", "value"], recipe)]
    if figures := figure_rows(summary):
        after = f"after step {summary['after']['step']:,}" if "step" in summary["after"] else "after"
        lines += ["", "## Validation", "", *table(["figure", "before", after], figures)]
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def find_model_card(init: str) -> str | None:
    """The card that a run wrote for these weights. Anybody else's README describes another model."""
    folder = model_folder(Path(init))
    cards = [folder / "README.md"]
    if folder.name == "adapter":
        cards.insert(0, folder.with_name("model") / "README.md")
    texts = [card.read_text(encoding="utf-8", errors="replace") for card in cards if card.is_file()]
    ours = [text for text in texts if f"\n# {SIGNATURE}\n" in text]
    return ours[0].replace("library_name: peft", "library_name: transformers", 1) if ours else None
