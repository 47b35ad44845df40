# The gated first layer of an MLP, whose N is twice its intermediate size: Llama 3 8B's, and Qwen2.5-VL's vision encoder's.
- {kernel: gemm, epilogue: gated_silu, m: [16, 128, 4096], n: 28672, k: 4096}
- {kernel: gemm, epilogue: gated_silu_bias, m: 4096, n: 6840, k: 1280}
