# The linear layers of DeepSeek-V3, at decode and prefill sizes.
- {kernel: gemm_fp8, m: &m [16, 64, 128, 4096], n: [2112, 4096], k: 7168}
- {kernel: gemm_fp8, m: *m, n: 24576, k: 1536}
- {kernel: gemm_fp8, m: *m, n: 32768, k: 512}
- {kernel: gemm_fp8, m: *m, n: 7168, k: [16384, 2048]}
