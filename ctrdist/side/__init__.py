"""Side tables and built histories, as runs and bundles hold them: rows by key and time."""
