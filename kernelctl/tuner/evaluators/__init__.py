"""This package gives each config a time at a case: `measuring.py` on a GPU, and `estimating.py` by arithmetic."""
