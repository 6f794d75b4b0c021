"""Saving, finding and loading sharded checkpoints."""
