format: 1
kernel: gemm_silu_mul_add
gpu: h100-80gb-hbm3-132sm
target: sm90
specializes: {kernel: gemm, text: silu_mul_add}
device: {sms: 132, max_shared: 232448, resident_clusters: [132, 66, 39, 30, 22, 17, 15, 15]}
entries:
- {problem: {epilogue: silu_mul_add, m: 128, n: 4096, k: 4096, dtype: bf16}, variant: wgmma, config: {TILE_M: 64, TILE_N: 64, PINGPONG: 0, STAGES: 12, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: m}, us: 15.99, noise: 0.0045, default_us: 22.67, tried: 36, checked: reference, cubins: [e0f822610fd3c2d2], launch: f0a5f637e3b77996, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: silu_mul_add, m: 4096, n: 4096, k: 1024, dtype: bf16}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 6, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: n}, us: 74.18, noise: 0.0042, default_us: 106.9, tried: 88, checked: reference, cubins: [d0c0c1b4eebb88f1], launch: 726de1507669873e, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: silu_mul_add, m: 4096, n: 14336, k: 4096, dtype: bf16}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 6, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: n}, us: 708.5, noise: 0.0169, default_us: 939.6, tried: 88, checked: reference, cubins: [d0c0c1b4eebb88f1], launch: 6afa4b65243c2b9d, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: silu_mul_add, m: 16384, n: 3072, k: 768, dtype: bf16}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 6, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: n}, us: 179.9, noise: 0.0057, default_us: 277.6, tried: 88, checked: reference, cubins: [d0c0c1b4eebb88f1], launch: a4f73f1e9027fc71, compiler: nvrtc 13.0.88, method: cold-1}
