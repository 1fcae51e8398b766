"""The full job, GPT-2 124M on all of Alpaca. These are also the defaults."""

init = "gpt2"
dataset = "alpaca"
batch_size = 64
num_epochs = 2
