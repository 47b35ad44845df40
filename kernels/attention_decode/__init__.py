"""This package is attention from each request's newest tokens to its KV cache."""
