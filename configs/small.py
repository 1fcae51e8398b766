"""The demo: GPT-2 on the bundled sample set, in a minute and a half on two cores."""

dataset = "sample"
batch_size = 12
num_epochs = 1
