#!/usr/bin/env bash
# Times jobs that nothing was tuned on, beside one peer: bash bench/wide.sh DATA_FOLDER PEER [finetune.py's flags]
# The folder holds alpaca.parquet and gsm8k_train.jsonl. ONLY=PATTERN runs just the jobs whose names match.
data=$1 peer=$2 flags=("${@:3}") bench=$(dirname "$0") made=$(mktemp -d)
trap 'rm -rf "$made"' EXIT
job() {
    [[ $1 =~ ${ONLY:-.} ]] || return 0
    echo "== $1"
    [[ "${flags[*]} $*" == *--dataset\ * ]] || set -- "$@" --dataset "$data/alpaca.parquet"
    [[ -z $shape ]] || python "$bench/shapes.py" "$shape" "$made/$shape"
    python "$bench/train.py" --peers "$peer" --batch_size 8 "${flags[@]}" "${@:2}" ${shape:+--init "$made/$shape"}
}
# From Alpaca's text: documents of 2,000 tokens or more, chats of eight turns, and a system prompt of 500 tokens.
python - "$data" "$made" <<'PYTHON'
import sys
import pandas as pd

rows, made = pd.read_parquet(f"{sys.argv[1]}/alpaca.parquet")[:9000], sys.argv[2]
documents = [" ".join(rows.output[start : start + 45]) for start in range(0, 9000, 45)]
pd.DataFrame({"text": documents}).to_parquet(f"{made}/documents.parquet")
exchanges = [{"human": ask, "assistant": answer} for ask, answer in zip(rows.instruction, rows.output)]
chats = [exchanges[start : start + 8] for start in range(0, 1600, 8)]
pd.DataFrame({"conversation": chats}).to_parquet(f"{made}/chats.parquet")
rows[:200].assign(system=" ".join(documents[0].split()[:400])).to_parquet(f"{made}/system.parquet")
PYTHON
job "GSM8K" --dataset "$data/gsm8k_train.jsonl"
job "long chats" --dataset "$made/chats.parquet" --batch_size 2
job "long system prompt" --dataset "$made/system.parquet" --batch_size 4
job "long documents" --dataset "$made/documents.parquet" --init HuggingFaceTB/SmolLM2-135M --batch_size 1 --val_dataset sample
# One example cannot be packed, so the loop is the quickest peer. Nor would `auto` take int8 for it.
peer=loop+malloc job "batch 1" --batch_size 1 --int8 false --max_steps 12
job "padded" --layout padded
job "dropout" --dropout 0.1
job "gradient checkpointing" --gradient_checkpointing
shape=gemma-3-270m job "Gemma 3 270M's shape" --context_length 1024
shape=llama-3.2-1b job "LoRA on Llama-3.2-1B's shape" --use_peft --context_length 1024 --max_steps 3
peer=loop+malloc job "float16" --dtype float16 --batch_size 1 --max_steps 2 --warm_up 1 --int8 false --compile false
peer=loop+malloc  # the only one that bench/peers.py runs on several ranks
job "DDP" --ranks 2 --batch_size 16 --max_steps 3
job "FSDP" --ranks 2 --batch_size 16 --max_steps 3 --parallel fsdp --int8 false
