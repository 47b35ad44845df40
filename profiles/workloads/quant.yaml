# The linear layers of Llama 3 8B with symmetric 4-bit weights in groups of 128, from decode to a short prefill.
- {kernel: gemm_quant, m: [1, 16, 64, 256], n: [6144, 4096, 28672], k: 4096}
- {kernel: gemm_quant, m: [1, 16, 64, 256], n: 4096, k: 14336}
