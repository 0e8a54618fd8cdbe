"""Renders episodes as videos, and the predictions of a world model as figures."""
