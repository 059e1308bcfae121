"""The architecture search: its stages, its Optuna study and its workers."""
