"""A Graph as a torch module, float or quantised, with pretrained weights, weight inheritance and pruning."""
