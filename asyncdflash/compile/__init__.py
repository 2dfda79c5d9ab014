"""Everything about torch.compile: regions, the seal, the cache key and the flag patch."""
