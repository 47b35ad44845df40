# D = A * B[group]^T for mixtures of experts, in block-scaled e4m3 or in bf16. docs/fp8.md explains the layouts.
format: 2
name: gemm_grouped
fragments: [gemm/block.yaml, ../gemm_fp8/reference.yaml]
problem:
  layout: [contiguous, masked, offsets]
  dtype: {type: [e4m3, bf16], borrows: true}
  groups: int
  m: hint  # the rows that a group has on average
  n: int
  k: int
  # Rows in the buffers: of each group if masked, or else in all. The default is what the tuner uses.
  rows:
    type: int
    selects: false
    default: (round_up(m + m // 2, 64) if groups > 1 else m) if layout == 'masked' else groups * (m if layout == 'offsets' else round_up(m, 128))
tensors:
  a: {type: "in dtype[rows, k]", strides: [any, 1], align: 16, when: layout != 'masked', fill: "normal(0, 128 if dtype == 'e4m3' else 1)"}
  a_scales:
    type: in f32[rows, cdiv(k, 128)]
    strides: any(1), any(round_up(rows, 4))
    when: layout != 'masked' and dtype == 'e4m3'
    fill: ../gemm_fp8/inputs.py:scales
  masked_a: {extends: a, type: "in dtype[groups, rows, k]", strides: [any, any, 1], when: layout == 'masked'}
  masked_a_scales:
    extends: a_scales
    type: in f32[groups, rows, cdiv(k, 128)]
    strides: any(round_up(rows, 4) * cdiv(k, 128)), any(1), any(round_up(rows, 4))
    when: layout == 'masked' and dtype == 'e4m3'
  b: {type: "in dtype[groups, n, k]", strides: [any, any, 1], align: 16, fill: "normal(0, 128 if dtype == 'e4m3' else 1)"}
  b_scales: {extends: a_scales, type: "in f32[groups, cdiv(n, 128), cdiv(k, 128)]", strides: [any, any, any], when: dtype == 'e4m3'}
  row_groups: {type: "in i32[rows]", when: layout == 'contiguous'}
  counts: {type: "in i32[groups]", when: layout == 'masked'}
  offsets: {type: "in i32[groups + 1]", when: layout == 'offsets'}
  d: {type: "out bf16[rows, n]", strides: [any, 1], align: 16, when: layout != 'masked'}
  masked_d: {type: "out bf16[groups, rows, n]", strides: [any, any, 1], align: 16, when: layout == 'masked'}
require:
  - max(rows, n, k) <= 2**30 and 1 <= groups <= 65535: sizes are limited to 2^30, and groups to 1 through 65,535
  - k > 0 and k * sizeof(dtype) % 16 == 0 and n % 8 == 0: K must be a positive multiple of 16 bytes, and N a multiple of 8
  - (stride(a, 0) | stride(masked_a, 0) | stride(masked_a, 1) | stride(b, 0) | stride(b, 1)) * sizeof(dtype) % 16 == 0:
      rows of A and B must be a multiple of 16 bytes apart
  - (stride(d, 0) | stride(masked_d, 0) | stride(masked_d, 1)) % 8 == 0: rows of D must be a multiple of 16 bytes apart
work:
  flops: 2 * groups * m * n * k
  bytes: groups * ((m + n) * k * sizeof(dtype) + 2 * m * n)
inputs: inputs.py:grouping
reference:
  source: ../gemm_fp8/reference.cu
  defines: {GROUPED: 1}
  let:
    tiles: cdiv(rows, 64) * cdiv(n, 64)
  entry: scaled_reference
  grid: tiles, groups
  block: 16, 16
  launches:
    # Rows in no group are unspecified (1), except by offsets, where they must stay unchanged (2).
    - {when: layout == 'masked', entry: mark_all, grid: 1024, block: 256, args: "marks(masked_d), i64(groups * rows * n), i32(1)"}
    - {when: layout != 'masked', entry: mark_all, grid: 1024, block: 256, args: "marks(d), i64(rows * n), i32(2 if layout == 'offsets' else 1)"}
    - when: layout == 'masked'
      args:
        - batched_operand(masked_a, masked_a_scales), batched_operand(b, b_scales)
        - masked_d, scale(masked_d), i64(rows), i64(n), i64(k), counts, marks(masked_d)
    - when: layout == 'contiguous'
      args: operand(a, a_scales), batched_operand(b, b_scales), d, scale(d), i64(rows), i64(n), i64(k), row_groups, marks(d)
    - when: layout == 'offsets'
      args: operand(a, a_scales), batched_operand(b, b_scales), d, scale(d), i64(rows), i64(n), i64(k), offsets, marks(d)
tolerance:
  relative: 1 / 256
  of_scale: 0.01 if dtype == 'e4m3' else 0.0005 * (1 + k / 16384)
peers:
  cublaslt_per_group: peers.py:cublaslt_per_group
  deepgemm: peers.py:deepgemm

variants:
  wgmma:
    targets: sm90
    source: wgmma.cu
    entry: gemm_grouped_wgmma
    defines: {PINGPONG: 0, SWAP: 0, CLUSTER_N: 1}
    params:
      TILE_M: [64, 128]
      TILE_N: [64, 128, 192, 256]
      SLICED: [0, 1]
      STORE_BUFFERS: [1, 2, 4]
      STAGES: [3, 4, 5, 6, 8, 12]
      CLUSTER_M: [1, 2]
      RASTER: {values: [m, n], scope: runtime}
    default: {TILE_M: 128, TILE_N: 128, STORE_BUFFERS: 2, STAGES: 5}
    fast: {TILE_M: 128, TILE_N: 128, SLICED: 0, STORE_BUFFERS: 2, STAGES: 5, CLUSTER_M: 1}
    let:
      box_k: 128 // sizeof(dtype)
      scale_bytes: 4 * (TILE_M + 16) if dtype == 'e4m3' else 0
      tiles_m: cdiv(rows, TILE_M * CLUSTER_M)
      # No spread of the rows over the groups needs more tiles than this.
      most_tiles: (groups * tiles_m if layout == 'masked' else tiles_m + (groups if layout == 'offsets' else 0)) * cdiv(n, TILE_N)
      # The cost model is gemm_fp8's, with each expert's rows padded to whole tiles and its weights read once.
      waves: cdiv(groups * cdiv(m, TILE_M * CLUSTER_M) * cdiv(n, TILE_N), resident_clusters(CLUSTER_M))
      tensor_us: waves * k * 2 * tile_rows * (1.39 * tile_columns + (103 if warps == 4 else 22)) / tensor_rate
      feed_us: waves * k * sizeof(dtype) * (TILE_M + TILE_N / CLUSTER_M) / 82000
      latency_us: 0.94 * waves * k / (STAGES * box_k)
      memory_us: 1.09 * groups * ((m + n) * k * sizeof(dtype) + 2 * m * n) / bandwidth
    require:
      - fits_registers
      - fits_shared
      - layout != 'contiguous' or 128 % TILE_M == 0: a tile must lie within one group
      - not SLICED or TILE_N in (192, 256): only wide tiles are sliced
      - most_tiles < 2**29: there are too many tiles
    consider:
      - deeper_bytes > max_shared or STAGES == 12: only the deepest ring that fits
      - STORE_BUFFERS == 2 or (accumulators >= 96 and chunk == 64): only large tiles trade stages for store buffers
      - TILE_M * CLUSTER_M < 2 * max(m, 33): half of the tile would be padding
      - TILE_M * TILE_N >= min(m, 128) * (96 if m < 2048 else 128) and (TILE_M > 64 or m < 512): the tile is too small
      - not SLICED or TILE_M == 128: a small tile leaves little to gain by slicing
      - raster_needs_many_rows
    cost: limits_us + 3.2 + 0.4 * waves * TILE_M * TILE_N / 16384
    tensor_maps:
      a_map: {tensor: a, shape: "1, rows, k", strides: "rows * stride(a, 0), stride(a, 0), 1", box: "1, TILE_M, box_k", swizzle: 128}
      masked_a_map: {tensor: masked_a, box: "1, TILE_M, box_k", swizzle: 128}
      b_map: {tensor: b, box: "1, (64 if SLICED else TILE_N) // CLUSTER_M, box_k", swizzle: 128}
      d_map: {tensor: d, shape: "1, rows, n", strides: "rows * stride(d, 0), stride(d, 0), 1", box: "1, 16, chunk", swizzle: 2 * chunk}
      masked_d_map: {tensor: masked_d, box: "1, 16, chunk", swizzle: 2 * chunk}
    grid: min(most_tiles * (TILE_N // 64 if SLICED else 1), resident_clusters(CLUSTER_M)) * CLUSTER_M
    block: threads
    cluster: CLUSTER_M
    shared: shared_bytes
    pdl: true
    launches:
      - when: layout == 'masked'
        args:
          - masked_a_map, b_map, masked_d_map, batched_matrix(masked_a_scales), batched_matrix(b_scales)
          - masked_d, i64(0), counts, i32(rows), i32(groups), i32(n), i32(k), bool(across_m)
      - when: layout == 'contiguous'
        args:
          - a_map, b_map, d_map, matrix(a_scales), batched_matrix(b_scales)
          - d, i64(stride(d, 0)), row_groups, i32(rows), i32(groups), i32(n), i32(k), bool(across_m)
      - when: layout == 'contiguous'
        source: unaligned.cu
        entry: gemm_grouped_unaligned
        grid: cdiv(rows, 128), min(cdiv(sms, cdiv(rows, 128)), cdiv(n, 64))
        block: 256
        cluster: 1
        shared: 0
        args:
          - matrix(a), batched_matrix(b), matrix(a_scales), batched_matrix(b_scales), matrix(d)
          - row_groups, i32(rows), i32(groups), i32(n), i32(k), i32(TILE_M)
      - when: layout == 'offsets'
        args:
          - a_map, b_map, d_map, matrix(a_scales), batched_matrix(b_scales)
          - d, i64(stride(d, 0)), offsets, i32(rows), i32(groups), i32(n), i32(k), bool(across_m)

  wgmma_swapped:
    extends: wgmma
    defines: {SWAP: 1, STORE_BUFFERS: 2, CLUSTER_M: 1}
    params:
      TILE_M: [16, 32, 48, 64]
      TILE_N: [64, 128, 256]
      STAGES: [3, 4, 5, 6, 8, 12]
    default: {TILE_M: 32, TILE_N: 128, STAGES: 8}
    fast: {TILE_M: []}
    let: {tile_rows: TILE_N, tile_columns: TILE_M, across_m: 1, SLICED: 0}
    consider:
      - 60000 <= shared_bytes and (STAGES != 5 or deeper_bytes > max_shared): too little would be in flight
      - m <= 64 and m <= TILE_M <= max(2 * m, 16): the tile should cover most groups' rows
    tensor_maps:
      d_map: {tensor: d, shape: "1, rows, n", strides: "rows * stride(d, 0), stride(d, 0), 1", box: "1, chunk, 16", swizzle: 32}
      masked_d_map: {tensor: masked_d, box: "1, chunk, 16", swizzle: 32}
