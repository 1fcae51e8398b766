"""Writes a model of a well-known shape with random weights, for timing where the real ones cannot be had.

python bench/shapes.py llama-3.2-1b FOLDER [--tokenizer gpt2]
"""

import argparse

import torch
import transformers

LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def llama(layers: int, heads: int, key_heads: int, width: int, hidden: int, vocab: int, **more: object) -> object:
    return transformers.LlamaConfig(
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        hidden_size=width,
        intermediate_size=hidden,
        vocab_size=vocab,
        tie_word_embeddings=True,
        **more,
    )


SHAPES = {
    "gpt2": transformers.GPT2Config(),
    "smollm2-135m": llama(30, 9, 3, 576, 1536, 49152, max_position_embeddings=8192),
    "gemma-3-270m": transformers.Gemma3TextConfig(
        num_hidden_layers=18,
        num_attention_heads=4,
        num_key_value_heads=1,
        hidden_size=640,
        intermediate_size=2048,
        vocab_size=262144,
        sliding_window=512,
    ),
    "llama-3.2-1b": llama(16, 32, 8, 2048, 8192, 128256, max_position_embeddings=131072, rope_parameters=LLAMA3_ROPE),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder")
    parser.add_argument("--tokenizer", default="gpt2")
    args = parser.parse_args()
    tokenizer, config = transformers.AutoTokenizer.from_pretrained(args.tokenizer), SHAPES[args.shape]
    config.bos_token_id = config.eos_token_id = tokenizer.eos_token_id
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        dtype = torch.float32 if args.shape == "gpt2" else torch.bfloat16  # as the real files have it
        transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(args.folder)
    tokenizer.save_pretrained(args.folder)
