# Every M of Llama 3 8B's linear layers, in bf16 and with symmetric 4-bit weights in groups of 128. QKV, and gate and up,
# are there both merged and apart. The head sees only each request's last token.
- {kernel: gemm, m: &m 1..8192, n: [6144, 4096, 1024, 28672, 14336], k: 4096}
- {kernel: gemm, m: *m, n: 4096, k: 14336}
- {kernel: gemm, m: 1..256, n: 128256, k: 4096}
- {kernel: gemm_quant, m: *m, n: [6144, 4096, 28672], k: 4096}
- {kernel: gemm_quant, m: *m, n: 4096, k: 14336}
