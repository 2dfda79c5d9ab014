"""The drafter: its backbone, its loss, its folder, and a file for each kind."""
