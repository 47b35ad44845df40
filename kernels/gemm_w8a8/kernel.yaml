# D = A * B^T + bias in int8 or e4m3, with a scale for each row of A and of B, or one for all. docs/w8a8.md explains it.
format: 2
name: gemm_w8a8
fragments: gemm/block.yaml
problem:
  m: int
  n: int
  k: int
  q_dtype: [i8, e4m3]  # of A and B
  dtype: {type: [bf16, f16], borrows: true}  # of D and the bias
  zero_points: {type: [0, 1], borrows: true}
  # Every cubin and every table entry serves both values of these.
  per_token: {type: int, default: 1, selects: false}
  per_channel: {type: int, default: 1, selects: false}
  biased: {type: int, default: 0, selects: false}
batch_sizes: m
specialize: {key: epilogue, hook: "../epilogue/specialize.py:specialize"}
tensors:
  a: {type: "in q_dtype[m, k]", strides: [any, 1], align: 16, fill: "normal(0, 32)"}
  a_scales: {type: "in f32[m if per_token else 1, 1]", strides: [any, any], fill: "range(0.001, 0.016)"}
  a_zeros: {extends: a_scales, type: "in i32[m if per_token else 1, 1]", fill: "range(-128, 128)", when: zero_points}
  b: {extends: a, type: "in q_dtype[n, k]"}
  b_scales: {extends: a_scales, type: "in f32[n if per_channel else 1, 1]"}
  b_sums: {type: "in i32[n]", strides: [any], when: zero_points}
  bias: {type: "in dtype[n]", strides: [any], when: biased}
  d: {type: "out dtype[m, n]", strides: [any, 1], align: 16}
require:
  - max(m, n, k) <= 2**30: sizes are limited to 2^30
  - k > 0 and k % 16 == 0 and n % 8 == 0: K must be a positive multiple of 16, and N a multiple of 8
  - (stride(a, 0) | stride(b, 0)) % 16 == 0 and stride(d, 0) % 8 == 0: rows must be a multiple of 16 bytes apart
  - q_dtype == 'i8' or not zero_points: only int8 has zero points
  - q_dtype != 'i8' or k < 2**17: int8 sums could overflow 32 bits unless K is below 131,072
  - not zero_points or k <= 2**16: int8 sums with zero points could overflow 32 bits unless K is at most 65,536
  - (per_token | per_channel | biased) in (0, 1)
work:
  flops: 2 * m * n * k
  bytes: bytes
inputs: inputs.py:weights_and_sums
reference:
  source: reference.cu
  entry: w8a8_reference
  grid: cdiv(m, 64) * cdiv(n, 64)
  block: 16, 16
  args: a, a_scales, a_zeros, bool(per_token), b, b_scales, bool(per_channel), bias, d, scale(d), i64(m), i64(n), i64(k), f32(error)
tolerance:
  # Half a unit in the last place, for the final rounding.
  relative: 1 / 256 if dtype == 'bf16' else 1 / 2048
  of_scale: error
peers:
  cutlass: peers.py:cutlass
  scaled_mm: peers.py:scaled_mm
  scaled_mm_fast: peers.py:scaled_mm_fast

let:
  bytes: m * k + n * k + 2 * m * n
  # int8's sums are exact, so its error is the reference's own. FP8's is what the tensor cores cut off between promotions.
  error: 0.0002 * (1 + k / 16384) if q_dtype == 'i8' else 0.015
