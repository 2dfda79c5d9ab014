"""Benchmarks; docs/evidence.md has their commands and figures."""
