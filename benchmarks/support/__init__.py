"""Data, baselines and helpers that the benchmarks share."""
