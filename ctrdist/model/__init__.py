"""Layers and heads: tensors in, logits out."""
