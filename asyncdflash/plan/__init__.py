"""What is decided from the config and the hardware alone, before any weights are loaded."""
