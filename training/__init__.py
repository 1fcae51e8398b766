"""What surrounds the loop in finetune.py: setting a run up, watching it and stopping it."""
