"""This package is tuning as a function: it checks the options, and opens the GPUs, journal and compilers."""
