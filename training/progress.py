"""A run's state beside its tensors."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    step: int = 0
    applied: int = 0  # the steps that were not skipped
    skipped_in_a_row: int = 0
    loss_scale: float = 1.0
    micro_batch_tokens: int | None = None
    validations: list[dict[str, Any]] = field(default_factory=list)
    answers_before: list[str] | None = None
    metrics_bytes: int = 0  # the size of metrics.jsonl

    @property
    def is_validated(self) -> bool:
        return bool(self.validations) and self.validations[-1]["step"] == self.step

    @property
    def best(self) -> dict[str, Any]:
        return min(self.validations, key=lambda row: row["val_loss"])
