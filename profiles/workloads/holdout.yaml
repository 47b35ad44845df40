# Shapes that played no part in writing the kernels or fitting the cost model: Qwen2.5 7B and Llama 3 70B layers at odd M.
- {kernel: gemm, m: [5, 47, 333, 1500], n: 4608, k: 3584}
- {kernel: gemm, m: [23, 200, 777], n: 3584, k: 18944}
- {kernel: gemm, m: [3, 90, 600, 2500], n: 10240, k: 8192}
