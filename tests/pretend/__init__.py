"""Pretend H100s, on which the CUDA build of torch runs with no GPU. See docs/architecture.md."""
