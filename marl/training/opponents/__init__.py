"""Opponents other than the current learners: snapshot pools, random opponents and baselines."""
