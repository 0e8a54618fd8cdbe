"""Policies, critics, their networks, action distributions and exploration.

The attribute names of modules and buffers are keys in checkpoints and policy files, and `Policy.digest` depends on the
order in which they are assigned. Renaming or reordering them changes the file format.
"""
