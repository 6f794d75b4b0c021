"""Scores for raw rows, with neither Ray nor TorchRec."""
