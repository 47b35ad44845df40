format: 1
kernel: gemm_bias_gelu
gpu: h200-132sm
target: sm90
specializes: {kernel: gemm, text: bias_gelu}
device: {sms: 132, max_shared: 232448, resident_clusters: [132, 66, 39, 30, 22, 17, 15, 15]}
entries:
- {problem: {epilogue: bias_gelu, batch: 1, m: 128, n: 4096, k: 4096, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 64, PINGPONG: 0, STAGES: 8, CLUSTER_M: 1, CLUSTER_N: 1, SPLIT_K: 2, RASTER: m, LEAD: 2}, us: 12.05, noise: 0.003, default_us: 18.49, tried: 43, checked: reference, cubins: [768a20688612f665], launch: fca76a099350da4c, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: bias_gelu, batch: 1, m: 4096, n: 4096, k: 1024, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 6, CLUSTER_M: 1, CLUSTER_N: 1, SPLIT_K: 1, RASTER: n, LEAD: 2}, us: 49.28, noise: 0.0016, default_us: 65.2, tried: 93, checked: reference, cubins: [d6fbc731768823bd], launch: 828cc85410e160cf, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: bias_gelu, batch: 1, m: 4096, n: 14336, k: 4096, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 256, PINGPONG: 0, STAGES: 4, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: n, LEAD: 2}, us: 608.3, noise: 0.0024, default_us: 694.5, tried: 96, checked: reference, cubins: [84933dfec9027b11], launch: 22d2b4911bfc4115, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: bias_gelu, batch: 1, m: 16384, n: 3072, k: 768, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 6, CLUSTER_M: 1, CLUSTER_N: 2, SPLIT_K: 1, RASTER: m, LEAD: 2}, us: 112.3, noise: 0.0013, default_us: 156.5, tried: 89, checked: reference, cubins: [60217b29f2a7a4d2], launch: 9f3a418f039f92d6, compiler: nvrtc 13.0.88, method: cold-1}
