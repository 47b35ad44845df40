format: 1
kernel: gemm_silu_mul_add
gpu: h100-80gb-hbm3-132sm
target: sm90
specializes: {kernel: gemm, text: silu_mul_add}
device: {sms: 132, max_shared: 232448, resident_clusters: [132, 66, 39, 30, 22, 17, 15, 15]}
entries:
- {problem: {epilogue: silu_mul_add, batch: 1, m: 128, n: 4096, k: 4096, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 64, TILE_N: 64, PINGPONG: 0, STAGES: 12, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: m, LEAD: 2}, us: 15.34, noise: 0.005, default_us: 20.96, tried: 68, checked: reference, cubins: [b2d5a4e5553fc7aa], launch: d499d69b10eb384f, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: silu_mul_add, batch: 1, m: 4096, n: 4096, k: 1024, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 5, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: n, LEAD: 2}, us: 62.33, noise: 0.003, default_us: 95.25, tried: 129, checked: reference, cubins: [0c71f50943cace6e], launch: 3503756550ffe289, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: silu_mul_add, batch: 1, m: 4096, n: 14336, k: 4096, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 5, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: n, LEAD: 2}, us: 673.5, noise: 0.0107, default_us: 862.7, tried: 132, checked: reference, cubins: [0c71f50943cace6e], launch: b5b145b4caffcd92, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: silu_mul_add, batch: 1, m: 16384, n: 3072, k: 768, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 5, CLUSTER_M: 1, CLUSTER_N: 2, SPLIT_K: 1, RASTER: m, LEAD: 2}, us: 157.6, noise: 0.001, default_us: 236.3, tried: 125, checked: reference, cubins: [d436f78e01bed565], launch: ca38a20ee0af2158, compiler: nvrtc 13.0.88, method: cold-1}
