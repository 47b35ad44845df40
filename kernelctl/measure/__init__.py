"""Inputs, verification and timing, on the GPU and in a worker process."""
