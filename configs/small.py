"""The demo: GPT-2 on the bundled sample set, in about two minutes on two cores."""

dataset = "sample"
batch_size = 12
num_epochs = 1
