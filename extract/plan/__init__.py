"""Samples to a plan: which shard each one goes into, and so how large the cache will be."""
