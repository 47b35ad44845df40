# D = A * B^T with fp32 accumulation. docs/gemm.md explains the variants and their tunables.
format: 2
name: gemm
fragments: gemm/block.yaml
problem:
  batch: {type: int, default: 1}
  m: int
  n: int
  k: int
  dtype: {type: [bf16, f16, f32, tf32], borrows: true}
  # How D = A * B^T reads as a product of row-major matrices: nt has K dense in both, and tn has M and N dense.
  layout:
    type: [nt, nn, tn, tt]
    borrows: true
    from_strides: >-
      ('tn' if stride(b, 1) == 1 != stride(b, 2) else 'tt') if stride(a, 1) == 1 != stride(a, 2)
      else ('nn' if stride(b, 1) == 1 != stride(b, 2) else 'nt')
batch_sizes: m
specialize: {key: epilogue, hook: "../epilogue/specialize.py:specialize"}
tensors:
  a:
    type: in dtype[batch, m, k]
    strides: any, any(1 if layout in ('tn', 'tt') else k), any(m if layout in ('tn', 'tt') else 1)
    batched: true
  b:
    type: in dtype[batch, n, k]
    strides: any, any(1 if layout in ('nn', 'tn') else k), any(n if layout in ('nn', 'tn') else 1)
    batched: true
  d: {type: "out dtype[batch, m, n]", strides: [any, any, 1], batched: true}
require:
  - max(batch, m, n, k) <= 2**30: sizes are limited to 2^30
work:
  flops: 2 * batch * m * n * k
  bytes: bytes
reference:
  source: reference.cu
  entry: gemm_reference
  grid: batch * cdiv(m, 64) * cdiv(n, 64)
  block: 16, 16
  args: batched_matrix(a), batched_matrix(b), d, i64(m), i64(n), i64(k), f64(error * sqrt(k))
tolerance:
  # Half a unit in the last place, for the final rounding.
  relative: 1 / 256 if dtype == 'bf16' else 1 / 2048 if dtype == 'f16' else 1 / 2**24
  of_scale: error
peers:
  cublas: peers.py:cublas

let:
  size: sizeof(dtype)
  output_size: size
  scale_bytes: 0
  bytes: size * batch * (m * k + n * k + m * n)
  # The error allowed for the order of the fp32 sums, and for tf32's rounding of the inputs.
  error: (2 + sqrt(k)) / 2**21 if dtype == 'f32' else (0.003 if dtype == 'tf32' else 0.0005) * (1 + k / 16384)
  a_transposed: layout in ('tn', 'tt')
  b_transposed: layout in ('nn', 'tn')
  a_pitch: stride(a, 2) if a_transposed else stride(a, 1)
  b_pitch: stride(b, 2) if b_transposed else stride(b, 1)
  # From one matrix of the batch to the next. A batch of one has no stride of its own.
  a_step: stride(a, 0) if batch > 1 else a_pitch
  b_step: stride(b, 0) if batch > 1 else b_pitch
  d_step: stride(d, 0) if batch > 1 else stride(d, 1)
