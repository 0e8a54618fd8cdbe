"""Evaluation of policies against each other: cross-play, win rules, ratings, best responses and confidence intervals.

This package computes results. `marl.reports` formats them.
"""
