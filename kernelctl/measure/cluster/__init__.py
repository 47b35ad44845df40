"""This package measures on the GPUs of a Dask cluster."""
