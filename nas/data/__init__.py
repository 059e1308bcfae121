"""Labelled frames: readers, splits, leakage checks, sampling, image and video I/O, the cache and the simulator."""
