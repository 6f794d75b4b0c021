"""Sharded training of click-through-rate models. `ctrdist.api` has a function for each command."""

__version__ = "0.1.0"
