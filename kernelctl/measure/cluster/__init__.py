"""Measuring on the GPUs of a Dask cluster."""
