"""This package is the grouped GEMM, for mixtures of experts."""
