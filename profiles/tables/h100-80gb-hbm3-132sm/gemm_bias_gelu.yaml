format: 1
kernel: gemm_bias_gelu
gpu: h100-80gb-hbm3-132sm
target: sm90
specializes: {kernel: gemm, text: bias_gelu}
device: {sms: 132, max_shared: 232448, resident_clusters: [132, 66, 39, 30, 22, 17, 15, 15]}
entries:
- {problem: {epilogue: bias_gelu, m: 128, n: 4096, k: 4096, dtype: bf16}, variant: wgmma, config: {TILE_M: 64, TILE_N: 64, PINGPONG: 0, STAGES: 12, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: m}, us: 15.33, noise: 0.0062, default_us: 21.11, tried: 36, checked: reference, cubins: [f796f1576779d58f], launch: 500fa1dd60568d19, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: bias_gelu, m: 4096, n: 4096, k: 1024, dtype: bf16}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 6, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: n}, us: 51.65, noise: 0.0011, default_us: 72.09, tried: 88, checked: reference, cubins: [269cae5c40eb1d30], launch: ab231280a90e8074, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: bias_gelu, m: 4096, n: 14336, k: 4096, dtype: bf16}, variant: wgmma, config: {TILE_M: 256, TILE_N: 128, PINGPONG: 0, STAGES: 4, CLUSTER_M: 1, CLUSTER_N: 2, SPLIT_K: 1, RASTER: n}, us: 629.4, noise: 0.0022, default_us: 785.1, tried: 88, checked: reference, cubins: [c9d35e4487a7b2ac], launch: 1cdfbb4eea3f156a, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: bias_gelu, m: 16384, n: 3072, k: 768, dtype: bf16}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 6, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: n}, us: 120.4, noise: 0.0026, default_us: 160.4, tried: 88, checked: reference, cubins: [269cae5c40eb1d30], launch: e533af4211034b5a, compiler: nvrtc 13.0.88, method: cold-1}
