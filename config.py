"""Every option, once: name, type, default and help. Defaults, then config files in order, then flags."""

import argparse
import difflib
import math
import re
import runpy
import sys
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NoReturn, get_args, get_origin

from util import UserError, short_errors

PREPARE, FINETUNE, SAMPLE, SCORE = ("prepare",), ("finetune",), ("sample",), ("score",)
RUNS_A_MODEL = FINETUNE + SAMPLE + SCORE
READS_EXAMPLES = PREPARE + FINETUNE + SCORE
EVERY = PREPARE + RUNS_A_MODEL
METRICS = ("loss", "perplexity", "exact_match", "f1", "final_number", "hits@1", "hits@3", "hits@10")
ALIASES = {"model_name": "init"}


def option(default: Any, commands: tuple[str, ...], help: str, least: float = 0, below: float = math.inf) -> Any:
    """A number must lie in [least, below)."""
    return field(default=default, metadata={"commands": commands, "help": help, "range": (least, below)})


@dataclass
class Options:
    # The model
    init: str | None = option(None, EVERY, "hub name, folder, checkpoint, run or scratch (gpt2, or the newest run)")
    tokenizer: str | None = option(None, EVERY, "hub name or folder (the model's own)")
    template: str | None = option(None, EVERY, "alpaca, chat, plain or a Jinja file (the model's own, else alpaca)")
    add_tokens: tuple[str, ...] = option((), PREPARE + FINETUNE, "new tokens for the vocabulary")
    rope_scale: float | None = option(None, RUNS_A_MODEL, "stretch a rotary model's context by this factor", least=1)
    n_layer: int | None = option(None, FINETUNE, "blocks, for scratch (12)", least=1)
    n_embd: int | None = option(None, FINETUNE, "width, for scratch (768)", least=1)
    n_head: int | None = option(None, RUNS_A_MODEL, "heads, for scratch or a bare checkpoint (width / 64)", least=1)
    block_size: int | None = option(None, FINETUNE, "positions, for scratch (1024)", least=2)
    # The data
    dataset: tuple[str, ...] = option(("alpaca",), READS_EXAMPLES, "prepared folders, files or named sets")
    val_dataset: tuple[str, ...] = option((), PREPARE + FINETUNE, "validation sets (held out of the dataset)")
    val_size: int | None = option(None, READS_EXAMPLES, "most examples to validate on; 0: none (1000, or 5% if less)")
    context_length: int | None = option(None, EVERY, "longest example, in tokens (the model's)", least=2)
    columns: tuple[str, ...] = option((), READS_EXAMPLES + SAMPLE, "other column names, as instruction=Q,output=A")
    dataset_config: str | None = option(None, READS_EXAMPLES, "JSON that names your code, for custom_dataset")
    truncate: bool = option(False, READS_EXAMPLES, "cut long examples instead of leaving them out")
    train_on_prompt: bool = option(False, READS_EXAMPLES, "label every token, not the answers alone")
    output_dir: str | None = option(None, PREPARE + FINETUNE, "where to write (runs/DATE-TIME, finetune_data/NAME)")
    # The machine
    device: str = option("auto", RUNS_A_MODEL, "auto, cpu, cuda[:N], mps or qaic[:N]")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option("auto", RUNS_A_MODEL, "what to compute in")
    parallel: Literal["ddp", "fsdp"] = option("ddp", FINETUNE, "under torchrun, copy the model or shard it")
    enable_ddp: bool = option(False, FINETUNE, "the same as --parallel ddp")
    layout: Literal["auto", "packed", "padded"] = option("auto", FINETUNE + SCORE, "auto is packed, or padded on qaic")
    micro_batch_tokens: int | None = option(None, FINETUNE + SCORE, "most tokens in a pass (what fits)", least=1)
    compile: Literal["auto", "true", "false"] = option("auto", FINETUNE, "fused kernels; auto: if the job repays them")
    gradient_checkpointing: bool = option(False, FINETUNE, "recompute activations to save memory")
    # The recipe
    batch_size: int | None = option(None, RUNS_A_MODEL, "examples at a time, over all ranks (up to 64)", least=1)
    gradient_accumulation_steps: int = option(1, FINETUNE, "an update has batch_size times this many examples", least=1)
    num_epochs: int | None = option(None, FINETUNE, "passes over the data (2, unless max_steps is given)", least=1)
    max_steps: int | None = option(None, FINETUNE, "most updates", least=1)
    learning_rate: float | None = option(None, FINETUNE, "peak rate (1e-4; 1e-3 with LoRA)")
    schedule: Literal["constant", "linear", "cosine"] = option("linear", FINETUNE, "decay ends at a tenth of the peak")
    warmup_steps: int | None = option(None, FINETUNE, "updates to reach the peak rate (5% of the run, at most 100)")
    weight_decay: float = option(0.01, FINETUNE, "on tensors of two or more dimensions")
    grad_clip: float = option(1.0, FINETUNE, "largest gradient norm; 0: no clipping")
    beta1: float = option(0.9, FINETUNE, "AdamW's decay of the gradient's mean", below=1)
    beta2: float = option(0.999, FINETUNE, "AdamW's decay of the gradient's square", below=1)
    dropout: float = option(0.0, FINETUNE, "on embeddings and residual branches", below=1)
    seed: int = option(1337, RUNS_A_MODEL, "for the data's order, dropout, new weights and sampling", below=2**63)
    use_peft: bool = option(False, FINETUNE, "train a LoRA adapter on a frozen model")
    lora_rank: int = option(16, FINETUNE, "rank of each update", least=1)
    lora_alpha: float = option(32.0, FINETUNE, "an update is scaled by alpha / rank", least=1e-6)
    lora_targets: tuple[str, ...] = option((), FINETUNE, "layers by transformers' names (all linear ones in blocks)")
    lora_dropout: float = option(0.0, FINETUNE, "on the adapter's input", below=1)
    # Watching and saving
    eval_interval: int | None = option(
        None, FINETUNE, "updates between validations; 0: at both ends only (about 10 a run)"
    )
    log_interval: int = option(1, FINETUNE, "updates between lines of metrics.jsonl", least=1)
    save_interval: int = option(0, FINETUNE, "updates between checkpoints; 0: by the clock alone")
    keep_checkpoints: int = option(2, FINETUNE, "newest checkpoints to keep, beside the best", least=1)
    max_time: str | None = option(None, FINETUNE, "pause after this long: 90s, 45m, 2h or DD:HH:MM:SS")
    patience: int | None = option(None, FINETUNE, "stop after this many validations with no new best", least=1)
    # Answering and scoring
    prompt: str | None = option(None, SAMPLE, "what to answer (standard input)")
    input: str = option("", SAMPLE, "Alpaca's second field: the text that the prompt is about")
    prompts: str | None = option(None, SAMPLE, "a file of prompts, answered as JSON Lines")
    chat: bool = option(False, SAMPLE, "hold a conversation")
    temperature: float = option(0.0, SAMPLE, "0 is greedy")
    top_k: int = option(0, SAMPLE, "sample among this many likeliest tokens; 0: all")
    top_p: float = option(1.0, SAMPLE, "sample among the likeliest tokens that make up this share", 1e-6, 1 + 1e-9)
    repetition_penalty: float = option(1.0, SAMPLE, "above 1, discourages tokens already seen", least=1e-6)
    max_new_tokens: int = option(256, RUNS_A_MODEL, "longest answer", least=1)
    metrics: tuple[str, ...] = option(("loss",), FINETUNE + SCORE, ", ".join(METRICS))
    candidates: str | None = option(None, FINETUNE + SCORE, "a file of the allowed answers or sources, one a line")
    shots: int = option(0, SCORE, "worked examples to put before each prompt")
    predictions: str | None = option(None, SCORE, "write every prediction to this JSON Lines file")
    baseline: str | None = option(None, SCORE, "a second model to score beside the first")


