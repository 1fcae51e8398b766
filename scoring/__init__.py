"""What score.py and validation measure, beyond the loss."""
