"""Architectures, search spaces, and the graph of operators that an architecture is lowered to."""
