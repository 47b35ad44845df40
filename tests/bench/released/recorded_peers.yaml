format: 1
gpu: h100-80gb-hbm3-132sm
rows:
- {kernel: gemm, problem: {batch: 1, m: 1, n: 6144, k: 4096, dtype: bf16, layout: nt}, us: {cublas: 21.49}}
- {kernel: gemm_quant, problem: {m: 1, n: 28672, k: 4096}, us: {marlin: 29.75, torch_int4: 33.4, cublas_bf16: 82.21}}
