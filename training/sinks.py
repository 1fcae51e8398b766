"""Where a run's figures go, beside metrics.jsonl."""

import shutil
import textwrap
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter


class TensorBoard:
    """It starts empty at every launch, and is given the run so far again."""

    def __init__(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        self.writer = SummaryWriter(folder, max_queue=1000, flush_secs=10)

    def figures(self, row: dict[str, Any]) -> None:
        for name, value in row.items():
            if name != "step" and value is not None:
                self.writer.add_scalar(name, value, row["step"])

    def text(self, name: str, content: str, step: int) -> None:
        self.writer.add_text(name, textwrap.indent(content, "    "), step)  # indented, Markdown shows it as it is

    def close(self) -> None:
        self.writer.close()
