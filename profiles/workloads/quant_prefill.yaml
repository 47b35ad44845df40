# The layers of the quant suite at prefill, where the tensor cores set the pace.
- {kernel: gemm_quant, m: [1024, 4096], n: [6144, 4096, 28672], k: 4096}
- {kernel: gemm_quant, m: [1024, 4096], n: 4096, k: 14336}
