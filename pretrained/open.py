"""`--init` and the options that change a model -> its weights, not read yet, and its tokenizer."""

from dataclasses import replace
from pathlib import Path

from config import Common, LoraOptions, ModelOptions
from model import GPTConfig
from pretrained.hub import model_folder
from pretrained.read import Weights, open_weights, random_weights, with_new_tokens, with_rope_scale
from pretrained.tokenizer import Tokenizer, load_tokenizer
from pretrained.tokenizer_files import TOKENIZER_FILES, fetch_small_files
from util import UserError, read_json


def adapter_of_run(run: str) -> str | None:
    """The adapter that a finished LoRA run's model/ was merged from, unless its base was random and is gone."""
    config_file = Path(run, "adapter", "adapter_config.json")
    if model_folder(Path(run)) != Path(run, "model") or not config_file.exists():
        return None
    return None if read_json(config_file).get("base_model_name_or_path") == "scratch" else str(config_file.parent)


def open_pretrained(init: str, options: ModelOptions) -> tuple[Weights, Tokenizer]:
    """Reads no weights yet, so that a mistake is found before any long work."""
    if init == "scratch":
        tokenizer = load_tokenizer(options.tokenizer or "gpt2", options.add_tokens)
        weights = random_weights(options, tokenizer.vocab_size)
    else:
        if options.n_layer or options.n_embd or options.block_size:
            raise UserError(
                f"n_layer, n_embd and block_size size a new model, and {init} has its own; use --init scratch"
            )
        wants_adapter = bool(options.quantize) or (isinstance(options, LoraOptions) and options.use_peft)
        weights = open_weights((wants_adapter and adapter_of_run(init)) or init, options)
        if options.n_head not in (None, weights.config.n_head):
            raise UserError(f"{init} has {weights.config.n_head} heads; drop --n_head")
        tokenizer = load_tokenizer(options.tokenizer or weights.tokenizer, options.add_tokens)
    if tokenizer.vocab_size - len(tokenizer.added_ids) > weights.config.vocab_size:
        raise UserError(
            f"{init} has {weights.config.vocab_size:,} tokens and the tokenizer has {tokenizer.vocab_size:,}; name the "
            "model's own with --tokenizer (a character-level nanoGPT model has none)"
        )
    if tokenizer.name != weights.tokenizer:  # the model's own tokenizer files would not be this tokenizer's
        kept = {name: content for name, content in weights.small_files.items() if name not in TOKENIZER_FILES}
        theirs = {
            name: content for name, content in fetch_small_files(tokenizer.name).items() if name in TOKENIZER_FILES
        }
        weights = replace(weights, small_files=kept | theirs)
    weights = with_new_tokens(weights, tokenizer.added_ids)
    if options.rope_scale:
        weights = with_rope_scale(weights, options.rope_scale)
    context_of(weights.config, options)  # refuses one that is too long
    return weights, tokenizer


def context_of(config: GPTConfig, options: Common) -> int:
    """The longest example or conversation, in tokens."""
    limit = config.block_size
    if (context := options.context_length or limit) > limit:
        raise UserError(
            f"context_length is {context} and the model has {limit} positions; lower it, or see --rope_scale"
        )
    return context
