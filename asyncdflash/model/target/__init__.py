"""The target is the frozen model that a drafter speeds up. This package loads and runs it."""
