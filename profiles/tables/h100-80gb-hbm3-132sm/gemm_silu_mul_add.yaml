format: 1
kernel: gemm_silu_mul_add
gpu: h100-80gb-hbm3-132sm
target: sm90
specializes: {kernel: gemm, text: silu_mul_add}
device: {sms: 132, max_shared: 232448, resident_clusters: [132, 66, 39, 30, 22, 17, 15, 15]}
entries:
- {problem: {epilogue: silu_mul_add, batch: 1, m: 128, n: 4096, k: 4096, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 64, TILE_N: 64, PINGPONG: 0, STAGES: 12, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: m, LEAD: 2}, us: 15.63, noise: 0.0087, default_us: 21.28, tried: 68, checked: reference, cubins: [534381c2ffa9c6a4], launch: 305099269fbb959d, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: silu_mul_add, batch: 1, m: 4096, n: 4096, k: 1024, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 5, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: n, LEAD: 2}, us: 62.03, noise: 0.0016, default_us: 93.84, tried: 129, checked: reference, cubins: [0b1d6e36658e3141], launch: 76fbb111ee482938, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: silu_mul_add, batch: 1, m: 4096, n: 14336, k: 4096, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 5, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: n, LEAD: 2}, us: 682.7, noise: 0.033, default_us: 872.5, tried: 132, checked: reference, cubins: [0b1d6e36658e3141], launch: f927a5f3c7754f3f, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: silu_mul_add, batch: 1, m: 16384, n: 3072, k: 768, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 5, CLUSTER_M: 1, CLUSTER_N: 2, SPLIT_K: 1, RASTER: m, LEAD: 2}, us: 157.3, noise: 0.0015, default_us: 237.8, tried: 125, checked: reference, cubins: [007e80ac455e007d], launch: fa3f2db726e294fc, compiler: nvrtc 13.0.88, method: cold-1}
