"""Your own preprocessing: this one teaches a model to write the question that an answer answers.

python finetune.py --dataset custom_dataset --dataset_config examples/data_config.json
"""

import json
from pathlib import Path
from typing import Any


def get_custom_dataset(dataset_config: Any, tokenizer: Any, split: str, context_length: int) -> list[dict]:
    lines = Path(__file__).with_name(dataset_config.file).read_text(encoding="utf-8").splitlines()
    rows = [json.loads(line) for number, line in enumerate(lines) if (number % 20 == 0) == (split == "validation")]
    examples = []
    for row in rows:
        if not row.get("input"):
            prompt = tokenizer.encode(f"Answer: {row['output']}\nQuestion:")
            answer = tokenizer.encode(f" {row['instruction']}", add_special_tokens=False) + [tokenizer.eos_token_id]
            ids = prompt + answer
            examples.append(
                {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [-100] * len(prompt) + answer}
            )
    return examples
