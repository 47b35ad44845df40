# Casts of DeepSeek-V3's activations, and of one of its weights.
- {kernel: quantize_fp8, block_rows: 1, m: [16, 128, 2048], k: [2048, 7168]}
- {kernel: quantize_fp8, block_rows: 128, m: 2112, k: 7168}