FIELDS = {spec.name: spec for spec in fields(Options)}


def seconds_in(duration: str) -> float:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", duration):
        return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
    if re.fullmatch(r"\d+(:\d+){2,3}", duration):
        return sum(
            int(part) * unit for part, unit in zip(duration.split(":")[::-1], (1, 60, 3600, 86400), strict=False)
        )
    raise UserError(f"max_time must look like 90s, 45m, 2h or DD:HH:MM:SS, not {duration!r}")


def one_of(name: str, value: Any, allowed: tuple[str, ...]) -> str:
    if str(value).lower() not in allowed:
        raise UserError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
    return str(value).lower()


def number(spec: Field, kind: type, value: Any) -> float:
    least, below = spec.metadata["range"]
    try:
        if least <= kind(str(value)) < below:
            return kind(str(value))
    except ValueError:
        pass
    what = "a whole number" if kind is int else "a number"
    limit = f" and below {below:g}" if below < math.inf else ""
    raise UserError(f"{spec.name} must be {what} of at least {least:g}{limit}, not {value!r}")


def convert(spec: Field, value: Any) -> Any:
    """Checks a flag's text or a config file's value, and gives it the option's type."""
    if value is None:
        return spec.default
    if get_origin(spec.type) is Literal:
        return one_of(spec.name, value, get_args(spec.type))
    if get_origin(spec.type) is tuple:
        items = map(str, value if isinstance(value, list | tuple) else [value])
        return tuple(part for item in items for part in ([item] if Path(item).exists() else item.split(",")) if part)
    kind: Any = (get_args(spec.type) or [spec.type])[0]
    if kind is bool:
        return one_of(spec.name, value, ("true", "false", "1", "0")) in ("true", "1")
    return str(value) if kind is str else number(spec, kind, value)


