"""This package is the dense GEMM, D = A * B^T, in bf16, fp16, tf32 and fp32."""
