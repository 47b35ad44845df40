# D = A * B^T in e4m3, with a scale for each 1 x 128 of A and each 128 x 128 of B. docs/fp8.md explains it.
format: 1
name: gemm_fp8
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
  args:
    - struct(a, a_scales, i64(0), i64(stride(a_scales, 0)), i64(stride(a_scales, 1)))
    - struct(b, b_scales, i64(0), i64(stride(b_scales, 0)), i64(stride(b_scales, 1)))
    - d, scale(d), i64(m), i64(n), i64(k)
# Half a unit in bf16's last place, and the tensor cores' 13 bits of precision within each 128 of K.
tolerance: {relative: 1 / 256, of_scale: 0.01}
peers:
  cublaslt: peers.py:cublaslt
  deepgemm: peers.py:deepgemm
  cutlass: peers.py:cutlass
  humming: peers.py:humming
  flashinfer_swapped: peers.py:flashinfer_swapped

variants:
  wgmma: &wgmma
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
      <<: &wgmma_let
        warps: 8 if rows > 64 else 4
        accumulators: rows * columns // (32 * warps)
        chunk: min(columns & -columns, 64)
        stage_bytes: 128 * (TILE_M + TILE_N) + 4 * (TILE_M + 16) + 16
        other_bytes: warps * (STORE_BUFFERS * 32 * chunk + 8)
        shared_bytes: STAGES * stage_bytes + other_bytes
        staging_bytes: 0  # what an epilogue would like besides
        # The next depth in the list would need more than this.
        deeper_bytes: (STAGES + (1 if STAGES < 6 else STAGES // 3)) * stage_bytes + other_bytes + staging_bytes
        half_an_sm: max_shared // 2 - 512
        multicast: CLUSTER_M * CLUSTER_N
        tiles: cdiv(m, TILE_M * CLUSTER_M) * cdiv(n, TILE_N * CLUSTER_N)
        waves: 1 if SPLIT_K > 1 else cdiv(tiles, resident_clusters)
        grid_blocks: cdiv(tiles, waves) * multicast * SPLIT_K
        # The cost model: four limits in microseconds, of which the largest counts most. docs/tuning.md has its method.
        depth: cdiv(tiles, resident_clusters * (min(occupancy, 2) if SPLIT_K > 1 else 1)) * k / SPLIT_K
        tensor_us: depth * 2 * rows * (1.39 * columns + (103 if warps == 4 else 22)) / tensor_rate
        feed_us: depth * (TILE_M / CLUSTER_N + TILE_N / CLUSTER_M + 0.44 * max(0, TILE_M - m / CLUSTER_M)) / 82000
        latency_us: 0.94 * depth / (STAGES * 128)
        memory_us: 1.09 * (m * k + n * k + 2 * m * n) / bandwidth
      rows: TILE_M
      columns: TILE_N
      across_m: RASTER == 'm'
    require:
      - accumulators <= 128: the tile does not fit the consumers' registers
      - shared_bytes <= max_shared: the stages do not fit shared memory
      - SPLIT_K == 1 or multicast == 1: split-K has the cluster to itself
      - SPLIT_K == 1 or cdiv(warps, SPLIT_K) * (SPLIT_K - 1) * accumulators <= STAGES * (TILE_M + TILE_N):
          the partial sums do not fit the stages
      - SPLIT_K == 1 or (tiles * SPLIT_K <= sms and SPLIT_K <= cdiv(k, 128)): split-K is for one wave with K to share
    consider:
      - deeper_bytes > max_shared or STAGES == 16 or (shared_bytes <= half_an_sm < deeper_bytes and accumulators <= 32):
          only the deepest ring that fits an SM, or half of one
      - STORE_BUFFERS == 2 or (accumulators >= 96 and chunk == 64 and m > 512): only large tiles trade stages for store buffers
      - multicast <= 2: clusters of four leave SMs idle
      - TILE_M < 2 * max(m, 33) and TILE_N < 2 * max(n, 9): half of the tile would be padding
      - &shares
        CLUSTER_M <= cdiv(m, TILE_M) and CLUSTER_N <= cdiv(n, TILE_N) and (multicast == 1 or m > 32): too little to share
      - m <= 512 or TILE_M * TILE_N >= min(128 * 128, m * n // (2 * sms)): the tile is too small to feed the tensor cores
      - m > 32 or TILE_N in (32, 64, 128): swapped operands suit this M
      - grid_blocks * 10 >= min(sms, cdiv(m, 64) * cdiv(n, 32)) * 7: too many SMs would be idle
      - RASTER == 'm' or (waves > 1 and m > 2048): the order cannot matter
      - &room {LEAD == 2 or shared_bytes <= half_an_sm: the next kernel would find no room}
    cost: sqrt(sqrt(tensor_us**4 + feed_us**4 + latency_us**4 + memory_us**4)) + 3.2 + (1.2 * (SPLIT_K - 1) + 0.4 * waves) * TILE_M * TILE_N / 16384
    tensor_maps:
      <<: &wgmma_operands
        a_map: {tensor: a, shape: "1, m, k", strides: "m * stride(a, 0), stride(a, 0), 1", box: "1, TILE_M // CLUSTER_N, 128", swizzle: 128}
        b_map: {tensor: b, shape: "1, n, k", strides: "n * stride(b, 0), stride(b, 0), 1", box: "1, TILE_N // CLUSTER_M, 128", swizzle: 128}
      d_map: {tensor: d, shape: "1, m, n", strides: "m * stride(d, 0), stride(d, 0), 1", box: "1, 16, chunk", swizzle: 2 * chunk}
    grid: grid_blocks
    block: 32 * warps + 128
    cluster: multicast * SPLIT_K
    shared: shared_bytes
    pdl: true
    args:
      - a_map, b_map, d_map
      - struct(a_scales, i64(0), i64(stride(a_scales, 0)), i64(stride(a_scales, 1)))
      - struct(b_scales, i64(0), i64(stride(b_scales, 0)), i64(stride(b_scales, 1)))
      - i32(m), i32(n), i32(k), struct(i32(SPLIT_K), i32(LEAD)), bool(across_m)

  wgmma_swapped:
    <<: *wgmma
    defines: {dtype: e4m3, PINGPONG: 0, SWAP: 1, STORE_BUFFERS: 2, CLUSTER_N: 1}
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
      <<: *wgmma_let
      rows: TILE_N
      columns: TILE_M
      STORE_BUFFERS: 2
      CLUSTER_N: 1
      across_m: 1
      covers: m <= TILE_M < max(2 * m, 9) and TILE_M <= 64 and multicast == 1
      stacked: cdiv(m, TILE_M * CLUSTER_M) * CLUSTER_M
      fits: 64 < m <= 1024 and TILE_M > 64 and stacked * (TILE_M - 16) < m and stacked * TILE_M < round_up(m, 128)
    consider:
      - covers or fits: the tile should just cover a small M, or divide M more evenly than tiles of 128 rows do
      - deeper_bytes > max_shared or (covers and (shared_bytes <= half_an_sm < deeper_bytes or STAGES >= 12 or shared_bytes < 80000)):
          only the deepest ring that fits an SM or, for a small M, one that fits half
      - *shares
      - covers or TILE_N > 64 or waves == 1: one consumer cannot keep the tensor cores busy
      - grid_blocks * 10 >= min(sms, cdiv(n, 64) * cdiv(m, 96)) * 7: too many SMs would be idle
      - *room
    tensor_maps:
      <<: *wgmma_operands
      d_map: {tensor: d, shape: "1, m, n", strides: "m * stride(d, 0), stride(d, 0), 1", box: "1, chunk, 16", swizzle: 32}
