"""Adapts PettingZoo and Gymnasium environments to the `Env` interface. Imported only when a task needs them."""
