"""Fine-tunes a pretrained language model to follow instructions.

python finetune.py                                   # GPT-2 on Alpaca, on the best device
python finetune.py configs/small.py                  # two minutes on a laptop
python finetune.py --dataset my.csv --init HuggingFaceTB/SmolLM2-135M --use_peft
torchrun --nproc-per-node 4 finetune.py
"""

import flags

if __name__ == "__main__":
    options = flags.from_command_line("finetune", __doc__)

import math
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from config import Options
from data import Update, indices_of_update, make_update
from device import Device, is_out_of_memory
from inference import metrics
from loss import Abandoned
from training.job import Job, open_job
from training.report import print_summary
from training.saving import checkpoint_is_due, go_back_to_the_best, mark_finished, save_checkpoint, save_model
from training.stopping import Stopper
from training.validation import check_metrics, sample_answers, validate
from util import UserError, command_line, every, say, short_errors

MOST_SKIPS_IN_A_ROW = 3
STEPS_TO_DOUBLE_THE_SCALE = 500


def train(job: Job, stopper: Stopper) -> bool:
    """Trains from where the job stands. Returns True at the end of the run, and False if told to stop first."""
    options, recipe, progress = job.options, job.recipe, job.progress

    @lru_cache(maxsize=2)
    def update_at(position: int, budget: int) -> Update:
        indices = indices_of_update(len(job.data.train), recipe.batch_size, options.seed, position)
        return make_update(job.data.train, indices, job.layout)

    clock = time.perf_counter()
    while True:
        at_end = progress.step == recipe.max_steps
        at_interval = progress.step == 0 or every(recipe.eval_interval, progress.step)
        if job.data.val and (at_end or at_interval) and progress.val_loss is None:
            try:
                validate(job, stopper.wants_to_stop)
            except Abandoned:
                return False
            clock = time.perf_counter()
        if job.device.any(checkpoint_is_due(job)):
            save_checkpoint(job)
            clock = time.perf_counter()
        if at_end or is_out_of_patience(job):
            return True
        if job.device.any(stopper.wants_to_stop()):
            return False

        try:
            update, loss, norm = take_gradient(job, update_at)
        except Exception:
            if stopper.signal and job.device.world_size == 1:  # Ctrl-C also kills a compiler that is at work
                return False
            raise
        progress.step += 1
        rate = recipe.rate_at(progress.step)
        finite = math.isfinite(loss + norm)
        if finite:
            clip = min(1.0, options.grad_clip / (norm + 1e-6)) if options.grad_clip else 1.0
            progress.applied, progress.skipped_in_a_row = progress.applied + 1, 0
            job.optimizer.step(progress.applied, rate, clip / progress.loss_scale)
            if job.device.dtype == torch.float16 and every(STEPS_TO_DOUBLE_THE_SCALE, progress.applied):
                progress.loss_scale *= 2
        else:
            skip_update(job, "gradient" if math.isfinite(loss) else "loss")
        stopper.has_trained = True

        started, clock = clock, time.perf_counter()
        row: dict[str, Any] = {"step": progress.step, "loss": loss, "lr": rate, "grad_norm": norm}
        row |= {} if finite else {"loss": None, "grad_norm": None}  # JSON has no NaN
        row |= {"examples": update.examples, "tokens": update.tokens, "seconds": clock - started}
        job.report.update(row, logged=every(options.log_interval, progress.step))


def take_gradient(job: Job, update_at: Callable[[int, int], Update]) -> tuple[Update, float, float]:
    """Leaves the gradient of the next update's mean loss, times the loss scale, in the optimizer.

    Returns the update, that loss and the gradient's norm. Does it again if memory runs out or float16 overflows.
    """
    device, progress = job.device, job.progress
    scale_before = progress.loss_scale
    while True:
        update = update_at(progress.step, job.layout.budget)
        if not job.layout.share_prefixes:  # dropout's draws follow from the step, so a resume has none to restore
            device.seed(hash((job.options.seed, progress.step, device.rank)) % 2**32)
        try:
            losses = [job.run_batch(batch, progress.loss_scale / update.labels) for batch in update.batches]
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            losses = []
        if not losses:  # outside the handler, whose traceback holds the memory
            shrink_micro_batches(job, update)
            continue
        if not device.sharded:  # FSDP has summed them on the way
            device.sum_over_ranks(job.optimizer.gradients)
        copies = 1 if device.sharded else device.world_size
        totals = torch.stack([torch.stack(losses).sum(), job.optimizer.squared_norm() / copies])
        device.sum_over_ranks([totals])
        update_at(progress.step + 1, job.layout.budget)  # the host lays out the next update while the device works
        summed_loss, squared_norm = totals.tolist()  # the update's one wait for the device
        loss, norm = summed_loss / update.labels, math.sqrt(squared_norm) / progress.loss_scale
        if math.isfinite(loss + norm):
            return update, loss, norm
        job.optimizer.clear_gradients()
        if progress.loss_scale <= 2 or not math.isfinite(loss):  # a lower scale cannot help
            progress.loss_scale = scale_before
            return update, loss, norm
        progress.loss_scale /= 2


