"""This package fuses elementwise expressions into a GEMM, which applies them to its sums before it stores them."""
