# One decode and one prefill shape: enough to see the tuner at work.
- {kernel: gemm, m: [16, 4096], n: 4096, k: 4096}
