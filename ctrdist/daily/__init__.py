"""A chain of updates: each one's job, what it hands to the next, and the checks of its day."""
