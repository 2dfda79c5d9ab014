"""This package decodes with a target: in batches for `generate`, and speculatively for `eval`."""
