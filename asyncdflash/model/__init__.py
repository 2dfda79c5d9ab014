"""The drafter, its attention and loss, and the frozen target. Synchronous and pure."""
