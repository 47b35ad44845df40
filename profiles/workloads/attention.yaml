# One decoding step of Llama 3 8B (32 heads) and 70B (64), from one long request to many short ones. Pages of 64, NHD.
- {kernel: attention_decode, batch: 1, length: [2048, 32768], heads: [32, 64], kv_heads: 8, kv: [bf16, fp8]}
- {kernel: attention_decode, batch: 8, length: 8192, heads: [32, 64], kv_heads: 8, kv: [bf16, fp8]}
- {kernel: attention_decode, batch: 64, length: 4096, heads: [32, 64], kv_heads: 8, kv: [bf16, fp8]}
- {kernel: attention_decode, batch: 256, length: 1024, heads: [32, 64], kv_heads: 8, kv: [bf16, fp8]}
