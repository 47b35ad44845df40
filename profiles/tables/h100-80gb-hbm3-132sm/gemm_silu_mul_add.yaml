format: 1
kernel: gemm_silu_mul_add
gpu: h100-80gb-hbm3-132sm
target: sm90
specializes: {kernel: gemm, text: silu_mul_add}
device: {sms: 132, max_shared: 232448, resident_clusters: [132, 66, 39, 30, 22, 17, 15, 15]}
entries:
- {problem: {epilogue: silu_mul_add, batch: 1, m: 128, n: 4096, k: 4096, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 64, TILE_N: 64, PINGPONG: 0, STAGES: 12, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: m}, us: 15.49, noise: 0.004, default_us: 21.59, tried: 46, checked: reference, cubins: [300f3c7fdb2d726c], launch: 08f218bb37fb62de, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: silu_mul_add, batch: 1, m: 4096, n: 4096, k: 1024, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 5, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: n}, us: 62.58, noise: 0.002, default_us: 95.05, tried: 124, checked: reference, cubins: [412892a50c07a93c], launch: 1008286d894eca6e, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: silu_mul_add, batch: 1, m: 4096, n: 14336, k: 4096, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 5, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: n}, us: 670.7, noise: 0.006, default_us: 847.4, tried: 124, checked: reference, cubins: [412892a50c07a93c], launch: 9730bdb267e754af, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: silu_mul_add, batch: 1, m: 16384, n: 3072, k: 768, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 5, CLUSTER_M: 1, CLUSTER_N: 2, SPLIT_K: 1, RASTER: m}, us: 157.0, noise: 0.0015, default_us: 234.2, tried: 124, checked: reference, cubins: [5ba131e2c7751648], launch: 9d8c320d1b49ecd0, compiler: nvrtc 13.0.88, method: cold-1}
