"""Threads and async: workers, the orchestrator, placement and monitoring."""
