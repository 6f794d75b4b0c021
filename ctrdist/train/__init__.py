"""Tables and their sharding, optimizers, the step and metrics."""
