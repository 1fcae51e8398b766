"""What to make of the options of TRL, transformers, QEfficient, NeMo, LLaMA-Factory and nanoGPT."""

import difflib

from config import FIELDS

# Our option, and the names that mean the same. These are accepted.
SAME = {
    "init": "model model_name model_name_or_path pretrained_model_name_or_path base_model",
    "tokenizer": "tokenizer_name tokenizer_name_or_path",
    "dataset": "data data_path train_file",
    "val_dataset": "eval_dataset validation_file",
    "test_dataset": "test_file",
    "dataset_config": "custom_dataset_config",
    "context_length": "max_seq_length max_seq_len max_length model_max_length cutoff_len encoder_seq_length",
    "system": "system_prompt default_system",
    "output_dir": "out_dir export_dir",
    "batch_size": "global_batch_size",
    "num_epochs": "epochs num_train_epochs max_epochs",
    "max_steps": "max_train_step max_train_steps max_iters",
    "learning_rate": "lr",
    "warmup_steps": "warmup_iters",
    "grad_clip": "max_grad_norm gradient_clip_val",
    "beta1": "adam_beta1",
    "beta2": "adam_beta2",
    "dropout": "hidden_dropout",
    "patience": "early_stopping_patience early_stopping_steps",
    "eval_interval": "eval_steps val_check_interval",
    "save_interval": "save_steps intermediate_step_save",
    "log_interval": "logging_steps log_every_n_steps",
    "keep_checkpoints": "save_total_limit",
    "use_peft": "use_lora",
    "lora_rank": "lora_r adapter_dim",
    "lora_targets": "lora_target lora_target_modules target_modules",
    "lora_dropout": "adapter_dropout",
    "dtype": "torch_dtype",
    "compile": "torch_compile",
    "profile": "use_profiler",
    "tensor_parallel": "tensor_model_parallel_size tensor_parallel_size tp_size",
    "pipeline_parallel": "pipeline_model_parallel_size pipeline_parallel_size pp_size num_pp_stages",
    "max_new_tokens": "max_tokens",
}

