"""`doctor`: whether this machine can train, found with no network and no weights."""
