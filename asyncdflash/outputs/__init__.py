"""What a run leaves: its folder, checkpoints, metrics, figures, card and report."""
