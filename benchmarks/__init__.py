"""The measurements behind docs/benchmarks/. Each module has a dict `PARTS` of the functions that `__main__` runs."""
