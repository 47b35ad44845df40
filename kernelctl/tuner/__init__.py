"""This package finds the best configs. `tuner.py` runs a job for each problem or range, and writes the tables."""
