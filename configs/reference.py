"""The classic recipe, to compare others with."""

batch_size = 64
learning_rate = 1e-5
schedule = "constant"
warmup_steps = 0
num_epochs = 2
eval_interval = 50
