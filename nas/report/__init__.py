"""Presentation of stored results: the HTML pages, the plots, the terminal summary and the model card."""
