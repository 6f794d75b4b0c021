"""Reads prepared shards in the order of training, as batches."""
