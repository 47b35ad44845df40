"""This package is the GEMM for weights of 2 to 8 bits, from GPTQ, AWQ and EXL2 checkpoints."""
