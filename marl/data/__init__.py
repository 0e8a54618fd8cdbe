"""Stored experience: the replay buffer, the rollout buffer, their samplers, and offline datasets."""
