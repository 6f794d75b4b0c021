"""The sharded embedding tables: their plan, exchanges, kernels and decay."""
