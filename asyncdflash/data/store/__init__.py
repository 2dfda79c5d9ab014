"""This package tokenises the data once and keeps it on disk. Start at `tokenise.open_data`."""
