format: 1
kernel: gemm_bias_gelu
gpu: h100-80gb-hbm3-132sm
target: sm90
specializes: {kernel: gemm, text: bias_gelu}
device: {sms: 132, max_shared: 232448, resident_clusters: [132, 66, 39, 30, 22, 17, 15, 15]}
entries:
- {problem: {epilogue: bias_gelu, batch: 1, m: 128, n: 4096, k: 4096, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 64, TILE_N: 64, PINGPONG: 0, STAGES: 12, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: m, LEAD: 2}, us: 14.14, noise: 0.0063, default_us: 19.42, tried: 43, checked: reference, cubins: [a6c7f113d1594bb1], launch: 43120b874d3d4490, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: bias_gelu, batch: 1, m: 4096, n: 4096, k: 1024, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 6, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: n, LEAD: 2}, us: 50.14, noise: 0.0017, default_us: 68.74, tried: 93, checked: reference, cubins: [da3431d0e090f885], launch: fe26e00f276db0c2, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: bias_gelu, batch: 1, m: 4096, n: 14336, k: 4096, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 256, PINGPONG: 0, STAGES: 4, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: m, LEAD: 2}, us: 623.6, noise: 0.0036, default_us: 778.8, tried: 96, checked: reference, cubins: [8a854ede6c0727d0], launch: b9f316c7596320c1, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: bias_gelu, batch: 1, m: 16384, n: 3072, k: 768, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 6, CLUSTER_M: 1, CLUSTER_N: 2, SPLIT_K: 1, RASTER: m, LEAD: 2}, us: 114.9, noise: 0.0021, default_us: 154.6, tried: 89, checked: reference, cubins: [a8f9b40cce1d53bf], launch: 3f33fab4ea702145, compiler: nvrtc 13.0.88, method: cold-1}
