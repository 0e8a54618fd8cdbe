"""Detects changes to the Python state that a trace depends on."""
