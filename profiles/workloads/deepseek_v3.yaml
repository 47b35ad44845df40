# Every M of DeepSeek-V3's linear layers: the attention's, the shared expert's, the dense MLP's, and the router in bf16.
- {kernel: gemm_fp8, m: &m 1..8192, n: [2112, 4096, 36864], k: 7168}
- {kernel: gemm_fp8, m: *m, n: 24576, k: 1536}
- {kernel: gemm_fp8, m: *m, n: 32768, k: 512}
- {kernel: gemm_fp8, m: *m, n: 7168, k: [16384, 2048, 18432]}
- {kernel: gemm, m: *m, n: 256, k: 7168}
# The 32 routed experts of one GPU in eight, by the rows that each has on average: masked to decode, contiguous to prefill.
- {kernel: gemm_grouped, layout: masked, groups: 32, m: &decode [4, 8, 32, 64, 128], n: 4096, k: 7168}
- {kernel: gemm_grouped, layout: masked, groups: 32, m: *decode, n: 7168, k: 2048}
- {kernel: gemm_grouped, layout: contiguous, groups: 32, m: &prefill [256, 512], n: 4096, k: 7168}
- {kernel: gemm_grouped, layout: contiguous, groups: 32, m: *prefill, n: 7168, k: 2048}
