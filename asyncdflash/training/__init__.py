"""The stages of a run, from checking its folder to taking its steps."""