rules:
  enough_to_multicast:
    multicast == 1 or (multicast == 2 and m > 64 and CLUSTER_M <= cdiv(m, TILE_M) and CLUSTER_N <= cdiv(n, TILE_N)):
      too little to share, or a cluster of four, which leaves SMs idle
  feeds_tensor_cores:
    m <= 512 or TILE_M * TILE_N >= min(128 * 128, m * n // (2 * sms)): the tile is too small to feed the tensor cores
  # So the first legal default has a small tile for few rows, and a large one for more.
  few_tiles_of_rows:
    TILE_M > 64 or cdiv(m, TILE_M) <= 8: so small a tile is for few rows
  split_has_work:
    SPLIT_K == 1 or (tiles * SPLIT_K <= sms and SPLIT_K <= cdiv(k, 128)): split-K is for one wave with K to share
  split_has_cluster:
    SPLIT_K == 1 or (multicast == 1 and not PINGPONG): split-K has the cluster and both consumers to itself
  few_enough_tiles:
    cdiv(m, TILE_M) * cdiv(n, TILE_N) < 2**30: there are too many tiles
  mma_has_type:
    q_dtype == 'i8' or target not in ('sm80', 'sm86', 'sm87', 'sm88'): e4m3 needs sm89 or later
  mma_warps:
    WARP_M <= TILE_M and 4 <= warps <= 8: a block has 4 or 8 warps
  mma_split_has_work:
    SPLIT_K == 1 or (tiles <= 4 * sms and SPLIT_K <= cdiv(k, K_BYTES)): split-K is for few tiles with K to share
structs:
  row_values(x, step): {data: x, stride: "i64(stride(x, 0) * step)"}
  row_scales:
    a_scales: row_values(a_scales, per_token)
    b_scales: row_values(b_scales, per_channel)
    bias: row_values(bias, 1)
    a_zeros: row_values(a_zeros, per_token)
    b_sums: row_values(b_sums, 1)
    m: i32(m)
    n: i32(n)

variants:
  wgmma_swapped:
    extends: wgmma
    defines: {SWAP: 1, PINGPONG: 0, CLUSTER_N: 1}
    params:
      TILE_M: [8, 16, 32, 48, 64, 80, 96, 144, 160, 192]
      TILE_N: [64, 128, 256]
      STAGES: [3, 4, 5, 6, 8, 10, 12, 16]
      CLUSTER_M: [1, 2]
      SPLIT_K: {values: [1, 2, 3, 4, 6, 8], scope: runtime}
      LEAD: {values: [2, 6], scope: runtime}
    default: {TILE_M: 32, TILE_N: 64, STAGES: 12}
    fast: {TILE_M: 16, TILE_N: 64, STAGES: 8, CLUSTER_M: 1}
    let:
      tile_rows: TILE_N
      tile_columns: TILE_M
      across_m: 1
      covers: m <= TILE_M < max(2 * m, 9) and TILE_M <= 96 and multicast == 1
      fits: 64 < m <= 1024 and divides_m_evenly
    require: [fits_registers, fits_shared, split_has_cluster, partial_sums_fit, split_has_work, few_enough_tiles, few_tiles_of_rows]
    consider:
      - covers or fits: the tile should just cover a small M, or divide M more evenly than tiles of 128 rows do
      - deeper_bytes > max_shared or STAGES == 16 or (covers and (shared_bytes <= half_an_sm < deeper_bytes or STAGES == 6 and shared_bytes < 80000)):
          only the deepest ring that fits an SM or, for a small M, one that fits half
      - enough_to_multicast
      - feeds_tensor_cores
      - grid_blocks * 10 >= min(sms, cdiv(n, 64) * cdiv(m, 96)) * 7: too many SMs would be idle
      - room_for_next_kernel
    tensor_maps:
      d_map: {tensor: d, shape: "1, m, n", strides: "m * stride(d, 0), stride(d, 0), 1", box: "1, chunk, 16", swizzle: 32}

  wgmma:
    targets: sm90
    source: wgmma.cu
    entry: gemm_w8a8_wgmma
    summation: {family: wgmma, when: SPLIT_K == 1}
    defines: {SWAP: 0, STORE_BUFFERS: {value: STORE_BUFFERS}}
    params:
      TILE_M: [64, 128, 256]
      TILE_N: [32, 48, 64, 96, 112, 128, 160, 192, 224, 256]
      PINGPONG: [0, 1]
      STAGES: [3, 4, 5, 6, 8, 10, 12, 16]
      CLUSTER_M: [1, 2]
      CLUSTER_N: [1, 2]
      SPLIT_K: {values: [1, 2, 3, 4], scope: runtime}
      RASTER: {values: [m, n], scope: runtime}
      LEAD: {values: [2, 6], scope: runtime}
    default: {TILE_M: 128, TILE_N: 128, STAGES: 6, CLUSTER_M: 2}
    fast: {TILE_M: 128, TILE_N: 128, PINGPONG: 0, STAGES: 6, CLUSTER_M: 1, CLUSTER_N: 1}
    let:
      # Shared memory, as in layout.cuh. A warp does with one store buffer if two would cost the ring a stage.
      scale_bytes: 0
      slot_bytes: 8 * TILE_N + 4 * TILE_M + zero_points * 4 * (TILE_N + TILE_M) + 16
      buffer_bytes: warps * 16 * chunk * output_size
      least_bytes: buffer_bytes + (1 + PINGPONG) * slot_bytes + 8 * team_warps
      STORE_BUFFERS: 2 if STAGES * stage_bytes + least_bytes + buffer_bytes <= 227 * 1024 else 1
      other_bytes: least_bytes + (STORE_BUFFERS - 1) * buffer_bytes
      # The cost model is the 16-bit GEMM's, since a byte of K takes the same time.
      depth: cdiv(tiles, resident_clusters * (min(occupancy, 2) if SPLIT_K > 1 else 1)) * k / (2 * SPLIT_K)
      padding: (tiles_m * TILE_M * CLUSTER_M - m) / CLUSTER_M / (tiles_m if waves > 1 else 1)
      tensor_us: depth * 2 * tile_rows * (1.21 * tile_columns + (34 if consumers == 1 else 0)) / tensor_rate
      feed_us: depth * (TILE_M / CLUSTER_N + TILE_N / CLUSTER_M + 1.44 * padding) / 47000
      latency_us: 1.27 * depth / (STAGES * 64)
      memory_us: 1.18 * bytes / bandwidth
    require: [fits_registers, fits_shared, split_has_cluster, partial_sums_fit, split_has_work, few_enough_tiles]
    consider:
      - deeper_bytes > max_shared or STAGES == 16 or (shared_bytes <= half_an_sm < deeper_bytes and STAGES >= 6):
          only the deepest ring that fits an SM, or half of one
      - not PINGPONG or (accumulators == 128 and waves > 1): taking turns needs the largest tiles, and several of them
      - (TILE_M < 256 or TILE_N == 128) and (TILE_M > 64 or TILE_N <= 128): a tile so far from square seldom wins
      - CLUSTER_N == 1 or TILE_M > TILE_N: a cluster should share the larger operand, or the weights
      - little_padding
      - enough_to_multicast
      - feeds_tensor_cores
      - m > 32 or TILE_N == 32: swapped operands suit this M
      - grid_blocks * 10 >= min(sms, cdiv(m, 64) * cdiv(n, 32)) * 7: too many SMs would be idle
      - raster_matters
      - room_for_next_kernel
    cost: limits_us + 2.9 + ((SPLIT_K - 1) + (0 if PINGPONG else 0.15 * waves)) * TILE_M * TILE_N / 8000
    tensor_maps:
      a_map: {tensor: a, shape: "1, m, k", strides: "m * stride(a, 0), stride(a, 0), 1", box: "1, TILE_M // CLUSTER_N, 128", swizzle: 128}
      b_map: {tensor: b, shape: "1, n, k", strides: "n * stride(b, 0), stride(b, 0), 1", box: "1, TILE_N // CLUSTER_M, 128", swizzle: 128}
      d_map: {tensor: d, shape: "1, m, n", strides: "m * stride(d, 0), stride(d, 0), 1", box: "1, 16, chunk", swizzle: 2 * chunk}
    grid: grid_blocks
    block: threads
    cluster: multicast * SPLIT_K
    shared: shared_bytes
    pdl: true
    args: a_map, b_map, d_map, row_scales(), i32(k), launch_params(), bool(across_m)

  wgmma_stream_k:
    extends: wgmma
    defines: {STREAM_K: 1, PINGPONG: 0}
    params:
      TILE_M: [128, 256]
      TILE_N: [128, 192, 256]
      STAGES: [4, 5, 6]
      CLUSTER_M: [1, 2]
      CLUSTER_N: [1, 2]
      RASTER: {values: [m, n], scope: runtime}
    default: {TILE_M: 128, TILE_N: 256, STAGES: 4, CLUSTER_M: 2}
    fast: {TILE_M: []}
    let:
      SPLIT_K: 1
      k_steps: cdiv(k, 128)
      depth: 64 * stream_steps
      padding: (tiles_m * TILE_M * CLUSTER_M - m) / CLUSTER_M / tiles_m
      grid_blocks: workers * multicast
    require:
      - fits_registers
      - fits_shared
      - few_enough_tiles
      - q_dtype == 'i8' or accumulators <= 64: promoted sums leave too few registers to add up the pieces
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
    args: a_map, b_map, d_map, row_scales(), i32(k), stream_params(), bool(across_m)

  mma_few_rows:
    extends: mma
    params:
      TILE_M: [16, 32]
      TILE_N: [64, 128, 256]
      K_BYTES: [128]
      WARP_M: [16, 32]
      WARP_N: [32, 64]
      STAGES: [3, 4, 6]
      SPLIT_K: {values: [1, 2, 3, 4, 6, 8], scope: runtime}
    default: {TILE_M: 32, TILE_N: 64, WARP_M: 16, WARP_N: 32, STAGES: 4}
    require: [mma_has_type, mma_warps, fits_shared, mma_split_has_work, few_enough_tiles, few_tiles_of_rows]

  mma:
    targets: sm80+
    source: mma.cu
    entry: gemm_w8a8_mma
    summation: {family: mma, when: SPLIT_K == 1}
    params:
      TILE_M: [64, 128, 256]
      TILE_N: [64, 128, 256]
      K_BYTES: [64, 128]
      WARP_M: [32, 64]
      WARP_N: [32, 64]
      STAGES: [2, 3, 4]
      SPLIT_K: {values: [1, 2, 3, 4, 6, 8], scope: runtime}
    default: {TILE_M: 128, TILE_N: 128, K_BYTES: 128, WARP_M: 64, WARP_N: 32, STAGES: 3}
    let:
      warps: (TILE_M // WARP_M) * (TILE_N // WARP_N)
      shared_bytes: STAGES * (TILE_M + TILE_N) * K_BYTES
      tiles: cdiv(m, TILE_M) * cdiv(n, TILE_N)
      depth: cdiv(blocks, sms) * k / (2 * SPLIT_K)
      tensor_us: depth * 2 * TILE_M * TILE_N * (1.51 + 18.3 / WARP_M + 18.3 / WARP_N) / tensor_rate
      feed_us: depth * (TILE_M + TILE_N) / 39000
      latency_us: 0.95 * cdiv(blocks, sms * occupancy) * k / (SPLIT_K * (STAGES - 1) * K_BYTES)
      memory_us: 1.17 * bytes / bandwidth
    require: [mma_has_type, mma_warps, fits_shared, mma_split_has_work, few_enough_tiles]
    consider:
      - target != 'sm90': wgmma is faster on sm90
      - WARP_M >= min(TILE_M, 32) and (warps == 4 or WARP_M == 64): small warp tiles waste shared-memory bandwidth
      - K_BYTES == 128 or (STAGES == 4 and WARP_M * WARP_N == 4096): a short K tile is for large tiles in small memories
      - TILE_M < 2 * max(m, 9) and 4 * TILE_M >= min(m, 512): the tile does not suit this M
      - SPLIT_K == 1 or sms // 2 < tiles * SPLIT_K <= 2 * sms: split-K should fill the GPU once or twice
    cost: limits_us + 3.3 + (SPLIT_K > 1) * SPLIT_K * TILE_M * TILE_N / 7500
    workspaces:
      parts: {kind: scratch, bytes: 4 * tiles * SPLIT_K * TILE_M * TILE_N if SPLIT_K > 1 else 0}
      arrivals: {kind: self_resetting, bytes: 4 * tiles if SPLIT_K > 1 else 0}
    grid: tiles, SPLIT_K
    block: 32 * warps
    shared: shared_bytes
    args: matrix(a), matrix(b), matrix(d), row_scales(), i32(k), parts, arrivals
