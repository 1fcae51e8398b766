"""Fine-tunes a pretrained language model to follow instructions.

python finetune.py                                   # GPT-2 on Alpaca, on the best device
python finetune.py configs/small.py                  # the demo, for a laptop
python finetune.py --dataset my.csv --init HuggingFaceTB/SmolLM2-135M --use_peft
torchrun --nproc-per-node 4 finetune.py
"""

import flags

if __name__ == "__main__":
    options = flags.from_command_line("finetune", __doc__)

import math
import time
from dataclasses import asdict, replace
from typing import Any

import torch

from config import Options
from corpus.open import open_datasets
from corpus.report import first_example
from data import Loader
from device import Device, scale_grads
from inference.engine import Engine
from inference.memory import make_layout
from loss import Loss
from parallel import choose_parallelism
from pretrained.build import build_model
from pretrained.new_adapter import with_adapter
from pretrained.open import context_of, open_pretrained
from training import ending
from training.best import Best
from training.checkpoint import Checkpoints
from training.extension import Extension
from training.fit import fit_in_memory
from training.held_out import open_test_sets, score_test_sets
from training.log import Log
from training.recipe import carried_over, make_recipe
from training.recovery import Recovery
from training.run_folder import RunFolder
from training.settings import describe_run
from training.sinks import check_trackers
from training.stop import Stopper, outlive_the_console
from training.validate import Validator, check_validation
from util import say, short_errors


def finetune(options: Options, device: Device, run: RunFolder, stopper: Stopper) -> dict[str, Any]:
    # The inputs. No weight is read yet, so a mistake is found at once.
    parallel = choose_parallelism(device, options)
    check_trackers(options)
    with device.failing_together():
        weights, tokenizer = open_pretrained(options.init or "gpt2", options)
        parallel.plan(weights.config)
        data = open_datasets(options, tokenizer, context_of(weights.config, options))
        say(first_example(data.train, data.template))
        test_sets = open_test_sets(options, data)
        weights = with_adapter(weights, options, data.template)
    options = replace(options, quantize=weights.quantize)  # a model or an adapter can bring its own
    recipe = carried_over(make_recipe(options, data, options.use_peft), options, run.stored())
    check_validation(data, test_sets, recipe, options)
    checkpoint_every = fit_in_memory(weights, data.train, recipe, parallel, options)
    run.claim(describe_run(asdict(options), recipe, weights, data, device), ending.bytes_to_save(weights, options))
    extension = Extension(run)  # a greater length than the folder's run has
    if extension.summary and not extension.is_asked:
        return ending.already_finished(run, extension.summary)

    # The model, in float32. Autocast lowers the precision in the forward pass (loss.py).
    model = build_model(extension.starting_weights(weights), parallel, options, train=True)
    model.checkpoint_every = checkpoint_every
    run.record(checkpoint_every=checkpoint_every)
    criterion, engine = Loss(model, device), Engine(model, data.template, device)

    # AdamW. Matrices and embeddings decay; biases and norms do not.
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() >= 2], "weight_decay": options.weight_decay},
        {"params": [p for p in trained if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(options.beta1, options.beta2), fused=device.is_mainstream)

    # Speed. Everything below works the same without it.
    if options.fast:
        from fast import accelerate

        criterion, engine, used = accelerate(criterion, engine, options, optimizer, recipe, run.stored())
        run.record(**used)
    forward = parallel.wrap(criterion)  # DDP, under torchrun

    # Resume. The step alone fixes the loader's position, the learning rate and dropout's draws.
    checkpoints = Checkpoints(run, weights, data.template, model, optimizer, parallel, options)
    progress, recipe = extension.resume(checkpoints, recipe)
    layout = make_layout(criterion, parallel, options, progress.micro_batch_tokens, not options.has_dropout)
    loader = Loader(data.train, recipe.batch_size, options.seed, layout, position=progress.step)
    log = Log(run, progress, recipe, options)
    log.opening(model, loader)
    recovery = Recovery(loader, optimizer, progress, recipe, device, log)
    validator = Validator(data, criterion, engine, parallel, recovery, stopper, Best(checkpoints, log), options)

    with log, stopper.listening(), checkpoints.saving_on_failure(log):
        progress.answers_before = validator.sample_answers(progress.answers_before)[1]
        while True:
            if validator.is_due():
                validator.validate()  # gives up if a signal comes, and then stays due
            if checkpoints.is_due(recipe):
                checkpoints.save(log)
            finished = (progress.step == recipe.max_steps or validator.is_out_of_patience()) and not validator.is_due()
            if finished or device.any(stopper.wants_to_stop()):
                break

            # Forward and backward. The gradient is that of the mean loss over the labels of all micro-batches and
            # ranks, times the loss scale, which keeps float16 from underflowing and is 1 otherwise.
            started = time.perf_counter()
            update = loader.next_batch()
            device.seed(hash((options.seed, progress.step, parallel.rank)) % 2**32)
            scale = progress.loss_scale * parallel.ranks / update.labels  # the ranks' gradients are averaged
            total = torch.zeros((), device=device.where)
            try:
                for batch in parallel.micro_batches(update.batches):
                    batch_loss = forward(batch, scale)
                    batch_loss.backward()
                    total += batch_loss.detach()
            except (RuntimeError, MemoryError) as error:
                recovery.shrink_micro_batches(error, update)  # raises it again, unless memory ran out
                continue
            totals = torch.stack([parallel.sum(total) / parallel.ranks, parallel.grad_norm(trained)])
            loader.prefetch()
            loss, norm = (value / progress.loss_scale for value in totals.tolist())  # the one wait for the device
            if recovery.lowers_loss_scale(loss, norm):
                continue

            # Clip and step.
            lr = recipe.lr_at(progress.step + 1)
            if math.isfinite(loss + norm):
                clip = min(1.0, options.grad_clip / (norm + 1e-6)) if options.grad_clip else 1.0
                scale_grads(trained, clip / progress.loss_scale)
                for group in optimizer.param_groups:
                    group["lr"] = lr
                optimizer.step()
            optimizer.zero_grad()
            progress.step += 1
            stopper.has_trained = True
            recovery.count_update(loss, norm)  # stops a run whose numbers stay infinite
            log.update(update, loss, lr, norm, time.perf_counter() - started)

        if not finished:
            return ending.pause(checkpoints, stopper, log, options.merges)
        summary = ending.finish(checkpoints, validator, log, options.merges)
        summary = score_test_sets(test_sets, validator, summary)
    return ending.announce(run, summary)


def main(options: Options) -> dict[str, Any]:
    """Returns the run's summary and its folder. A signal ends in SystemExit, once the run is saved."""
    stopper = Stopper(options.max_time)
    with Device(options) as device, RunFolder(options.output_dir, device) as run:
        return finetune(replace(options, init=options.init or "gpt2"), device, run, stopper)


if __name__ == "__main__":
    outlive_the_console()
    with short_errors():
        main(options)
