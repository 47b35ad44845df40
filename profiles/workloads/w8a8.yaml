# The linear layers of Llama 3 8B in int8 and FP8, scaled per token and per channel, from decode to prefill.
- {kernel: gemm_w8a8, q_dtype: [i8, e4m3], m: [1, 16, 128, 4096], n: [6144, 4096, 28672], k: 4096}
- {kernel: gemm_w8a8, q_dtype: [i8, e4m3], m: [1, 16, 128, 4096], n: 4096, k: 14336}
