"""SmolLM2-135M-Instruct, tuned in full with its own chat template. Name your conversations with --dataset."""

init = "HuggingFaceTB/SmolLM2-135M-Instruct"
template = "chat"
context_length = 2048
