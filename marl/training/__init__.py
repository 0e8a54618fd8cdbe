"""Training loops, evaluation, opponents and run directories."""
