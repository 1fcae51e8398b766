"""Trains with a peer on the tokens, batches and recipe of a nanoSFT run. bench/train.py calls it.

python bench/peers.py trl+packing+compile JOB.json OUTPUT_FOLDER

A peer is `loop`, `trl` or `unsloth`, with any of +packing or +padding_free, +compile, +liger and +malloc (the
allocator settings that nanoSFT uses on a CPU). Only `loop` runs on several ranks, and `loop+plain` runs it on
model.py's GPT, where transformers is not installed. If the run had --quantize, the peer's base is 4-bit too (QLoRA).
It writes marks.json: the time at which some of its updates were done.
"""

import inspect
import json
import os
import sys
import time
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from typing import Any

import torch
import torch.nn.functional as F

PEER, *SETTINGS = sys.argv[1].split("+")
JOB, OUTPUT = json.loads(Path(sys.argv[2]).read_text()), Path(sys.argv[3])
DEVICE = JOB["device"].partition(":")[0]
DTYPE = getattr(torch, JOB["dtype"])
RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
if DEVICE == "cuda":
    torch.cuda.set_device(RANK)

if PEER == "unsloth":
    from torch.nn.attention import varlen

    if "enable_gqa" not in inspect.signature(attend := varlen.varlen_attn).parameters:
        # Unsloth takes its fast attention only if it sees this argument. Older kernels group heads without being told.
        def with_gqa(*tensors: Any, scale: Any = None, window_size: Any = (-1, -1), enable_gqa: bool = False) -> Any:
            return attend(*tensors, scale=scale, window_size=window_size)

        varlen.varlen_attn, os.environ["UNSLOTH_LEAN_VARLEN"] = with_gqa, "0"
    import unsloth

import pyarrow as pa  # noqa: E402

if "plain" not in SETTINGS:
    import transformers

marks: dict[int, float] = {}


def mark(step: int, last: int) -> None:
    """Waits for the device at three updates only, so that timing costs the peer nothing."""
    if step in (1, JOB["warm_up"], last):
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        marks[step] = time.time()


def load_model(attention: str) -> Any:
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop"), JOB["dropout"]) | {"attn_pdrop": 0.0}
    is_gpt2 = transformers.AutoConfig.from_pretrained(JOB["init"]).model_type == "gpt2"
    in_4_bits = JOB["quantize"] and transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=JOB["quantize"], bnb_4bit_compute_dtype=DTYPE
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        JOB["init"],
        dtype=DTYPE if JOB["use_peft"] else torch.float32,
        attn_implementation=attention,
        use_cache=False,
        **{"quantization_config": in_4_bits, "device_map": DEVICE} if in_4_bits else {},
        **dropout | {"activation_function": "gelu_pytorch_tanh"} if is_gpt2 else {},  # the same GELU, as one kernel
    ).to(DEVICE)
    if "compile" in SETTINGS:
        for block in model.transformer.h if is_gpt2 else model.model.layers:
            block.compile(dynamic=True)
    return model


def load_plain_gpt() -> Any:
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from config import Options
    from device import DataParallel, Device
    from pretrained.build import build_model
    from pretrained.read import open_weights

    options = Options(device=JOB["device"], dtype="float32")
    return build_model(open_weights(JOB["init"], options), DataParallel(Device(options)), options, train=True)


def lora_config() -> Any:
    import peft

    return peft.LoraConfig(
        r=JOB["lora_rank"], lora_alpha=JOB["lora_alpha"], target_modules="all-linear", task_type="CAUSAL_LM"
    )


def spread_over_ranks(model: Any) -> Any:
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    if JOB["parallel"] == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    for block in [module for module in model.modules() if type(module).__name__ in model._no_split_modules]:
        fully_shard(block)
    return fully_shard(model)


def usual_loop(train: pa.Table, val: pa.Table) -> tuple[int, float]:
    """Pads each batch to its longest example and takes all logits."""
    model = load_plain_gpt() if "plain" in SETTINGS else load_model("sdpa")
    if JOB["use_peft"]:
        import peft

        model = peft.get_peft_model(model, lora_config())
    if JOB["gradient_checkpointing"]:
        model.gradient_checkpointing_enable()
    plain = model
    if RANKS > 1:
        model = spread_over_ranks(model)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, JOB["learning_rate"], fused=True)
    scaler = torch.amp.GradScaler(DEVICE, enabled=torch.float16 == DTYPE)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans afresh for each new length

    def summed_loss(rows: pa.Table) -> tuple[torch.Tensor, int]:
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows[name].to_pylist()], True, filler)
            for name, filler in (("input_ids", 0), ("labels", -100))
        )
        with torch.autocast(DEVICE, DTYPE, enabled=torch.float32 != DTYPE):
            logits = model(ids[:, :-1].to(DEVICE))[0]
            loss = F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten().to(DEVICE), reduction="sum")
        return loss, int((labels[:, 1:] != -100).sum())

    @torch.no_grad()
    def validate() -> float:
        model.eval()
        sums = [summed_loss(val.slice(start, JOB["batch_size"])) for start in range(0, len(val), JOB["batch_size"])]
        model.train()
        return float(sum(loss for loss, _ in sums)) / sum(count for _, count in sums)

    val_loss, steps = validate(), JOB["max_steps"]
    for step in range(1, steps + 1):
        share = JOB["batch_size"] // RANKS
        loss, count = summed_loss(train.slice((step - 1) * JOB["batch_size"] + RANK * share, share))
        scaler.scale(loss / count).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(trained, JOB["grad_clip"])
        optimizer.param_groups[0]["lr"] = JOB["rates"][step - 1]
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        mark(step, steps)
        if step == steps or (JOB["eval_interval"] and step % JOB["eval_interval"] == 0):
            val_loss = validate()
    if JOB["parallel"] == "ddp" and RANK == 0:
        torch.save(plain.state_dict(), OUTPUT / "model.pth")
    return steps, val_loss


