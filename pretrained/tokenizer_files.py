"""Saves a tokenizer, with the template and stop tokens that a model was trained with."""

import json
from pathlib import Path

from pretrained.template import Template


def save_tokenizer(template: Template, folder: Path) -> None:
    """Writes what transformers needs to prompt the model as it was trained, and to stop."""
    tokenizer = template.tokenizer
    named = {"pad_token": tokenizer.named["eos_token"]} | tokenizer.named
    config = named | {
        "tokenizer_class": "PreTrainedTokenizerFast",  # a model's own class would rebuild the tokenizer its own way
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": tokenizer.context_length,
        "clean_up_tokenization_spaces": False,
        "add_bos_token": bool(tokenizer.bos),
        "trained_template": template.name,
    }
    generation = {"eos_token_id": template.stop_ids, "pad_token_id": tokenizer.whole_tokens.get(named["pad_token"])}
    files = {
        "tokenizer.json": json.dumps(tokenizer.spec, ensure_ascii=False),
        "tokenizer_config.json": json.dumps(config, indent=2),
        "generation_config.json": json.dumps(generation, indent=2),
        "chat_template.jinja": template.source,
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
