"""Llama-3.2-1B with LoRA. The model is gated: accept its terms on the hub and run `hf auth login` first."""

init = "meta-llama/Llama-3.2-1B"
use_peft = True
context_length = 2048