def unknown(name: str, where: str) -> UserError:
    if name in FIELDS:
        return UserError(f"{name} is an option of {' and '.join(FIELDS[name].metadata['commands'])}, not of {where}")
    nearest = difflib.get_close_matches(name, [*FIELDS, *ALIASES], n=1, cutoff=0.4)
    return UserError(
        f"unknown option {name} in {where}; " + (f"did you mean {nearest[0]}?" if nearest else "see --help")
    )


def read_config_file(name: str) -> dict[str, Any]:
    bundled = Path(__file__).parent / name  # so that configs/small.py is found outside the checkout too
    path = Path(name) if Path(name).exists() or not bundled.exists() else bundled
    try:
        assigned = runpy.run_path(str(path))
    except Exception as error:
        raise UserError(f"cannot run the config file {name}: {type(error).__name__}: {error}") from error
    values = {
        ALIASES.get(key, key): value
        for key, value in assigned.items()
        if not key.startswith("_") and not callable(value) and not isinstance(value, ModuleType)
    }
    for key in values.keys() - FIELDS.keys():
        raise unknown(key, name)
    return values


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help")


def make_parser(command: str, description: str | None) -> Parser:
    parser = Parser(
        usage=f"%(prog)s {'[SOURCE ...] ' * (command == 'prepare')}[CONFIG.py ...] [--option value ...]",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for name, spec in FIELDS.items():
        if command not in spec.metadata["commands"]:
            continue
        flags = [f"--{name}", *(f"--{alias}" for alias, target in ALIASES.items() if target == name)]
        choices = get_args(spec.type) if get_origin(spec.type) is Literal else ()
        how: dict[str, Any] = {"metavar": "|".join(choices) or "X"}
        if spec.type is bool or "true" in choices:
            how = {"nargs": "?", "const": True, "metavar": "false"}
        elif get_origin(spec.type) is tuple:
            how["nargs"] = "+"
        default = ",".join(spec.default) if isinstance(spec.default, tuple) else spec.default
        parser.add_argument(
            *flags, help=spec.metadata["help"].replace("%", "%%") + f" ({default})" * bool(default), **how
        )
    return parser


def parse(command: str, arguments: list[str], description: str | None = None) -> Options:
    values: dict[str, Any] = {}
    words = [""]
    for word in arguments:
        if word.endswith(".py") and not word.startswith("--") and words[-1] not in ("--prompt", "--input"):
            values |= read_config_file(word)
        else:
            words.append(re.sub(r"^--([\w-]+)(?==|$)", lambda flag: "--" + flag[1].replace("-", "_"), word))
    flags, rest = make_parser(command, description).parse_known_args(words[1:])
    for word in rest:
        if word.startswith("-"):
            raise unknown(word.lstrip("-").partition("=")[0], command)
        if command != "prepare":
            raise UserError(f"{word} is neither an option nor a config file (*.py); see --help")
    values |= vars(flags) | ({"dataset": rest} if rest else {})
    options = Options(**{name: convert(FIELDS[name], value) for name, value in values.items()})
    options.metrics = tuple(one_of("metrics", metric, METRICS) for metric in options.metrics)
    if options.max_time:
        seconds_in(options.max_time)
    if options.enable_ddp and options.parallel != "ddp":
        raise UserError("--enable_ddp means --parallel ddp; drop it to use fsdp")
    if not options.use_peft and any(name.startswith("lora_") for name in vars(flags)):
        raise UserError("the lora_ options do nothing without LoRA; add --use_peft")
    return options


def from_command_line(command: str, description: str | None) -> Options:
    """Scripts call this above their heavy imports, so that --help and a mistyped option answer at once."""
    with short_errors():
        return parse(command, sys.argv[1:], description)
