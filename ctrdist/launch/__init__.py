"""How a run starts and restarts, here and on Ray."""
