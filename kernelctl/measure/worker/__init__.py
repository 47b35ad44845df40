"""This package runs in the child process that owns the GPU: it makes inputs, verifies and times."""
