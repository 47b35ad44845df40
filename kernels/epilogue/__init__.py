"""Fused epilogues: elementwise expressions that a GEMM applies to its sums before it stores them."""
