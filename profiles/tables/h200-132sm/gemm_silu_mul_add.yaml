format: 1
kernel: gemm_silu_mul_add
gpu: h200-132sm
target: sm90
specializes: {kernel: gemm, text: silu_mul_add}
device: {sms: 132, max_shared: 232448, resident_clusters: [132, 66, 39, 30, 22, 17, 15, 15]}
entries:
- {problem: {epilogue: silu_mul_add, batch: 1, m: 128, n: 4096, k: 4096, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 64, PINGPONG: 0, STAGES: 6, CLUSTER_M: 1, CLUSTER_N: 1, SPLIT_K: 2, RASTER: m, LEAD: 2}, us: 13.16, noise: 0.005, default_us: 19.82, tried: 68, checked: reference, cubins: [2cb52249fe154751], launch: 5c4f65578de7b29c, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: silu_mul_add, batch: 1, m: 4096, n: 4096, k: 1024, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 5, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: n, LEAD: 2}, us: 57.76, noise: 0.0024, default_us: 87.83, tried: 129, checked: reference, cubins: [0b1d6e36658e3141], launch: 76fbb111ee482938, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: silu_mul_add, batch: 1, m: 4096, n: 14336, k: 4096, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 5, CLUSTER_M: 2, CLUSTER_N: 1, SPLIT_K: 1, RASTER: n, LEAD: 2}, us: 638.6, noise: 0.0059, default_us: 767.6, tried: 132, checked: reference, cubins: [0b1d6e36658e3141], launch: f927a5f3c7754f3f, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {epilogue: silu_mul_add, batch: 1, m: 16384, n: 3072, k: 768, dtype: bf16, layout: nt}, variant: wgmma, config: {TILE_M: 128, TILE_N: 128, PINGPONG: 1, STAGES: 5, CLUSTER_M: 1, CLUSTER_N: 2, SPLIT_K: 1, RASTER: m, LEAD: 2}, us: 143.7, noise: 0.0009, default_us: 222.0, tried: 125, checked: reference, cubins: [007e80ac455e007d], launch: fa3f2db726e294fc, compiler: nvrtc 13.0.88, method: cold-1}
