"""Running models on frames: `Predictor`, the one inference loop, and the loaders of model files."""
