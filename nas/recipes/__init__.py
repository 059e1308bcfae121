"""`nas train` and `nas paper`: training one fixed network, from a recipe or from an export."""
