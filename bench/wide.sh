#!/usr/bin/env bash
# Times jobs that nothing was tuned on, beside one peer: bash bench/wide.sh DATA_FOLDER PEER [finetune.py's flags]
# The folder holds alpaca.parquet, gsm8k_train.jsonl and chats.json (ShareGPT conversations).
data=$1 peer=$2 flags=("${@:3}")
job() {
    echo "== $1"
    [[ "${flags[*]} $*" == *--dataset\ * ]] || set -- "$@" --dataset "$data/alpaca.parquet"
    python "$(dirname "$0")/train.py" --peers "$peer" --batch_size 8 "${flags[@]}" "${@:2}"
}
# Documents of at least 2,000 tokens, made of Alpaca's answers. They share no prefix.
python - "$data" <<'PYTHON'
import sys
import pandas as pd

answers = pd.read_parquet(f"{sys.argv[1]}/alpaca.parquet").output
documents = [" ".join(answers[start : start + 45]) for start in range(0, 9000, 45)]
pd.DataFrame({"text": documents}).to_parquet(f"{sys.argv[1]}/documents.parquet")
PYTHON
job "GSM8K" --dataset "$data/gsm8k_train.jsonl"
job "chats" --dataset "$data/chats.json"
job "long documents" --dataset "$data/documents.parquet" --init HuggingFaceTB/SmolLM2-135M --batch_size 1 --val_dataset sample
peer=trl+malloc,loop+malloc job "batch 1" --batch_size 1  # one example cannot be packed
job "batch 8"
job "padded" --layout padded
job "dropout" --dropout 0.1
job "gradient checkpointing" --gradient_checkpointing
job "LoRA" --use_peft
python "$(dirname "$0")/shapes.py" llama-3.2-1b "$data/llama"
job "LoRA on Llama-3.2-1B's shape" --use_peft --init "$data/llama" --context_length 1024
peer=loop+malloc  # the only one that bench/peers.py runs on several ranks
job "DDP" --ranks 2
job "FSDP" --ranks 2 --parallel fsdp
