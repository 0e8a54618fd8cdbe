"""Tasks and vectorised environments: the `Env` interface, and its VMAS, PettingZoo and Gymnasium implementations."""
