"""Raw rows become an encoder and encoded shards."""
