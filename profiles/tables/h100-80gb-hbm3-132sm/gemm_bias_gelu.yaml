format: 1
kernel: gemm_bias_gelu
gpu: h100-80gb-hbm3-132sm
target: sm90
specializes: {kernel: gemm, text: bias_gelu}
device: {sms: 132, max_shared: 232448, resident_clusters: [132, 66, 39, 30, 22, 17, 15, 15]}
entries:
- {problem: {epilogue: bias_gelu, batch: 1, m: 128, n: 4096, k: 4096, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 64, TILE_N: 64, PINGPONG: 0, STAGES: 12, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: m, LEAD: 2}, us: 14.56, noise: 0.0086, default_us: 19.68, tried: 43, checked: reference, cubins: [08444173e9d0d23e], launch: 65b9523f6c9caa67, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: bias_gelu, batch: 1, m: 4096, n: 4096, k: 1024, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 6, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: n, LEAD: 2}, us: 50.05, noise: 0.0018, default_us: 67.5, tried: 93, checked: reference, cubins: [b707561d844d2525], launch: c779978dca0b67c1, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: bias_gelu, batch: 1, m: 4096, n: 14336, k: 4096, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 256, PINGPONG: 0, STAGES: 4, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: m, LEAD: 2}, us: 619.0, noise: 0.0043, default_us: 770.5, tried: 96, checked: reference, cubins: [84933dfec9027b11], launch: 7fe1ed0f2f08a6bf, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: bias_gelu, batch: 1, m: 16384, n: 3072, k: 768, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 6, CLUSTER_M: 1, CLUSTER_N: 2, SPLIT_K: 1, RASTER: m, LEAD: 2}, us: 115.3, noise: 0.0022, default_us: 157.6, tried: 89, checked: reference, cubins: [60217b29f2a7a4d2], launch: 9f3a418f039f92d6, compiler: nvrtc 13.0.88, method: cold-1}
