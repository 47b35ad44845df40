"""This package is the GEMM of int8 or FP8 operands with a scale for each row."""
