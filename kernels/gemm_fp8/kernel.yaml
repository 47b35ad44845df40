# D = A * B^T in e4m3, with a scale for each 1 x 128 of A and each 128 x 128 of B. docs/fp8.md explains it.
format: 2
name: gemm_fp8
fragments: [gemm/block.yaml, reference.yaml]
problem:
  m: int
  n: int
  k: int
batch_sizes: m
specialize: {key: epilogue, hook: "../epilogue/specialize.py:specialize"}
tensors:
  a: {type: "in e4m3[m, k]", strides: [any, 1], align: 16, fill: "normal(0, 128)"}
  a_scales: {type: "in f32[m, cdiv(k, 128)]", strides: "any(1), any(round_up(m, 4))", fill: "inputs.py:scales"}
  b: {type: "in e4m3[n, k]", strides: [any, 1], align: 16, fill: "normal(0, 128)"}
  b_scales: {type: "in f32[cdiv(n, 128), cdiv(k, 128)]", strides: [any, any], fill: "inputs.py:scales"}
  d: {type: "out bf16[m, n]", strides: [any, 1], align: 16}
require:
  - max(m, n, k) <= 2**30: sizes are limited to 2^30
  - k > 0 and k % 16 == 0 and n % 8 == 0: K must be a positive multiple of 16, and N a multiple of 8
  - (stride(a, 0) | stride(b, 0)) % 16 == 0 and stride(d, 0) % 8 == 0: rows must be a multiple of 16 bytes apart
work:
  flops: 2 * m * n * k
  bytes: m * k + n * k + 2 * m * n
reference:
  source: reference.cu
  entry: scaled_reference
  grid: cdiv(m, 64) * cdiv(n, 64)
  block: 16, 16
  args: operand(a, a_scales), operand(b, b_scales), d, scale(d), i64(m), i64(n), i64(k)
# Half a unit in bf16's last place, and the tensor cores' 13 bits of precision within each 128 of K.
tolerance: {relative: 1 / 256, of_scale: 0.01}
peers:
  cublaslt: peers.py:cublaslt
  deepgemm: peers.py:deepgemm
  cutlass: peers.py:cutlass
  humming: peers.py:humming
  flashinfer_swapped: peers.py:flashinfer_swapped

rules:
  enough_to_multicast:
    CLUSTER_M <= cdiv(m, TILE_M) and CLUSTER_N <= cdiv(n, TILE_N) and (multicast == 1 or m > 32): too little to share

