"""Raw files to packed batches: formats, encoder, shards and reading order."""
