"""This package tunes several ranges at once. `job.py` times configs at sampled problems, and fits a selector."""