variants:
  wgmma:
    targets: sm90
    source: wgmma.cu
    entry: gemm_fp8_wgmma
    summation: {family: wgmma, when: SPLIT_K == 1}
    defines: {dtype: e4m3, PINGPONG: 0, SWAP: 0}
    params:
      TILE_M: [64, 128]
      TILE_N: [16, 32, 48, 64, 96, 112, 128, 144, 160, 192, 256]
      STORE_BUFFERS: [1, 2, 4]
      STAGES: [3, 4, 5, 6, 8, 12, 16]
      CLUSTER_M: [1, 2]
      CLUSTER_N: [1, 2]
      SPLIT_K: {values: [1, 2, 3, 4], scope: runtime}
      RASTER: {values: [m, n], scope: runtime}
      LEAD: {values: [2, 6], scope: runtime}
    default: {TILE_M: 128, TILE_N: 128, STORE_BUFFERS: 2, STAGES: 5}
    fast: {TILE_M: 128, TILE_N: 128, STORE_BUFFERS: 2, STAGES: 5, CLUSTER_M: 1, CLUSTER_N: 1}
    let:
      # The cost model.
      depth: cdiv(tiles, resident_clusters * (min(occupancy, 2) if SPLIT_K > 1 else 1)) * k / SPLIT_K
      tensor_us: depth * 2 * tile_rows * (1.39 * tile_columns + (103 if warps == 4 else 22)) / tensor_rate
      feed_us: depth * (TILE_M / CLUSTER_N + TILE_N / CLUSTER_M + 0.44 * max(0, TILE_M - m / CLUSTER_M)) / 82000
      latency_us: 0.94 * depth / (STAGES * 128)
      memory_us: 1.09 * (m * k + n * k + 2 * m * n) / bandwidth
    require:
      - fits_registers
      - fits_shared
      - SPLIT_K == 1 or multicast == 1: split-K has the cluster to itself
      - partial_sums_fit
      - SPLIT_K == 1 or (tiles * SPLIT_K <= sms and SPLIT_K <= cdiv(k, 128)): split-K is for one wave with K to share
    consider:
      - deeper_bytes > max_shared or STAGES == 16 or (shared_bytes <= half_an_sm < deeper_bytes and accumulators <= 32):
          only the deepest ring that fits an SM, or half of one
      - STORE_BUFFERS == 2 or (accumulators >= 96 and chunk == 64 and m > 512): only large tiles trade stages for store buffers
      - multicast <= 2: clusters of four leave SMs idle
      - little_padding
      - enough_to_multicast
      - m <= 512 or TILE_M * TILE_N >= min(128 * 128, m * n // (2 * sms)): the tile is too small to feed the tensor cores
      - m > 32 or TILE_N in (32, 64, 128): swapped operands suit this M
      - grid_blocks * 10 >= min(sms, cdiv(m, 64) * cdiv(n, 32)) * 7: too many SMs would be idle
      - raster_matters
      - room_for_next_kernel
    cost: limits_us + 3.2 + (1.2 * (SPLIT_K - 1) + 0.4 * waves) * TILE_M * TILE_N / 16384
    tensor_maps:
      a_map: {tensor: a, shape: "1, m, k", strides: "m * stride(a, 0), stride(a, 0), 1", box: "1, TILE_M // CLUSTER_N, 128", swizzle: 128}
      b_map: {tensor: b, shape: "1, n, k", strides: "n * stride(b, 0), stride(b, 0), 1", box: "1, TILE_N // CLUSTER_M, 128", swizzle: 128}
      d_map: {tensor: d, shape: "1, m, n", strides: "m * stride(d, 0), stride(d, 0), 1", box: "1, 16, chunk", swizzle: 2 * chunk}
    grid: grid_blocks
    block: threads
    cluster: multicast * SPLIT_K
    shared: shared_bytes
    pdl: true
    args: a_map, b_map, d_map, matrix(a_scales), matrix(b_scales), i32(m), i32(n), i32(k), launch_params(), bool(across_m)

  wgmma_swapped:
    extends: wgmma
    defines: {SWAP: 1, STORE_BUFFERS: 2, CLUSTER_N: 1}
    params:
      TILE_M: [8, 16, 32, 48, 64, 80, 96, 112, 144, 160]
      TILE_N: [64, 128, 256]
      STAGES: [3, 4, 5, 6, 8, 12, 16]
      CLUSTER_M: [1, 2]
      SPLIT_K: {values: [1, 2, 3, 4, 6, 8], scope: runtime}
      LEAD: {values: [2, 6], scope: runtime}
    default: {TILE_M: 16, TILE_N: 64, STAGES: 8}
    fast: {TILE_M: []}
    let:
      tile_rows: TILE_N
      tile_columns: TILE_M
      across_m: 1
      covers: m <= TILE_M < max(2 * m, 9) and TILE_M <= 64 and multicast == 1
      fits: 64 < m <= 1024 and divides_m_evenly
    consider:
      - covers or fits: the tile should just cover a small M, or divide M more evenly than tiles of 128 rows do
      - deeper_bytes > max_shared or (covers and (shared_bytes <= half_an_sm < deeper_bytes or STAGES >= 12 or shared_bytes < 80000)):
          only the deepest ring that fits an SM or, for a small M, one that fits half
      - enough_to_multicast
      - covers or TILE_N > 64 or waves == 1: one consumer cannot keep the tensor cores busy
      - grid_blocks * 10 >= min(sms, cdiv(n, 64) * cdiv(m, 96)) * 7: too many SMs would be idle
      - room_for_next_kernel
    tensor_maps:
      b_map:
        tensor: b
        shape: 1, n, k
        strides: n * stride(b, 0), stride(b, 0), 1
        box: 1, TILE_N // CLUSTER_M, 128
        swizzle: 128
        promotion: 128  # as in gemm
      d_map: {tensor: d, shape: "1, m, n", strides: "m * stride(d, 0), stride(d, 0), 1", box: "1, chunk, 16", swizzle: 32}

  wgmma_stream_k:
    extends: wgmma
    defines: {STREAM_K: 1}
    params:
      TILE_M: [128]
      TILE_N: [128, 192, 256]
      STORE_BUFFERS: [1, 2]
      STAGES: [4, 5, 6]
      CLUSTER_M: [1, 2]
      CLUSTER_N: [1, 2]
      RASTER: {values: [m, n], scope: runtime}
    default: {TILE_N: 256, STORE_BUFFERS: 2, STAGES: 4, CLUSTER_M: 2}
    fast: {TILE_M: []}
    let:
      SPLIT_K: 1
      k_steps: cdiv(k, 128)
      depth: 128 * stream_steps
      grid_blocks: workers * multicast
    consider:
      - cutting_pays
      - deepest_ring
      - pairs_share_larger_operand
      - little_padding
      - enough_to_multicast
      - rows_worth_cutting
      - raster_needs_many_rows
    summation: {when: 0}
    workspaces:
      piece_sums: {kind: scratch, bytes: sums_bytes}
      piece_arrivals: {kind: self_resetting, bytes: arrivals_bytes}
    args: a_map, b_map, d_map, matrix(a_scales), matrix(b_scales), i32(m), i32(n), i32(k), stream_params(), bool(across_m)
