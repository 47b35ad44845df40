# One step of Llama 3 8B on each engine's cache. Every row reads the same bytes as the first, which has dense pages of 64.
- {kernel: attention_decode, batch: 32, length: 2048, heads: 32, kv_heads: 8, uneven: 1}
# vLLM: K and V side by side, in both orders, and then with other pages and with scales on the device.
- {kernel: attention_decode, batch: 32, length: 2048, heads: 32, kv_heads: 8, uneven: 1, side_by_side: 1, layout: [nhd, hnd]}
- {kernel: attention_decode, batch: 32, length: 2048, heads: 32, kv_heads: 8, uneven: 1, side_by_side: 1, page_size: 48, with_k_scales: 1, with_v_scales: 1}
# FlashInfer: a CSR page table.
- {kernel: attention_decode, batch: 32, length: 2048, heads: 32, kv_heads: 8, uneven: 1, csr: 1, page_size: 16}
# Requests that may differ in their number of query tokens.
- {kernel: attention_decode, batch: 32, length: 2048, heads: 32, kv_heads: 8, uneven: 1, ragged_q: 1, draft: causal, q_tokens: 2, queries: 48}
# SGLang: pages of one token, with either table.
- {kernel: attention_decode, batch: 32, length: 2048, heads: 32, kv_heads: 8, uneven: 1, token_pages: 1, csr: [0, 1]}