rules:
  not_fp32: {dtype != 'f32': tensor cores would round fp32 inputs}
  dense_axes:
    (stride(a, 1) if a_transposed else stride(a, 2)) == 1 == (stride(b, 1) if b_transposed else stride(b, 2)):
      A and B must each have a dense axis
  aligned_rows:
    min(align(a), align(b)) >= 16 and (a_pitch | a_step | b_pitch | b_step) * size % 16 == 0:
      rows of A and B must start on 16-byte boundaries
  whole_vectors:
    ((m if a_transposed else k) | (n if b_transposed else k)) * size % 16 == 0 and n % 2 == 0:
      the dense axes must be multiples of 16 bytes, and N of 2
  aligned_pairs:
    align(d) >= 2 * size and (stride(d, 1) | d_step) % 2 == 0: rows of D must start on pairs of elements
  split_has_work:
    SPLIT_K == 1 or (tiles <= 4 * sms and SPLIT_K <= cdiv(k * size, K_BYTES)): split-K is for few tiles with K to share
  enough_to_multicast:
    CLUSTER_M <= cdiv(m, TILE_M) and CLUSTER_N <= cdiv(n, TILE_N) and (multicast == 1 or m > 64): too little to share
  feeds_tensor_cores:
    m <= 512 or TILE_M * TILE_N >= min(128 * 96, batch * m * n // (2 * sms)): the tile is too small to feed the tensor cores
  largest_tiles_pair_up:
    accumulators <= 128 or (m > 128 and multicast == 2): the largest tiles are for many rows, in clusters of two

variants:
  wgmma:
    targets: sm90
    source: wgmma.cu
    entry: gemm_wgmma
    summation: {family: wgmma, when: SPLIT_K == 1}
    defines: {SWAP: 0, STORE_BUFFERS: 2}
    params:
      TILE_M: [64, 128, 256]
      TILE_N: [16, 32, 48, 64, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256]
      PINGPONG: [0, 1]
      STAGES: [3, 4, 5, 6, 8, 12]
      CLUSTER_M: [1, 2]
      CLUSTER_N: [1, 2]
      SPLIT_K: {values: [1, 2, 3, 4], scope: runtime}
      RASTER: {values: [m, n], scope: runtime}
      LEAD: {values: [2, 6], scope: runtime}
    default: {TILE_M: 64, TILE_N: 192, PINGPONG: 0, STAGES: 6, CLUSTER_M: 2, CLUSTER_N: 2, SPLIT_K: 1, RASTER: n}
    fast: {TILE_M: 128, TILE_N: 128, STAGES: [6, 5, 4, 3], CLUSTER_M: 1, CLUSTER_N: 1}
    let:
      box_k: 128 // size
      tiles: batch * tiles_m * tiles_n
      # The cost model.
      depth: cdiv(tiles, resident_clusters * (min(occupancy, 2) if SPLIT_K > 1 else 1)) * k * size / (2 * SPLIT_K)
      tensor_us: depth * 2 * tile_rows * (1.21 * tile_columns + (34 if consumers == 1 else 0)) / tensor_rate
      feed_us: depth * (TILE_M / CLUSTER_N + TILE_N / CLUSTER_M) / 47000
      latency_us: 1.27 * depth / (STAGES * 64)
      memory_us: 1.18 * bytes / bandwidth
    require:
      - accumulators <= (128 if PINGPONG else 160): the tile does not fit the consumers' registers
      - fits_shared
      - TILE_M // CLUSTER_N >= 8 and TILE_N // CLUSTER_M % 8 == 0: a multicast slice is whole groups of 8 rows
      - SPLIT_K == 1 or (multicast == 1 and not PINGPONG): split-K has the cluster and both consumers to itself
      - partial_sums_fit
      - SPLIT_K == 1 or (tiles * SPLIT_K <= sms and SPLIT_K <= cdiv(k, box_k)): split-K is for one wave with K to share
      - not_fp32
      - size == 2 or layout == 'nt': wgmma transposes only 16-bit elements
      - (TILE_M * a_transposed | TILE_N * b_transposed) % 64 == 0: a transposed tile is whole boxes of 64
      - k > 0 and (n | k * (layout != 'tn')) * size % 16 == 0: N and K must be multiples of 16 bytes
      - batch * cdiv(m, 8) * cdiv(n, 16) < 2**31: there are too many tiles
      - dense_axes
      - aligned_rows
      - align(d) >= 16 and (stride(d, 1) | d_step) * size % 16 == 0: rows of D must start on 16-byte boundaries
    consider:
      - deeper_bytes > max_shared or STAGES == 12 or shared_bytes <= half_an_sm < deeper_bytes:
          only the deepest ring that fits an SM, or half of one
      - not PINGPONG or (accumulators >= 96 and waves > 1): taking turns needs large tiles, and several of them
      - little_padding
      - enough_to_multicast
      - feeds_tensor_cores
      - largest_tiles_pair_up
      - m <= 512 or shared_bytes > half_an_sm or waves == 1: a long kernel gains nothing by leaving room for the next
      - m > 64 or (m > 16 and TILE_M == 64) or TILE_N in (32, 64): swapped operands suit this M
      - grid_blocks * 10 >= min(sms, batch * cdiv(m, 64) * cdiv(n, 32)) * 7: too many SMs would be idle
      - raster_matters
      - room_for_next_kernel
    cost: limits_us + 2.9 + (SPLIT_K - 1) * TILE_M * TILE_N / 8000
    tensor_maps:
      a_map:
        tensor: a
        shape: batch, k if a_transposed else m, m if a_transposed else k
        strides: a_step, a_pitch, 1
        box: 1, (64 if a_transposed else TILE_M) // CLUSTER_N, box_k
        swizzle: 128
      b_map:
        tensor: b
        shape: batch, k if b_transposed else n, n if b_transposed else k
        strides: b_step, b_pitch, 1
        box: 1, (64 if b_transposed else TILE_N) // CLUSTER_M, box_k
        swizzle: 128
      d_map: {tensor: d, shape: "batch, m, n", strides: "d_step, stride(d, 1), 1", box: "1, 16, chunk", swizzle: chunk * size}
      # For an operand's last rows. A transposed one is loaded without it.
      a_tail_map:
        tensor: a
        shape: batch, k if a_transposed else m, m if a_transposed else k
        strides: a_step, a_pitch, 1
        box: 1, (m - 1) % (TILE_M // CLUSTER_N) + 1, box_k
        swizzle: 128
      b_tail_map:
        tensor: b
        shape: batch, k if b_transposed else n, n if b_transposed else k
        strides: b_step, b_pitch, 1
        box: 1, (n - 1) % (TILE_N // CLUSTER_M) + 1, box_k
        swizzle: 128
        promotion: 128
    grid: grid_blocks
    block: threads
    cluster: multicast * SPLIT_K
    shared: shared_bytes
    pdl: true
    args: a_map, b_map, d_map, a_tail_map, b_tail_map, i32(batch), i32(m), i32(n), i32(k), launch_params(), bool(across_m)

  wgmma_swapped:
    extends: wgmma
    defines: {SWAP: 1, PINGPONG: 0}
    params:
      TILE_M: [8, 16, 32, 48, 64, 80, 96, 112, 144, 160, 176, 192, 208, 224]
      TILE_N: [64, 128, 256]
      STAGES: [3, 4, 5, 6, 8, 12]
      CLUSTER_M: [1, 2]
      CLUSTER_N: [1, 2]
      SPLIT_K: {values: [1, 2, 3, 4, 6, 8], scope: runtime}
      LEAD: {values: [2, 6], scope: runtime}
    default: {TILE_M: 16, TILE_N: 64, STAGES: 8, CLUSTER_M: 1, CLUSTER_N: 1, SPLIT_K: 1}
    fast: {TILE_M: []}
    let:
      tile_rows: TILE_N
      tile_columns: TILE_M
      across_m: 1
      covers: m <= TILE_M < max(2 * m, 9) and TILE_M <= 96 and multicast == 1
      fits: 64 < m <= (4096 if accumulators > 128 else 2048) and multicast <= 2 and divides_m_evenly
    consider:
      - covers or fits: the tile should just cover a small M, or divide M more evenly than tiles of 128 rows do
      - deeper_bytes > max_shared or STAGES == 12 or (covers and (shared_bytes <= half_an_sm < deeper_bytes or shared_bytes < 80000)):
          only the deepest ring that fits an SM or, for a small M, one that fits half
      - enough_to_multicast
      - feeds_tensor_cores
      - largest_tiles_pair_up
      - grid_blocks * 10 >= min(sms, batch * cdiv(n, 64) * cdiv(m, 96)) * 7: too many SMs would be idle
      - room_for_next_kernel
    tensor_maps:
      b_map:
        tensor: b
        shape: batch, k if b_transposed else n, n if b_transposed else k
        strides: b_step, b_pitch, 1
        box: 1, (64 if b_transposed else TILE_N) // CLUSTER_M, box_k
        swizzle: 128
        promotion: 128  # L2 could drop the next stage's marked bytes before they were read
      d_map: {tensor: d, shape: "batch, m, n", strides: "d_step, stride(d, 1), 1", box: "1, chunk, 16", swizzle: 16 * size}

  wgmma_stream_k:
    extends: wgmma
    defines: {STREAM_K: 1, PINGPONG: 0}
    params:
      TILE_M: [128, 256]
      TILE_N: [128, 192, 256]
      STAGES: [4, 6]
      CLUSTER_M: [1, 2]
      CLUSTER_N: [1, 2]
      RASTER: {values: [m, n], scope: runtime}
    default: {TILE_M: 128, TILE_N: 256, STAGES: 4, CLUSTER_M: 2, CLUSTER_N: 1, RASTER: m}
    fast: {TILE_M: []}
    let:
      SPLIT_K: 1
      k_steps: cdiv(k, box_k)
      depth: 64 * stream_steps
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
    args: a_map, b_map, d_map, a_tail_map, b_tail_map, i32(batch), i32(m), i32(n), i32(k), stream_params(), bool(across_m)

  mma:
    targets: sm80+
    source: mma.cu
    entry: gemm_mma
    summation: {when: SPLIT_K == 1}
    params:
      TILE_M: [16, 32, 64, 128, 256]
      TILE_N: [64, 128, 256]
      K_BYTES: [64, 128]
      WARP_M: [16, 32, 64]
      WARP_N: [32, 64]
      STAGES: [2, 3, 4]
      SPLIT_K: {values: [1, 2, 3, 4, 5, 6, 7], scope: runtime}
    default: {TILE_M: 128, TILE_N: 128, K_BYTES: 128, WARP_M: 64, WARP_N: 32, STAGES: 3, SPLIT_K: 1}
    fast: {TILE_M: 128, TILE_N: 128, K_BYTES: 128, WARP_M: 64, WARP_N: 32}
    let:
      warps: (TILE_M // WARP_M) * (TILE_N // WARP_N)
      shared_bytes: STAGES * (TILE_M + TILE_N) * K_BYTES
      tiles: batch * cdiv(m, TILE_M) * cdiv(n, TILE_N)
      depth: cdiv(blocks, sms) * k * size / (2 * SPLIT_K)
      tensor_us: depth * 2 * TILE_M * TILE_N * (1.51 + 18.3 / WARP_M + 18.3 / WARP_N) / tensor_rate
      feed_us: depth * (TILE_M + TILE_N) / 39000
      latency_us: 0.95 * cdiv(blocks, sms * occupancy) * k * size / (SPLIT_K * (STAGES - 1) * K_BYTES)
      memory_us: 1.17 * bytes / bandwidth
    require:
      - WARP_M <= TILE_M and 4 <= warps <= 8: a block has 4 or 8 warps
      - fits_shared
      - split_has_work
      - not_fp32
      - whole_vectors
      - dense_axes
      - aligned_rows
      - aligned_pairs
    consider:
      - WARP_M >= min(TILE_M, 32) and (warps == 4 or WARP_M == 64): small warp tiles waste shared-memory bandwidth
      - K_BYTES == 128 or (STAGES == 4 and WARP_M * WARP_N == 4096): a short K tile is for large tiles in small memories
      - TILE_M < 2 * max(m, 9) and 4 * TILE_M >= min(m, 512): the tile does not suit this M
      - SPLIT_K == 1 or sms // 2 < tiles * SPLIT_K <= 2 * sms: split-K should fill the GPU once or twice
      - target != 'sm90' or (STAGES >= 3 and SPLIT_K in (1, 4) and WARP_M == min(TILE_M, 64)): wgmma is faster on sm90
    cost: limits_us + 3.3 + (SPLIT_K > 1) * SPLIT_K * TILE_M * TILE_N / 7500
    workspaces:
      parts: {kind: scratch, bytes: 4 * tiles * SPLIT_K * TILE_M * TILE_N if SPLIT_K > 1 else 0}
      arrivals: {kind: self_resetting, bytes: 4 * tiles if SPLIT_K > 1 else 0}
    grid: tiles, SPLIT_K
    block: 32 * warps
    shared: shared_bytes
    args: batched_matrix(a), batched_matrix(b), batched_matrix(d, column_stride=i64(1)), i32(m), i32(n), i32(k), parts, arrivals

  ffma:
    extends: mma
    entry: gemm_ffma
    defines: {EXACT: 1}
    params:
      TILE_M: [16, 32, 64, 128, 256]
      TILE_N: [64, 128, 256]
      K_BYTES: [32, 64, 128]
      WARP_M: [16, 32, 64]
      WARP_N: [16, 32, 64]
      STAGES: [3, 4]
      SPLIT_K: {values: [1, 2, 3, 4, 5, 6, 8, 11, 16], scope: runtime}
    default: {TILE_M: 64, TILE_N: 128, K_BYTES: 64, WARP_M: 64, WARP_N: 32, STAGES: 4, SPLIT_K: 1}
    fast: {TILE_M: 64, TILE_N: 128, K_BYTES: 64, WARP_M: 64, WARP_N: 32}
    let:
      shared_bytes: STAGES * (TILE_M + TILE_N + 12) * K_BYTES  # a line of A, and of each half of B, has 4 words of padding
      # The CUDA cores have a 16th of the tensor cores' rate, and lose issue slots to reading their operands.
      tensor_us: depth * 16 * TILE_M * TILE_N * (1.2 + 2 / WARP_M + 2 / WARP_N) / tensor_rate
    require:
      - dtype == 'f32': the tensor cores are faster for this type
      - WARP_M <= TILE_M and 4 <= warps <= 8: a block has 4 or 8 warps
      - fits_shared
      - split_has_work
      - dense_axes
      - max(a_pitch, b_pitch) < 2**24: offsets within a tile must fit 32 bits
      - n % 2 == 0: N must be even
      - aligned_pairs
    consider:
      - WARP_M >= min(TILE_M, 32) and (warps == 4 or WARP_M * WARP_N >= 2048): small warp tiles waste shared-memory bandwidth
      - (K_BYTES == 32) == (WARP_M * WARP_N == 4096): the loop would be mostly overhead, or too long for the instruction cache
      - STAGES == (3 if K_BYTES == 128 else 4): the ring is too shallow, or leaves room for few blocks
      - TILE_M < 2 * max(m, 9) and 4 * TILE_M >= min(m, 256): the tile does not suit this M
      - SPLIT_K == 1 or sms // 2 < tiles * SPLIT_K <= (7 if TILE_M == 16 else 3) * sms:
          split-K should fill the GPU a few times

  simt:
    targets: [sm80+, amd]
    source: simt.cu
    entry: gemm_simt
    summation: {}
    params:
      TILE_M: [16, 64, 128]
      TILE_N: [32, 64, 128]
    default: {TILE_M: 64, TILE_N: 64}
    consider:
      - dtype == 'f32' or (k | n | m * (layout in ('tn', 'tt'))) % 8 != 0: the tensor cores can take this shape
    # Not fitted: a 32nd of the tensor cores' rate, and less for a small tile.
    cost: 3 + cdiv(blocks, sms) * 2 * k * (TILE_M + 32) * (TILE_N + 32) * 32 / tensor_rate + 4 * (m + n) * k / bandwidth
    grid: batch * cdiv(m, TILE_M) * cdiv(n, TILE_N)
    block: 256
    args: batched_matrix(a), batched_matrix(b), batched_matrix(d, column_stride=i64(1)), i32(m), i32(n), i32(k)

  gemv:
    targets: sm80+
    source: gemv.cu
    entry: gemm_gemv
    params:
      TILE_M: [1, 2, 4, 8]
      TILE_N: [4, 8, 16, 32]
      WARPS: [4, 8, 16]
      STAGES: [1, 2, 3]
    default: {TILE_M: 4, TILE_N: 16, WARPS: 8, STAGES: 1}
    let:
      depth: cdiv(blocks, sms) * k
      tensor_us: depth * 45 * TILE_M * TILE_N / tensor_rate
      feed_us: depth * (TILE_M + TILE_N) / 19000
      latency_us: 0.7 * cdiv(blocks, sms * occupancy) * cdiv(k * TILE_N, 512 * WARPS * STAGES)
      memory_us: 1.1 * bytes / bandwidth
    require:
      - dtype == 'f32': the tensor cores are faster for this type
      - m <= 64: it is for a few rows
      - not a_transposed and (k | n * b_transposed) % 4 == 0: K must be dense in A, and K and B's dense axis multiples of 4
      - TILE_N >= 16 if b_transposed else TILE_N <= 4 * WARPS: a warp would read too little of each row of B
      - a_pitch < 2**30: offsets within a tile must fit 32 bits
      - dense_axes
      - aligned_rows
    consider:
      - TILE_M < 2 * m and (m <= TILE_M or TILE_M == 8): the tile does not suit this M
      - STAGES == 1 or TILE_M <= 2: with more rows, the registers are better spent on more warps
    cost: limits_us + 2
    grid: batch * cdiv(m, TILE_M) * cdiv(n, TILE_N)
    block: 32 * WARPS
    pdl: true
    args: batched_matrix(a), batched_matrix(b), batched_matrix(d, column_stride=i64(1)), i32(m), i32(n), i32(k)
