"""VMAS scenarios with scripted policies. They import nothing from marl, so they also run in plain VMAS.

Checkpoints store a scenario's state by attribute path. The names of instance attributes and of entities are therefore
part of the checkpoint format, and the names of methods, constants and locals are not.
"""
