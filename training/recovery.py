"""What the loop does about running out of memory, a float16 overflow, and numbers that are not finite."""

import math

import torch

from data import Loader, Update
from device import Device, is_out_of_memory
from loss import NotFinite
from training.log import Log
from training.progress import Progress
from training.recipe import Recipe
from util import UserError, every

MOST_SKIPS_IN_A_ROW = 3
STEPS_TO_DOUBLE_THE_SCALE = 500


class Recovery:
    """The loss scale is ours, and not a GradScaler's, since qaic's cannot unscale for clipping or be resumed."""

    def __init__(
        self,
        loader: Loader,
        optimizer: torch.optim.Optimizer,
        progress: Progress,
        recipe: Recipe,
        device: Device,
        log: Log,
    ) -> None:
        self.loader, self.optimizer, self.progress = loader, optimizer, progress
        self.recipe, self.device, self.log = recipe, device, log
        self.is_float16 = device.dtype == torch.float16
        if self.is_float16 != (progress.loss_scale > 1):  # at the start, or on resuming in another dtype
            progress.loss_scale = 2.0**16 if self.is_float16 else 1.0
        self.last_good_scale = progress.loss_scale
        progress.micro_batch_tokens = loader.layout.budget

    def rewind(self) -> None:
        """Makes the loop do this update again."""
        self.optimizer.zero_grad()
        self.loader.position = self.progress.step
        self.loader.prefetched.clear()

    def shrink_micro_batches(self, error: Exception, update: Update | None = None) -> None:
        """Without an update, it was a validation that failed."""
        if not is_out_of_memory(error):
            raise error
        layout = self.loader.layout
        too_many = max(batch.tokens.size for batch in update.batches) if update else layout.budget
        if self.device.world_size > 1:  # the other ranks are already waiting for this one
            raise UserError(f"out of memory; repeat the command with --micro_batch_tokens {max(1, too_many // 2)}")
        if layout.budget == 1 or (update and len(update.batches) == update.examples):
            raise UserError(
                "out of memory on a single example; try --gradient_checkpointing, --use_peft, a lower "
                "--context_length, or --parallel fsdp on several devices"
            )
        layout.budget = self.progress.micro_batch_tokens = max(1, min(too_many, layout.budget) // 2)
        self.log.note(f"Out of memory: going on in micro-batches of {layout.budget:,} tokens.")
        self.rewind()

    def lowers_loss_scale(self, loss: float, norm: float) -> bool:
        """If only the gradient overflowed, the update is done again at half the scale."""
        overflowed = math.isfinite(loss) and not math.isfinite(norm) and self.progress.loss_scale > 2
        if overflowed:
            self.progress.loss_scale /= 2
            self.rewind()
        return overflowed

    def count_update(self, loss: float, norm: float) -> None:
        progress = self.progress
        if math.isfinite(loss + norm):
            progress.applied, progress.skipped_in_a_row = progress.applied + 1, 0
            if self.is_float16 and every(STEPS_TO_DOUBLE_THE_SCALE, progress.applied):
                progress.loss_scale *= 2
            self.last_good_scale = progress.loss_scale
            return
        progress.loss_scale = self.last_good_scale  # the lower ones did not help
        progress.skipped_in_a_row += 1
        what = "gradient" if math.isfinite(loss) else "loss"
        unchecked_end = progress.step == self.recipe.max_steps and not (progress.validations and progress.applied)
        if progress.skipped_in_a_row == MOST_SKIPS_IN_A_ROW or unchecked_end:
            raise self.not_finite(what)
        self.log.note(f"step {progress.step}: the {what} is not finite, so this update is skipped")

    def not_finite(self, what: str) -> NotFinite:
        cure = "lower --learning_rate, or check that the weights of --init are sound"
        if self.is_float16:
            cure = "float16 may be overflowing: pass --dtype float32 or bfloat16, or lower --learning_rate"
        return NotFinite(f"the {what} is not finite at step {self.progress.step}, so the run stops; {cure}")
