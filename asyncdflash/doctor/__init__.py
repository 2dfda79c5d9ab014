"""The `doctor` command's checks of whether this machine can train, with no network or weights."""
