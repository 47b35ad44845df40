"""This package is the block-scaled FP8 GEMM."""
