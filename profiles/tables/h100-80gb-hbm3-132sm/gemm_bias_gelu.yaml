format: 1
kernel: gemm_bias_gelu
gpu: h100-80gb-hbm3-132sm
target: sm90
specializes: {kernel: gemm, text: bias_gelu}
device: {sms: 132, max_shared: 232448, resident_clusters: [132, 66, 39, 30, 22, 17, 15, 15]}
entries:
- {problem: {epilogue: bias_gelu, batch: 1, m: 128, n: 4096, k: 4096, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 64, TILE_N: 64, PINGPONG: 0, STAGES: 12, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: m}, us: 15.05, noise: 0.005, default_us: 20.18, tried: 30, checked: reference, cubins: [376b0f1adcb23f06], launch: 16c8894ecf0c3737, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: bias_gelu, batch: 1, m: 4096, n: 4096, k: 1024, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 6, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: n}, us: 51.05, noise: 0.0016, default_us: 68.36, tried: 88, checked: reference, cubins: [401829d561fefea4], launch: c3f4a63ee37346c4, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: bias_gelu, batch: 1, m: 4096, n: 14336, k: 4096, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 256, PINGPONG: 0, STAGES: 4, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: n}, us: 626.0, noise: 0.0018, default_us: 775.1, tried: 88, checked: reference, cubins: [1c8fa9a2a0d806dc], launch: cad2b30294cc9fae, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: bias_gelu, batch: 1, m: 16384, n: 3072, k: 768, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 6, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: n}, us: 115.0, noise: 0.0018, default_us: 154.1, tried: 88, checked: reference, cubins: [401829d561fefea4], launch: 4c0715a1645819bc, compiler: nvrtc 13.0.88, method: cold-1}
