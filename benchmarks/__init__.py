"""Benchmarks; docs/speed.md has their commands and figures."""
