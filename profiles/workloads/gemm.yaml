# The linear layers of Llama 3 8B (QKV, output, gate and up, down), from decode to prefill, and one large square.
- {kernel: gemm, m: [1, 16, 128, 1024, 4096], n: [6144, 4096, 28672], k: 4096}
- {kernel: gemm, m: [1, 16, 128, 1024, 4096], n: 4096, k: 14336}
- {kernel: gemm, m: 8192, n: 8192, k: 8192}
