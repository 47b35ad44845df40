# The two preset epilogues, from a decode size to the short K of a vision transformer.
- {kernel: gemm, epilogue: &both [bias_gelu, silu_mul_add], m: 128, n: 4096, k: 4096}
- {kernel: gemm, epilogue: *both, m: 4096, n: 4096, k: 1024}
- {kernel: gemm, epilogue: *both, m: 4096, n: 14336, k: 4096}
- {kernel: gemm, epilogue: *both, m: 16384, n: 3072, k: 768}
