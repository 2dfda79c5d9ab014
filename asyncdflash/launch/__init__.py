"""Training in several processes on one machine, which to the user remain one command."""
