"""Decoding with a target: batched for `generate`, speculative for `eval`."""
