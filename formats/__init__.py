"""Other people's files: examples, tokenizers, templates and weights."""
