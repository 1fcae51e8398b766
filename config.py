"""Every option, once: its name, type, default and help, in groups that check themselves.

A command holds them all, as `Options`. Other code names the one group that it reads.
"""

import math
import re
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from util import UserError

PREPARE, FINETUNE, SAMPLE, SCORE, EXPORT = ("prepare",), ("finetune",), ("sample",), ("score",), ("export",)
RUNS_A_MODEL = FINETUNE + SAMPLE + SCORE
OPENS_A_MODEL = RUNS_A_MODEL + EXPORT
READS_EXAMPLES = PREPARE + FINETUNE + SCORE
WRITES_PROMPTS = PREPARE + RUNS_A_MODEL
EVERY = WRITES_PROMPTS + EXPORT
HITS = ("hits@1", "hits@3", "hits@10")
METRICS = ("loss", "perplexity", "exact_match", "f1", "final_number", "accuracy", "macro_f1", *HITS)
Switch = Literal["auto", "true", "false"]


def option(default: Any, commands: tuple[str, ...], help: str, least: float = 0, below: float = math.inf) -> Any:
    """A number must lie in [least, below). The default is also what a run that stored no value did."""
    return field(default=default, metadata={"commands": commands, "help": help, "range": (least, below)})


def result_option(*arguments: Any, **limits: Any) -> Any:
    """An option that changes a run's result, so a resume must repeat it."""
    plain = option(*arguments, **limits)
    return field(default=plain.default, metadata={**plain.metadata, "changes_result": True})


@dataclass(frozen=True)
class Common:
    """What every group holds."""

    seed: int = result_option(1337, RUNS_A_MODEL, "for the data's order, dropout, new weights, sampling", below=2**63)
    context_length: int | None = option(None, WRITES_PROMPTS, "longest example, in tokens (the model's)", least=2)
    batch_size: int | None = result_option(None, RUNS_A_MODEL, "examples at a time, over all ranks (up to 64)", least=1)

    def __post_init__(self) -> None:
        for spec in fields(self):
            object.__setattr__(self, spec.name, convert(spec, getattr(self, spec.name)))


