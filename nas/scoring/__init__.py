"""Scores, thresholds, baselines and intervals, from a network's outputs."""