# What to do instead, and the names that get that advice. These are refused, since their meaning is not quite ours.
INSTEAD = {
    "give the config file without a flag, as in finetune.py job.yaml": "config config_file",
    "a run resumes by itself: give its folder as --output_dir": "resume resume_from_checkpoint resume_if_exists",
    "a run is never overwritten: delete its folder, or choose another --output_dir": "overwrite_output_dir",
    "give the model, adapter or checkpoint to start from as --init": (
        "from_peft_checkpoint adapter_name_or_path restore_from_path init_from"
    ),
    "write --init NAME@REVISION": "model_revision revision",
    "use --dataset with a path, or with hf://datasets/OWNER/NAME": "dataset_name dataset_dir dataset_train_split",
    "name the columns with --columns, as in instruction=Q,output=A or text=T": "dataset_text_field",
    "use --template with chat or a Jinja file": "chat_template chat_template_path prompt_template",
    "use --val_size, which counts examples; 0 turns validation off": (
        "run_validation do_eval max_eval_step max_eval_samples limit_val_batches eval_iters val_set_size"
    ),
    "use --test_dataset, or score.py": "do_predict predict_with_generate",
    "shorten the run with --max_steps": "max_samples max_train_samples",
    "only answers are trained, unless you pass --train_on_prompt": (
        "completion_only_loss assistant_only_loss answer_only_loss train_on_inputs"
    ),
    "use --batch_size, which counts the examples of one update over all ranks": (
        "train_batch_size per_device_train_batch_size"
    ),
    "passes are sized to fit in memory; --micro_batch_tokens sets their size": (
        "micro_batch_size val_batch_size eval_batch_size per_device_eval_batch_size auto_find_batch_size"
    ),
    "use --schedule constant, linear or cosine; the last two end at a tenth of the peak": (
        "lr_scheduler_type lr_scheduler lr_scheduler_kwargs gamma min_lr decay_lr lr_decay_iters"
    ),
    "use --warmup_steps, which is 5% of the run by default, and at most 100": "warmup_ratio",
    "the optimizer is AdamW, with an epsilon of 1e-8; see --beta1, --beta2 and --weight_decay": (
        "optim optimizer adam_epsilon"
    ),
    "use --eval_interval, which counts updates": "eval_strategy evaluation_strategy eval_on_start",
    "use --save_interval, which counts updates": "save_strategy save_only_model",
    "use --log_interval, which counts updates": "logging_strategy logging_first_step",
    "use --patience, which stops when the validation loss no longer falls and keeps the best model": (
        "convergence_counter convergence_loss load_best_model_at_end metric_for_best_model greater_is_better"
    ),
    "use --dtype bfloat16": "bf16 pure_bf16 bf16_full_eval",
    "use --dtype float16, which also scales the loss": "fp16 grad_scaler use_fp16",
    "use --dtype float32, bfloat16 or float16": "use_autocast precision mixed_precision tf32",
    "use --device, and torchrun --nproc-per-node for several devices": (
        "use_cpu no_cuda device_map devices num_nodes local_rank ddp_backend"
    ),
    "use --parallel fsdp under torchrun": "fsdp fsdp_config enable_fsdp deepspeed",
    "use --pipeline_parallel N under torchrun": "enable_pp",
    "use --gradient_checkpointing, or --checkpoint_every N for every Nth block": (
        "gradient_checkpointing_kwargs activations_checkpoint_granularity activations_checkpoint_method "
        "activations_checkpoint_num_layers"
    ),
    "use --use_peft for LoRA, the only kind of adapter, and leave it out to train every weight": (
        "peft peft_method peft_scheme finetuning_type use_dora use_rslora lora_task_type"
    ),
    "use --lora_rank, --lora_alpha, --lora_targets and --lora_dropout": "peft_config_file peft_config",
    "use --quantize nf4, with --use_peft to train": (
        "load_in_4bit load_in_8bit quantization quantization_bit quantization_method bnb_4bit_quant_type "
        "use_bnb_nested_quant"
    ),
    "use --add_tokens, which also grows and trains the embeddings": "add_special_tokens resize_vocab",
    "use --rope_scale with a factor": "rope_scaling",
    "use --seed": "data_seed",
    "use --timeout, as in 30m": "ddp_timeout",
    "use --temperature: 0 is greedy, and above 0 samples": "do_sample num_beams",
    "use --report_to wandb": "use_wandb wandb_log wandb_project create_wandb_logger",
    "every run writes its model, metrics.jsonl, loss.png and tensorboard/ to --output_dir": (
        "save_model save_metrics save_safetensors plot_loss dump_logs logging_dir run_name"
    ),
    "upload the run's model/ folder with hf upload": "push_to_hub hub_model_id hub_token",
    "leave it out: batches are packed without padding where the device allows; see --layout": (
        "packing neat_packing padding_free batching_strategy group_by_length enable_sorting_for_ddp"
    ),
    "leave it out: kernels are chosen for the device, and --fast false turns them off": (
        "attn_implementation flash_attn use_flash_attention use_liger_kernel enable_liger_kernel use_unsloth "
        "opByOpVerifier"
    ),
    "leave it out: data is prepared on all cores, and again whenever its file changes": (
        "num_workers num_workers_dataloader dataloader_num_workers dataset_num_proc preprocessing_num_workers "
        "overwrite_cache remove_unused_columns"
    ),
    "leave it out: nanoSFT does supervised fine-tuning alone, and trains a classifier to write its labels": (
        "stage do_train task_mode task_type"
    ),
    "leave it out: a model's own code is never run": "trust_remote_code",
    "leave it out: there is one level of output, and notices go to stderr": "log_level disable_tqdm",
}

SYNONYMS = {name: ours for ours, names in SAME.items() for name in names.split()}
ADVICE = {name: advice for advice, names in INSTEAD.items() for name in names.split()}


def our_name(name: str) -> str:
    name = name.replace("-", "_")
    return SYNONYMS.get(name, name)


def advice_for(unknown: str, command: str) -> str:
    """A guess is made only at a slip of the keyboard."""
    if unknown in ADVICE:
        return ADVICE[unknown]
    own = {name for name, spec in FIELDS.items() if command in spec.metadata["commands"]}
    spellings = [name for name in (*FIELDS, *SYNONYMS) if our_name(name) in own]
    nearest = difflib.get_close_matches(unknown.lower(), spellings, n=1, cutoff=0.85)
    return f"did you mean {our_name(nearest[0])}?" if nearest else "see --help"
