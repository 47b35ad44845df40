# What the dense, FP8 and grouped GEMMs' manifests share about the Hopper block of block.cuh. The sizes mirror layout.cuh.
# A manifest or a variant replaces any of these with a `let` or a param of the same name.
format: 2
fragments: [operand.yaml, ../stream_k.yaml]
let:
  # The values of the tunables that a variant does not tune.
  PINGPONG: 0
  STORE_BUFFERS: 2
  CLUSTER_M: 1
  CLUSTER_N: 1

  # The tile as wgmma sees it. A swapped variant exchanges the two.
  tile_rows: TILE_M
  tile_columns: TILE_N
  consumers: 2 if PINGPONG or tile_rows > 64 else 1
  warps: 4 * consumers
  team_warps: 4 if PINGPONG else warps
  accumulators: tile_rows * tile_columns // (32 * team_warps)
  threads: 128 * (consumers + 1)

  # Shared memory. A chunk is the columns that a warp stores at a time.
  output_size: 2
  chunk: min(tile_columns & -tile_columns, 128 // output_size)
  operand_bytes: 128 * (TILE_M + TILE_N)
  scale_bytes: 4 * (TILE_M + 16)
  stage_bytes: operand_bytes + scale_bytes + 16
  other_bytes: warps * STORE_BUFFERS * 16 * chunk * output_size + 8 * team_warps
  shared_bytes: STAGES * stage_bytes + other_bytes
  staging_bytes: 0  # an epilogue sets this to what it would use for its inputs
  # The next larger value of STAGES would need at least this.
  deeper_bytes: (STAGES + (1 if STAGES < 6 else STAGES // 3)) * stage_bytes + other_bytes + staging_bytes
  half_an_sm: max_shared // 2 - 512

  # The persistent grid, in tiles of a whole cluster.
  multicast: CLUSTER_M * CLUSTER_N
  tiles_m: cdiv(m, TILE_M * CLUSTER_M)
  tiles_n: cdiv(n, TILE_N * CLUSTER_N)
  tiles: tiles_m * tiles_n
  waves: 1 if SPLIT_K > 1 else cdiv(tiles, resident_clusters)
  # The fewest blocks that finish in that many waves. Any others would only draw power.
  grid_blocks: cdiv(tiles, waves) * multicast * SPLIT_K
  across_m: RASTER == 'm'
  # Whether a swapped tile divides M more evenly than tiles of 128 rows do. TMA takes longer over a row of padding than
  # over a real one, so a last tile that is half empty holds up its wave.
  divides_m_evenly: TILE_M > 64 and tiles_m * CLUSTER_M * (TILE_M - 16) < m and tiles_m * CLUSTER_M * TILE_M < round_up(m, 128)

  # What stream_k.yaml needs, but for `k_steps`.
  workers: resident_clusters
  worker_warps: warps * multicast
  handover_steps: 4

  # A cost model has four limits in microseconds, of which the largest counts most. docs/tuning.md has its method.
  limits_us: sqrt(sqrt(tensor_us**4 + feed_us**4 + latency_us**4 + memory_us**4))
rules:
  fits_registers: {accumulators <= 128: the tile does not fit the consumers' registers}
  fits_shared: {shared_bytes <= max_shared: the stages do not fit shared memory}
  partial_sums_fit:
    SPLIT_K == 1 or cdiv(team_warps, SPLIT_K) * (SPLIT_K - 1) * accumulators * 128 <= STAGES * operand_bytes:
      the partial sums do not fit the stages
  little_padding:
    TILE_M < 2 * max(m, 33) and TILE_N < 2 * max(n, 9): half of the tile would be padding
  deepest_ring: {deeper_bytes > max_shared: only the deepest ring that fits}
  pairs_share_larger_operand:
    multicast == (2 if m > TILE_M or CLUSTER_N == 2 else 1) and (TILE_M < 256 or CLUSTER_M == 1): pairs share the larger operand
  rows_worth_cutting: {m > 128: "memory limits so few rows, however the tiles fall"}
  raster_needs_many_rows: {RASTER == 'm' or m > 2048: the order cannot matter}
  raster_matters: {RASTER == 'm' or (waves > 1 and m > 2048): the order cannot matter}
  room_for_next_kernel: {LEAD == 2 or shared_bytes <= half_an_sm: the next kernel would find no room}
structs:
  launch_params:
    splits: i32(SPLIT_K)
    lead: i32(LEAD)
  stream_params:
    splits: i32(1)
    lead: i32(2)
    stream_k: stream_k()