def shrink_micro_batches(job: Job, update: Update) -> None:
    too_many = max(batch.tokens.size for batch in update.batches)
    if job.device.world_size > 1:  # the other ranks are already waiting for this one
        raise UserError(f"out of memory; repeat the command with --micro_batch_tokens {max(1, too_many // 2)}")
    if len(update.batches) == update.examples:
        raise UserError(
            f"out of memory on a single example of up to {too_many:,} tokens; try --gradient_checkpointing, "
            "--use_peft, a lower --context_length, or --parallel fsdp on several devices"
        )
    job.layout.budget = job.progress.micro_batch_tokens = max(1, min(too_many, job.layout.budget) // 2)
    job.optimizer.clear_gradients()
    job.run_batch.release()
    job.report.note(f"Out of memory: doing the update again in micro-batches of {job.layout.budget:,} tokens.")


def skip_update(job: Job, what: str) -> None:
    progress = job.progress
    progress.skipped_in_a_row += 1
    unchecked_end = progress.step == job.recipe.max_steps and not (job.data.val and progress.applied)
    if progress.skipped_in_a_row == MOST_SKIPS_IN_A_ROW or unchecked_end:
        raise UserError(f"the {what} is not finite at step {progress.step}, so the run stops; {job.cure_for_overflow}")
    job.report.note(f"step {progress.step}: the {what} is not finite, so this update is skipped")


def is_out_of_patience(job: Job) -> bool:
    patience, progress = job.options.patience, job.progress
    return patience is not None and progress.best not in progress.validations[-patience:]


def pause(job: Job, stopper: Stopper, resume: str) -> int:
    if job.progress.step != job.saved_step:
        save_checkpoint(job)
    signal = max(job.device.gather(stopper.signal))
    if not signal:  # max_time, which leaves time to spare
        save_model(job)
    job.report.note(f"Paused after step {job.progress.step}. To go on: {resume}")
    return 128 + signal if signal else 0


def finish(job: Job) -> dict[str, Any]:
    progress = job.progress
    after = progress.validations[-1] if progress.validations else {}
    if job.options.patience:
        after = go_back_to_the_best(job)
    job.run_batch.release()
    answers = zip(*sample_answers(job), progress.answers_before or [], strict=False)  # refuses a broken model
    save_model(job)
    summary = {
        "steps": progress.step,
        "before": progress.validations[0] if progress.validations else {},
        "after": after,
        "answers": [{"prompt": prompt, "before": before, "after": now} for prompt, now, before in answers],
        "peak_memory_bytes": job.device.gather(job.device.peak_memory()),
    }
    mark_finished(job, summary)
    return summary


def main(options: Options) -> int:
    """Returns the exit status: 0, or 128 plus the signal that stopped the run."""
    stopper = Stopper(options.max_time)
    options = replace(options, init=options.init or "gpt2")
    folder_is_new = not options.output_dir
    metrics.check_options(options)
    with Device(options) as device, open_job(options, device) as job:
        if job is None:
            say(f"{options.output_dir} holds this run, finished. Nothing was changed.")
            return 0
        resume = command_line("finetune", *sys.argv[1:], *["--output_dir", str(job.folder)] * folder_is_new)
        if folder_is_new:
            job.report.note(f"If it is interrupted, this resumes it: {resume}")
        check_metrics(job)
        with stopper.listening():
            job.progress.answers_before = sample_answers(job, job.progress.answers_before)[1]
            if not train(job, stopper):
                return pause(job, stopper, resume)
            summary = finish(job)
    if device.rank == 0:
        print_summary(summary)
        try_it = command_line("sample", "--init", str(job.folder), "--prompt", "Name three colours.")
        print(f"\nThe model is in {job.folder / 'model'}. Try it:\n  {try_it}")
    return 0


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # an answer may hold any text
    with short_errors():
        sys.exit(main(options))
