"""The run directory: its records, their migrations, its trial log and the Pareto front."""
