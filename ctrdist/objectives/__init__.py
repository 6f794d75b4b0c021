"""What a task predicts: its labels, its loss, its scores and its metrics."""
