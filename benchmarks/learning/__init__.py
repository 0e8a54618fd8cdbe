"""Learning runs with default hyperparameters."""
