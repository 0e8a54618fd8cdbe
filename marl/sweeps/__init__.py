"""Sweeps: trains every run of a study, in local processes, in shards or on Ray."""
