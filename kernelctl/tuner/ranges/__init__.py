"""This package tunes a range of one size. `job.py` leads, and predicts from a few timed sizes which config wins."""