def flash_attention(module: Any, q: Any, k: Any, v: Any, mask: Any, **context: Any) -> Any:
    """Padding-free attention on the FlashAttention kernel that torch ships, so that flash-attn need not be built."""
    from torch.nn.attention.varlen import varlen_attn

    q, k, v = (x[0].transpose(0, 1).to(DTYPE) for x in (q, k, v))
    starts = context["cu_seq_lens_q"].int()
    return varlen_attn(q, k, v, starts, starts, JOB["longest"], JOB["longest"], window_size=(-1, 0))[None], None


def sft_trainer(train: pa.Table, val: pa.Table) -> tuple[int, float]:
    import datasets
    import trl

    tokenizer, more = transformers.AutoTokenizer.from_pretrained(JOB["init"]), {}
    tokenizer.pad_token = tokenizer.eos_token
    if PEER == "unsloth":
        how = {"load_in_4bit": bool(JOB["quantize"]), "full_finetuning": not JOB["use_peft"]}
        how["use_gradient_checkpointing"] = False
        model, tokenizer = unsloth.FastLanguageModel.from_pretrained(JOB["init"], JOB["longest"], DTYPE, **how)
        if JOB["use_peft"]:
            how = {"r": JOB["lora_rank"], "lora_alpha": JOB["lora_alpha"], "use_gradient_checkpointing": False}
            model = unsloth.FastLanguageModel.get_peft_model(model, **how)
    else:
        transformers.AttentionInterface.register("varlen", flash_attention)
        model = load_model("varlen" if "padding_free" in SETTINGS else "sdpa")
        more = {"peft_config": lora_config()} if JOB["use_peft"] else {}
    rows, length = JOB["batch_size"], None
    if "packing" in SETTINGS:  # as many full rows as hold a batch of examples
        length = max(1024, JOB["longest"])
        rows = max(1, round(rows * JOB["mean_length"] / length))

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            mark(state.global_step, state.max_steps)

    arguments = trl.SFTConfig(
        output_dir=str(OUTPUT),
        per_device_train_batch_size=rows,
        per_device_eval_batch_size=rows,
        gradient_accumulation_steps=1,
        num_train_epochs=1,
        train_sampling_strategy="random" if "packing" in SETTINGS else "sequential",
        packing="packing" in SETTINGS,
        padding_free="padding_free" in SETTINGS,
        max_length=length,
        learning_rate=JOB["learning_rate"],
        warmup_steps=JOB["warmup_steps"],
        weight_decay=JOB["weight_decay"],
        optim="adamw_torch_fused",
        bf16=torch.bfloat16 == DTYPE,
        fp16=torch.float16 == DTYPE,
        use_cpu=DEVICE == "cpu",
        gradient_checkpointing=JOB["gradient_checkpointing"],
        use_liger_kernel="liger" in SETTINGS,
        dataloader_num_workers=2 if DEVICE == "cuda" else 0,
        eval_strategy="steps" if JOB["eval_interval"] else "no",
        eval_steps=JOB["eval_interval"] or None,
        logging_strategy="no",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    sets = {"train_dataset": datasets.Dataset(train), "eval_dataset": datasets.Dataset(val)}
    trainer = trl.SFTTrainer(model, arguments, processing_class=tokenizer, callbacks=[Clock()], **sets, **more)
    trainer.evaluate()
    trainer.train()
    val_loss = trainer.evaluate()["eval_loss"]
    trainer.save_model(str(OUTPUT / "model"))
    return trainer.state.global_step, val_loss


tables = [pa.ipc.open_file(JOB[name]).read_all() for name in ("train_file", "val_file")]
steps, val_loss = (usual_loop if PEER == "loop" else sft_trainer)(*tables)
result = {"marks": marks, "examples_an_update": len(tables[0]) / steps, "val_loss": val_loss}
result["peak"] = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else 1024 * getrusage(RUSAGE_SELF).ru_maxrss
if RANK == 0:
    (OUTPUT / "marks.json").write_text(json.dumps(result))
