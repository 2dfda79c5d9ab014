"""What every other folder builds on: errors, files, processes and progress. It needs no torch."""
