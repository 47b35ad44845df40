# Shapes that played no part in writing device code or fitting the cost model: Qwen2.5 7B and Llama 3 70B layers at odd M.
# An M that leads to a change in a manifest is replaced by a random odd one from the same doubling.
- {kernel: gemm, m: [5, 47, 453, 1885], n: 4608, k: 3584}
- {kernel: gemm, m: [23, 139, 655], n: 3584, k: 18944}
- {kernel: gemm, m: [3, 127, 927, 3291], n: 10240, k: 8192}
- {kernel: gemm, epilogue: &both [bias_gelu, silu_mul_add], m: [37, 2001], n: 18944, k: 3584}
- {kernel: gemm, epilogue: *both, m: 439, n: 8192, k: 8192}
- {kernel: gemm_fp8, m: [7, 99, 1999], n: 4608, k: 3584}
- {kernel: gemm_fp8, m: [27, 411], n: 3584, k: 18944}
- {kernel: gemm_fp8, m: [13, 155, 3001], n: 8192, k: 8192}
- {kernel: gemm_quant, m: [3, 29, 171], n: 4608, k: 3584}
- {kernel: gemm_quant, m: [7, 53], n: 3584, k: 18944}
- {kernel: gemm_quant, m: [5, 23, 201], n: 10240, k: 8192}
# Their attention, at uneven lengths: `max_pages` is four times what the mean needs, and `pages` is what the draw uses.
- {kernel: attention_decode, batch: 3, length: 9001, heads: 28, kv_heads: 4, kv: bf16, max_pages: 564, pages: 423}
- {kernel: attention_decode, batch: 13, length: 2777, heads: 28, kv_heads: 4, kv: fp8, max_pages: 176, pages: 570}
- {kernel: attention_decode, batch: 47, length: 1531, heads: 28, kv_heads: 4, kv: bf16, max_pages: 96, pages: 1148}
- {kernel: attention_decode, batch: 101, length: 613, heads: 28, kv_heads: 4, kv: fp8, max_pages: 40, pages: 1012}
- {kernel: attention_decode, batch: 3, length: 5003, heads: 64, kv_heads: 8, kv: fp8, max_pages: 316, pages: 236}
- {kernel: attention_decode, batch: 13, length: 3331, heads: 64, kv_heads: 8, kv: bf16, max_pages: 212, pages: 682}
- {kernel: attention_decode, batch: 29, length: 2203, heads: 64, kv_heads: 8, kv: bf16, max_pages: 140, pages: 1012}
- {kernel: attention_decode, batch: 47, length: 907, heads: 64, kv_heads: 8, kv: fp8, max_pages: 60, pages: 689}
