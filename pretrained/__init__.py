"""A model's files, in and out: the hub, tokenizer, template, weights and adapters."""
