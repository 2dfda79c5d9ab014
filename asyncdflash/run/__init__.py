"""What a run keeps in its folder: checkpoints, metrics, figures and the model card."""
