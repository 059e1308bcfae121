"""The cost model: the latency, memory and energy of a graph on a target, and the budget that limits them."""
