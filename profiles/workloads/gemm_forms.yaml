# What the `gemm` suite leaves out: transposed operands, fp16 and fp32, and batches.
- {kernel: gemm, m: 4096, n: 4096, k: 4096, layout: [nn, tn, tt]}
- {kernel: gemm, m: 4096, n: 4096, k: 4096, dtype: [f16, f32, tf32]}
- {kernel: gemm, batch: 32, m: 1024, n: 1024, k: 512}
