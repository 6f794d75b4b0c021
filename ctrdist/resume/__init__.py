"""What a run must share with its own checkpoints, or with the run that it starts from."""
