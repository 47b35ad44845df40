# One layer in other formats and widths. The first is the plain one to compare with.
- {kernel: gemm_quant, m: [1, 16], n: 28672, k: 4096}
# AWQ, and asymmetric GPTQ with act-order.
- {kernel: gemm_quant, m: [1, 16], n: 28672, k: 4096, zeros: 1, permuted: [0, 1]}
# EXL2 with 4 bits on average, in groups of 32.
- {kernel: gemm_quant, m: [1, 16], n: 28672, k: 4096, rows5: 1024, rows3: 1024, group: 32, permuted: 1}
- {kernel: gemm_quant, m: [1, 16], n: 28672, k: 4096, rows2: 4096}
- {kernel: gemm_quant, m: [1, 16], n: 28672, k: 4096, rows3: 4096}
- {kernel: gemm_quant, m: [1, 16], n: 28672, k: 4096, rows5: 4096}
- {kernel: gemm_quant, m: [1, 16], n: 28672, k: 4096, rows6: 4096}
- {kernel: gemm_quant, m: [1, 16], n: 28672, k: 4096, rows8: 4096}
