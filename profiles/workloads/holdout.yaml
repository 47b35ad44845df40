# Shapes that played no part in writing the kernels or fitting the cost model: Qwen2.5 7B and Llama 3 70B layers at odd M.
- {kernel: gemm, m: [5, 47, 333, 1500], n: 4608, k: 3584}
- {kernel: gemm, m: [23, 200, 777], n: 3584, k: 18944}
- {kernel: gemm, m: [3, 90, 600, 2500], n: 10240, k: 8192}
# Their attention, at uneven lengths: `max_pages` is four times what the mean needs, and `pages` is what the draw uses.
- {kernel: attention_decode, batch: 3, length: 9001, heads: 28, kv_heads: 4, kv: bf16, max_pages: 564, pages: 423}
- {kernel: attention_decode, batch: 13, length: 2777, heads: 28, kv_heads: 4, kv: fp8, max_pages: 176, pages: 570}
- {kernel: attention_decode, batch: 47, length: 1531, heads: 28, kv_heads: 4, kv: bf16, max_pages: 96, pages: 1148}
- {kernel: attention_decode, batch: 101, length: 613, heads: 28, kv_heads: 4, kv: fp8, max_pages: 40, pages: 1012}
- {kernel: attention_decode, batch: 3, length: 5003, heads: 64, kv_heads: 8, kv: fp8, max_pages: 316, pages: 236}
- {kernel: attention_decode, batch: 13, length: 3331, heads: 64, kv_heads: 8, kv: bf16, max_pages: 212, pages: 682}
- {kernel: attention_decode, batch: 29, length: 2203, heads: 64, kv_heads: 8, kv: bf16, max_pages: 140, pages: 1012}
- {kernel: attention_decode, batch: 47, length: 907, heads: 64, kv_heads: 8, kv: fp8, max_pages: 60, pages: 689}