@dataclass(frozen=True)
class ModelOptions(Common):
    init: str | None = option(None, EVERY, "hub name, folder, checkpoint, run or scratch (gpt2, or the newest run)")
    tokenizer: str | None = option(None, EVERY, "hub name or folder (the model's own)")
    add_tokens: tuple[str, ...] = result_option((), PREPARE + FINETUNE, "new tokens for the vocabulary")
    rope_scale: float | None = result_option(None, OPENS_A_MODEL, "stretch a rotary model's context by this", least=1)
    quantize: str | None = result_option(None, RUNS_A_MODEL, "nf4: hold the frozen blocks in 4 bits (as the model is)")
    n_layer: int | None = result_option(None, FINETUNE, "blocks, for scratch (12)", least=1)
    n_embd: int | None = result_option(None, FINETUNE, "width, for scratch (768)", least=1)
    n_head: int | None = result_option(None, OPENS_A_MODEL, "heads, for scratch or a bare .pth (width / 64)", least=1)
    block_size: int | None = result_option(None, FINETUNE, "positions, for scratch (1024)", least=2)
    dropout: float = result_option(0.0, FINETUNE, "on embeddings and residual branches", below=1)
    attention_dropout: float = result_option(0.0, FINETUNE, "on the attention probabilities", below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        kind = one_of("quantize", self.quantize, ("none", "nf4", "fp4"))
        object.__setattr__(self, "quantize", None if kind == "none" else kind)


@dataclass(frozen=True)
class LoraOptions(ModelOptions):
    use_peft: bool = result_option(False, FINETUNE, "train a LoRA adapter on a frozen model")
    lora_rank: int = result_option(16, FINETUNE, "rank of each update", least=1)
    lora_alpha: float = result_option(32.0, FINETUNE, "an update is scaled by alpha / rank", least=1e-6)
    lora_targets: tuple[str, ...] = result_option((), FINETUNE, "layers by transformers' names (all in the blocks)")
    lora_dropout: float = result_option(0.0, FINETUNE, "on the adapter's input", below=1)
    lora_train_stop: bool = result_option(True, FINETUNE, "train the embedding of an end of turn that the base lacks")
    merge: bool | None = option(None, FINETUNE, "false: write adapter/ alone, and no model/ (true, unless quantized)")

    @property
    def merges(self) -> bool:
        """Whether a run writes model/. An adapter that learnt on a quantized base is another model once merged."""
        return not self.use_peft or (not self.quantize if self.merge is None else self.merge)

    @property
    def has_dropout(self) -> bool:
        return bool(self.dropout or self.attention_dropout or (self.use_peft and self.lora_dropout))


@dataclass(frozen=True)
class DataOptions(Common):
    """A resume compares the tokens that these give, and not the options, since a file can move."""

    dataset: tuple[str, ...] = option(("alpaca",), READS_EXAMPLES, "prepared folders, files or named sets")
    val_dataset: tuple[str, ...] = option((), PREPARE + FINETUNE, "validation sets (held out of the dataset)")
    test_dataset: tuple[str, ...] = option((), FINETUNE, "sets to score once, on the finished model")
    val_size: int | None = option(None, READS_EXAMPLES, "most examples to validate on; 0: none (1000, or 5% if less)")
    template: str | None = option(None, EVERY, "alpaca, chat, plain or a Jinja file (the model's own, else alpaca)")
    system: str | None = option(None, WRITES_PROMPTS, "a system message for rows that have none (the model's own)")
    enable_thinking: bool | None = option(None, WRITES_PROMPTS, "a thinking model's switch (the model's own)")
    columns: tuple[str, ...] = option((), WRITES_PROMPTS, "other column names, as instruction=subject+body,output=A")
    dataset_config: str | None = option(None, READS_EXAMPLES, "JSON or YAML that names your code, for custom_dataset")
    truncate: bool = option(False, READS_EXAMPLES, "cut long examples instead of leaving them out")
    train_on_prompt: bool = option(False, READS_EXAMPLES, "label every token, not the answers alone")


@dataclass(frozen=True)
class DeviceOptions(Common):
    device: str = option("auto", RUNS_A_MODEL, "auto, cpu, cuda[:N], mps or qaic[:N]")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option("auto", OPENS_A_MODEL, "the precision")
    parallel: Literal["ddp", "fsdp"] = option("ddp", FINETUNE, "under torchrun, copy the model or shard it")
    tensor_parallel: int = option(1, FINETUNE, "under torchrun, split every layer over this many ranks", least=1)
    sequence_parallel: bool = option(True, FINETUNE, "with tensor_parallel, split the residual stream by token")
    pipeline_parallel: int = option(1, FINETUNE, "under torchrun, split the blocks into this many stages", least=1)
    enable_ddp: bool = option(False, FINETUNE, "the same as --parallel ddp")
    layout: Literal["auto", "packed", "padded"] = option("auto", FINETUNE + SCORE, "auto is packed, or padded on qaic")
    micro_batch_tokens: int | None = option(None, FINETUNE + SCORE, "most tokens in a pass (what fits)", least=1)
    gradient_checkpointing: bool = option(False, FINETUNE, "recompute activations to save memory")
    checkpoint_every: int = option(0, FINETUNE, "gradient checkpointing on every Nth block only")
    timeout: str = option("30m", FINETUNE + SCORE, "how long a rank waits for the others")
    fast: bool = option(True, EVERY, "false: plain torch only, with nothing from fast/")
    compile: Switch = option("auto", FINETUNE, "fused kernels; auto: if the job repays them")
    int8: Switch = option("auto", FINETUNE, "training's matrix products in int8, on a CPU; auto: for long jobs")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.enable_ddp and self.parallel != "ddp":
            raise UserError("--enable_ddp means --parallel ddp; drop it to use fsdp")
        seconds_in(self.timeout, "timeout")
        if not Path(__file__).with_name("fast").joinpath("__init__.py").exists():  # the folder may be deleted
            object.__setattr__(self, "fast", False)

    @property
    def splits_model(self) -> bool:
        return self.parallel == "fsdp" or self.tensor_parallel > 1 or self.pipeline_parallel > 1


@dataclass(frozen=True)
class RecipeOptions(Common):
    gradient_accumulation_steps: int = option(1, FINETUNE, "an update has batch_size times this many examples", least=1)
    num_epochs: int | None = option(None, FINETUNE, "passes over the data (2, unless max_steps is given)", least=1)
    max_steps: int | None = result_option(None, FINETUNE, "most updates", least=1)
    learning_rate: float | None = result_option(None, FINETUNE, "peak rate (1e-4; 1e-3 with LoRA)")
    schedule: Literal["constant", "linear", "cosine"] = result_option("linear", FINETUNE, "decay ends at a tenth")
    warmup_steps: int | None = result_option(None, FINETUNE, "updates to reach the peak (5% of the run, at most 100)")
    weight_decay: float = result_option(0.01, FINETUNE, "on tensors of two or more dimensions")
    grad_clip: float = result_option(1.0, FINETUNE, "largest gradient norm; 0: no clipping")
    beta1: float = result_option(0.9, FINETUNE, "AdamW's decay of the gradient's mean", below=1)
    beta2: float = result_option(0.999, FINETUNE, "AdamW's decay of the gradient's square", below=1)
    eval_interval: int | None = option(None, FINETUNE, "updates between validations; 0: the ends only (10 a run)")
    patience: int | None = result_option(None, FINETUNE, "stop after this many validations with no new best", least=1)


@dataclass(frozen=True)
class RunOptions(Common):
    output_dir: str | None = option(None, PREPARE + FINETUNE + EXPORT, "where to write (in runs/ or finetune_data/)")
    log_interval: int = option(1, FINETUNE, "updates between lines of metrics.jsonl", least=1)
    save_interval: int = option(0, FINETUNE, "updates between checkpoints; 0: by the clock alone")
    keep_checkpoints: int = option(2, FINETUNE, "newest checkpoints to keep, beside the best", least=1)
    max_time: str | None = option(None, FINETUNE, "pause after this long: 90s, 45m, 2h or DD:HH:MM:SS")
    report_to: tuple[str, ...] = option((), FINETUNE, "wandb or mlflow: trackers that also get the figures")
    profile: bool = option(False, FINETUNE, "write a torch.profiler trace of three updates to the run's profile/")

    def __post_init__(self) -> None:
        super().__post_init__()
        sinks = tuple(one_of("report_to", name, ("wandb", "mlflow", "tensorboard", "none")) for name in self.report_to)
        object.__setattr__(self, "report_to", sinks)
        if self.max_time:
            seconds_in(self.max_time)


@dataclass(frozen=True)
class SamplingOptions(Common):
    prompt: str | None = option(None, SAMPLE, "what to answer (standard input)")
    input: str = option("", SAMPLE, "Alpaca's second field: the text that the prompt is about")
    prompts: str | None = option(None, SAMPLE, "a file of prompts, answered as JSON Lines")
    chat: bool = option(False, SAMPLE, "hold a conversation")
    temperature: float = option(0.0, SAMPLE, "0 is greedy")
    top_k: int = option(0, SAMPLE, "sample among this many likeliest tokens; 0: all")
    top_p: float = option(1.0, SAMPLE, "sample among the likeliest tokens that make up this share", 1e-6, 1 + 1e-9)
    repetition_penalty: float = option(1.0, SAMPLE, "above 1, discourages tokens already seen", least=1e-6)
    max_new_tokens: int = option(256, RUNS_A_MODEL, "longest answer", least=1)


@dataclass(frozen=True)
class ScoringOptions(SamplingOptions):
    metrics: tuple[str, ...] = option(("loss",), FINETUNE + SCORE, ", ".join(METRICS))
    candidates: tuple[str, ...] = option((), RUNS_A_MODEL, "a file of the allowed answers, one a line; or SET=FILE")
    shots: int = option(0, SCORE, "worked examples to put before each prompt")
    predictions: str | None = option(None, SCORE, "write every prediction to this JSON Lines file")
    baseline: str | None = option(None, SCORE, "a second model to score beside the first")

    def __post_init__(self) -> None:
        super().__post_init__()
        parts = [metric.rpartition("=") for metric in self.metrics]  # SET=METRIC is for that set alone
        metrics = tuple(set_name + equals + one_of("metrics", name, METRICS) for set_name, equals, name in parts)
        object.__setattr__(self, "metrics", metrics)


@dataclass(frozen=True)
class Options(ScoringOptions, RunOptions, RecipeOptions, DeviceOptions, DataOptions, LoraOptions):
    """All of them, for a command."""


FIELDS = {spec.name: spec for spec in fields(Options)}


def seconds_in(duration: str, name: str = "max_time") -> float:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", duration):
        return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
    if re.fullmatch(r"\d+(:\d+){2,3}", duration):
        return sum(
            int(part) * unit for part, unit in zip(duration.split(":")[::-1], (1, 60, 3600, 86400), strict=False)
        )
    raise UserError(f"{name} must look like 90s, 45m, 2h or DD:HH:MM:SS, not {duration!r}")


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
        return tuple(map(str, value if isinstance(value, list | tuple) else [value]))
    kind: Any = (get_args(spec.type) or [spec.type])[0]
    if kind is bool:
        return one_of(spec.name, value, ("true", "false", "1", "0")) in ("true", "1")
    return str(value) if kind is str else number(spec, kind, value)
