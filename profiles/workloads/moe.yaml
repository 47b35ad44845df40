# Expert layers, each as one GPU holds it. `m` is the tokens, which the manifest's inputs route unevenly.
# Qwen3-30B-A3B
- {kernel: moe, weight_type: [dense, fp8, int4], m: [1, 8, 64, 512, 4096], experts: 128, top_k: 8, hidden: 2048, width: 768}
# Mixtral 8x7B
- {kernel: moe, m: [1, 8, 64, 512, 4096], experts: 8, top_k: 2, hidden: 4096, width: 14336}
# DeepSeek-V3 on 8 GPUs, with tensor parallelism and then with expert parallelism
- {kernel: moe, weight_type: fp8, m: [1, 8, 64, 512, 4096], experts: 256, top_k: 8, hidden: 7168, width: 256}
- {kernel: moe, weight_type: fp8, m: [1, 8, 64, 512, 4096], experts: 32, global_experts: 256, top_k: 8, hidden: 7168, width: 2048}
# gpt-oss-20b
- {kernel: moe, weight_type: mxfp4, m: [1, 8, 64, 512, 4096], experts: 32, top_k: 4, hidden: 2880, width: 2880,
   activation: swiglu_oai, gate_order: interleaved, w1_biased: 1}
