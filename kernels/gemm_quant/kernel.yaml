# Y = X * W + bias, for weights of 2 to 8 bits. docs/quantized.md explains the packing, the variants and their tunables.
format: 2
name: gemm_quant
fragments: [quantized.yaml, stream_k.yaml]
problem:
  m: int
  n: int
  k: int
  dtype: {type: [bf16, f16], borrows: true}
  packing_version: [1]
  weight_format: {type: [integer, mxfp4], borrows: true}
  # The rest describe the packed weight. Every cubin and every table entry serves all their values.
  rows: {type: int, default: "round_up(k, 128)", selects: false}
  rows8: {type: int, default: 0, selects: false}
  rows6: {type: int, default: 0, selects: false}
  rows5: {type: int, default: 0, selects: false}
  rows3: {type: int, default: 0, selects: false}
  rows2: {type: int, default: 0, selects: false}
  rows4: {type: int, default: rows - rows8 - rows6 - rows5 - rows3 - rows2, selects: false}
  group: {type: int, default: 64 if weight_format == 'mxfp4' else 128, selects: false}
  zeros: {type: int, default: 0, selects: false}
  permuted: {type: int, default: 0, selects: false}
  biased: {type: int, default: 0, selects: false}
batch_sizes: m
specialize: {key: epilogue, hook: "../epilogue/specialize.py:specialize"}
tensors:
  x: {type: "in dtype[m, k]", strides: [any, 1]}
  weight: {type: "in u8[cdiv(n, 64), panel_bytes]", align: 16}
  order: {type: "in i32[rows]", align: 16, when: permuted}
  bias: {type: "in dtype[n]", when: biased}
  y: {type: "out dtype[m, n]", strides: [any, 1]}
require:
  - max(m, n) <= 2**30 and 0 < k <= rows <= 2**20: M and N are limited to 2^30, and K to 2^20
  - whole_blocks
  - widths_add_up
  - mxfp4_layout
  - permuted or rows == round_up(k, 128): only a permuted weight has more rows
  - group in (32, 64, 128) and (zeros | permuted | biased) in (0, 1)
work:
  flops: 2 * m * n * k
  bytes: 2 * m * (k + n) + n * column_bits // 8 + n * rows // group * (2 + zeros)
inputs: inputs.py:random_weight
reference:
  source: reference.cu
  entry: gemm_quant_reference
  grid: cdiv(m, 64) * cdiv(n, 64)
  block: 16, 16
  args: x, reference_weights(), bias, y, i64(m), i64(n), i64(k)
tolerance:
  # As for gemm: the reference multiplies by the same 16-bit weights.
  relative: 1 / 256 if dtype == 'bf16' else 1 / 2048
  of_scale: 0.0005 * (1 + k / 16384)
# Humming adds a tile's parts of K in 16 bits. Each rounding is of up to 1/256 of a part, which may be several times the
# usual size of a sum, so peers are allowed 160 times the tolerance of that size.
peer_reference:
  extends: reference
  defines: {FOR_PEERS: 1}
  args: x, reference_weights(), bias, y, i64(m), i64(n), i64(k), scale(y)
peers:
  cublas_bf16: peers.py:cublas_bf16
  torch_int4: peers.py:TorchInt4
  humming: peers.py:Humming
  machete: peers.py:Machete
  marlin: peers.py:Marlin

let:
  widest: 8 if rows8 else 6 if rows6 else 5 if rows5 else 4 if rows4 else 3 if rows3 else 2
  tile_bytes: TILE_N * (16 * widest + groups * (2 + zeros))
  block_bytes: 64 * (16 * widest + groups * (2 + zeros))
  stage_bytes: round_up(256 * TILE_M + tile_bytes, 1024)
  # A stage of 8-bit weights with zero points, in groups of 32. A config with room for this runs every packing.
  largest_stage: round_up(256 * TILE_M + 140 * TILE_N, 1024)
  tiles: cdiv(m, TILE_M) * cdiv(n, TILE_N)
  accumulators: SLABS * TILE_M // 2
  # Whether a first launch must copy X, to permute its columns or to align its rows.
  gathers: permuted or align(x) < 16 or (stride(x, 0) | k) % 8 != 0
  memory_us: 1.36 * (2 * m * (k + n) + n * column_bits / 8) / bandwidth
  gathered_bytes: 2 * m * rows if gathers else 0
rules:
  whole_warpgroups: {TILE_N % (64 * SLABS) == 0 and consumers <= 4: a block has up to four warpgroups that multiply}
  fits_registers:
    accumulators + 24 + 40 * SLABS <= registers and TILE_M // 2 + 30 <= launch_registers: the tile does not fit the registers
  two_stages_fit: {2 * TEAMS * largest_stage <= room or depth >= 2: two stages do not fit shared memory}
  suits_many_rows:
    m > 64 and 3 * cdiv(m, TILE_M) * TILE_M <= 4 * round_up(m, 32): the tile does not suit this M
structs:
  maps(whole, tail): {x: whole, x_tail: tail}
  staged_maps(whole, tail): {x: whole, x_tail: tail, y: y_map}
  output: {y: y, bias: bias, stride: "i64(stride(y, 0))", m: i32(m), n: i32(n)}
  stages: {depth: u32(depth), bytes: u32(stage_bytes)}
  weights:
    bytes: weight
    panel_bytes: u32(panel_bytes)
    block_bytes: u32(block_bytes if column_bits == widest * rows else 0)
    last_panel: i32((n - 1) // 64)
  cuts: {whole_tiles: u32(tiles), each: i32(end2 // shares), extra: i32(end2 % shares)}
  early_rows: {x: x, pitch: "i64(2 * stride(x, 0))", rows: "u32(m if m * k <= 2**19 and not gathers else 0)", bytes: u32(2 * k)}
  pdl_params: {x: early_rows(), prefetch: i32(prefetch), late: i32(hands_off_late)}
  early_loads: {x: early_rows(), round_bytes: u32(round_bytes), bytes: "u32(min(PREFETCH * round_bytes, panel_bytes))"}
  ring: {stage_bytes: u32(stage_bytes), x_offset: u32(tile_bytes), warp_bytes: u32(warp_bytes)}

variants:
  wgmma:
    targets: sm90
    source: wgmma.cu
    entry: gemm_quant_wgmma
    defines: {STREAM_K: 0, STAGED: 0}
    params:
      TILE_M: [8, 16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 256]
      TILE_N: [64, 128, 192, 256]
      SLABS: [1, 2]
      TEAMS: [1, 2, 3]
      RESIDENT: [1, 2]
      STAGES: {values: [4, 6, 12], scope: runtime}
      SPLIT_K: {values: [1, 2, 3, 4, 6], scope: runtime}
      PREFETCH_MB: {values: [2, 4, 8], scope: runtime}
      HANDOFF: {values: [early, late], scope: runtime}
    default: {TILE_M: 64, TILE_N: 128, SLABS: 1, TEAMS: 1, RESIDENT: 1, STAGES: 6, SPLIT_K: 1, PREFETCH_MB: 4, HANDOFF: early}
    let:
      team_warps: TILE_N // (16 * SLABS)
      consumers: TEAMS * team_warps // 4
      launch_registers: 64 // (RESIDENT * (consumers + 1)) * 8
      registers: min(232, (launch_registers * (consumers + 1) - 40) // (8 * consumers) * 8)
      shares: TEAMS * SPLIT_K
      inbox_bytes: cdiv(team_warps, SPLIT_K) * (shares - 1) * 128 * accumulators
      room: (max_shared + 1024) // RESIDENT - 2048 - inbox_bytes
      depth: min(STAGES, room // (TEAMS * stage_bytes))
      waves: 1 if shares > 1 else cdiv(tiles, sms * RESIDENT)
      # As few blocks as take that many waves: the others would only draw power.
      clusters: cdiv(tiles, waves)
      grid_blocks: clusters * SPLIT_K
      prefetch: cdiv(PREFETCH_MB << 20, grid_blocks * TEAMS * tile_bytes)
      hands_off_late: HANDOFF == 'late'
      # The cost model. `share` is the weights that the busiest SM decodes.
      share: cdiv(grid_blocks, sms) * waves * TILE_N * 128 * TEAMS * cdiv(end2, shares)
      tensor_us: share * 4 * (TILE_M + 24 + 70 / (consumers * cdiv(grid_blocks, sms))) / tensor_rate
      feed_us: share * (column_bits / rows / 8 + 2 * TILE_M / TILE_N) / 77000
    require:
      - whole_warpgroups
      - RESIDENT == 1 or consumers <= 2: two such blocks do not fit an SM
      - fits_registers
      - two_stages_fit
      - shares == 1 or (tiles <= resident_clusters(SPLIT_K) * RESIDENT and shares <= end2): sharing K is for one wave with K to share
    consider:
      - TILE_M >= min(m, 64) and 3 * cdiv(m, TILE_M) * TILE_M <= 4 * round_up(m, 16 if m <= 64 else 32) and TILE_M < max(2 * m, 9):
          the tile does not suit this M
      - m <= 512 or TILE_M * TILE_N >= min(128 * 192, m * n // (2 * sms)): the tile is too small to feed the tensor cores
      - 10 * grid_blocks >= 7 * min(sms, cdiv(m, 64) * cdiv(n, 64)): too many SMs would be idle
      - depth >= 3 and (STAGES == 12 or (m <= 64 and room > (STAGES + 1) * TEAMS * stage_bytes)):
          a large M wants the deepest ring that fits
      - TEAMS == 1 or (SLABS == 1 and (TILE_N == 64 or m > 64)): teams are for narrow tiles
      - SPLIT_K <= 2 or (10 * (SPLIT_K - 1) * tiles < 7 * sms and (TILE_N == 64 or m > 16)): a smaller split fills the GPU
      - m <= 64 or (PREFETCH_MB == 4 and HANDOFF == 'early' and TEAMS <= 2): the start matters little to a long kernel
      - m > 64 or (PREFETCH_MB == 2 and (RESIDENT == 1 or grid_blocks > sms)):
          a long prefetch, or room for the next kernel, wins only in chained calls and delays a call in a model
    cost: sqrt(sqrt(tensor_us**4 + feed_us**4 + memory_us**4)) + 2 + 0.2 * (SPLIT_K > 1) + (2.6 * waves + shares - 1) * TILE_M * TILE_N / 37000
    summation: {when: SPLIT_K == TEAMS == 1}
    workspaces:
      gathered: {kind: scratch, bytes: gathered_bytes}
    tensor_maps:
      x_map: {tensor: x, box: "TILE_M, 64", swizzle: 128}
      gathered_map: {tensor: gathered, type: dtype, shape: "m, rows", strides: "rows, 1", box: "TILE_M, 64", swizzle: 128}
      # For the last rows.
      x_tail_map: {tensor: x, box: "(m - 1) % TILE_M + 1, 64", swizzle: 128}
      gathered_tail_map: {tensor: gathered, type: dtype, shape: "m, rows", strides: "rows, 1", box: "(m - 1) % TILE_M + 1, 64", swizzle: 128}
    grid: SPLIT_K, clusters
    block: 128 * (consumers + 1)
    cluster: SPLIT_K
    shared: 1024 + TEAMS * depth * stage_bytes + inbox_bytes
    pdl: true
    launches:
      - when: gathers
        source: gather.cu
        entry: gemm_quant_gather
        grid: m
        block: 256
        cluster: 1
        shared: 2 * k
        args: x, i64(stride(x, 0)), order, gathered, u32(k), u32(rows)
      - when: gathers
        args: maps(gathered_map, gathered_tail_map), weights(), packing(), output(), stages(), cuts(), pdl_params()
      - when: not gathers
        args: maps(x_map, x_tail_map), weights(), packing(), output(), stages(), cuts(), pdl_params()

  wgmma_stream_k:
    extends: wgmma
    defines: {STREAM_K: 1, TEAMS: 1, RESIDENT: 1}
    params:
      TILE_M: [80, 96, 112, 128, 160, 192, 256]
      TILE_N: [128, 192, 256]
      SLABS: [1, 2]
    default: {TILE_M: 128, TILE_N: 192, SLABS: 1}
    let:
      TEAMS: 1
      RESIDENT: 1
      STAGES: 12
      SPLIT_K: 1
      PREFETCH_MB: 4
      hands_off_late: 0
      workers: sms
      k_steps: end2
      handover_steps: 2
      worker_warps: team_warps
      clusters: sms
      share: TILE_N * 128 * stream_steps
    require:
      - whole_warpgroups
      - fits_registers
      - two_stages_fit
    consider:
      - suits_many_rows
      - TILE_M * TILE_N >= 80 * 192 and depth >= 3: the tile is too small to feed the tensor cores, or too large for a ring
      - cutting_pays
    summation: {when: 0}
    workspaces:
      gathered: {kind: scratch, bytes: gathered_bytes}
      piece_sums: {kind: scratch, bytes: sums_bytes}
      piece_arrivals: {kind: self_resetting, bytes: arrivals_bytes}
    launches:
      - when: gathers
        source: gather.cu
        entry: gemm_quant_gather
        grid: m
        block: 256
        cluster: 1
        shared: 2 * k
        args: x, i64(stride(x, 0)), order, gathered, u32(k), u32(rows)
      - when: gathers
        args: maps(gathered_map, gathered_tail_map), weights(), packing(), output(), stages(), stream_k(), pdl_params()
      - when: not gathers
        args: maps(x_map, x_tail_map), weights(), packing(), output(), stages(), stream_k(), pdl_params()

  wgmma_staged:
    extends: wgmma_stream_k
    defines: {STAGED: 1}
    let:
      inbox_bytes: 2 * TILE_M * TILE_N
    require:
      - whole_warpgroups
      - fits_registers
      - two_stages_fit
      - align(y) >= 16 and (n | stride(y, 0)) % 8 == 0: rows of Y must be whole vectors, on 16-byte boundaries
    consider:
      - suits_many_rows
      - TILE_M * TILE_N >= 96 * 192 and depth >= 2: the tile is too small to feed the tensor cores, or too large for a ring
      - tiles > sms: the stores would have no next tile to hide behind
    cost: sqrt(sqrt(tensor_us**4 + feed_us**4 + memory_us**4)) + 2 + (2.6 + 0.6 * (waves - 1)) * TILE_M * TILE_N / 37000
    tensor_maps:
      y_map: {tensor: y, box: "TILE_M, 16", swizzle: 0}
    launches:
      - when: gathers
        source: gather.cu
        entry: gemm_quant_gather
        grid: m
        block: 256
        cluster: 1
        shared: 2 * k
        args: x, i64(stride(x, 0)), order, gathered, u32(k), u32(rows)
      - when: gathers
        args: staged_maps(gathered_map, gathered_tail_map), weights(), packing(), output(), stages(), stream_k(), pdl_params()
      - when: not gathers
        args: staged_maps(x_map, x_tail_map), weights(), packing(), output(), stages(), stream_k(), pdl_params()

  mma:
    targets: sm80+
    source: mma.cu
    entry: gemm_quant_mma
    params:
      TILE_M: [8, 16, 32, 64]
      TILE_N: [64, 128, 256]
      SLABS: [1, 2, 4]
      STAGES: [2, 3, 4]
      SPLIT_K: {values: [1, 2, 3, 4, 6, 8], scope: runtime}
    default: {TILE_M: 32, TILE_N: 128, SLABS: 2, STAGES: 3, SPLIT_K: 1}
    let:
      share: cdiv(blocks_of_grid, sms) * TILE_N * 128 * cdiv(end2, SPLIT_K)
      blocks_of_grid: tiles * SPLIT_K
      tensor_us: share * 4 * (3 * TILE_M + 33 + 86 / cdiv(blocks_of_grid, sms)) / tensor_rate
    require:
      - TILE_N // (64 * SLABS) in (1, 2): a block has 4 or 8 warps
      - STAGES * largest_stage <= max_shared or STAGES * stage_bytes <= max_shared: the stages do not fit shared memory
      - SPLIT_K == 1 or (tiles <= 4 * sms and SPLIT_K <= end2): split-K is for few tiles with K to share
    consider:
      - min(m, 64) <= TILE_M < max(2 * m, 9): the tile does not suit this M
      - SLABS * 32 >= TILE_M and SLABS * 4 <= TILE_M: the warps' tiles should be near square
      - SPLIT_K == 1 or sms // 2 < tiles * SPLIT_K <= 4 * sms: split-K should fill the GPU up to four times
      - target != 'sm90' or (STAGES == 4 and SPLIT_K in (1, 4) and TILE_N == 64 * SLABS): wgmma is faster on sm90
    cost: sqrt(sqrt(tensor_us**4 + (1.15 * memory_us)**4)) + 3.4 + 0.4 * (4 - STAGES) + (SPLIT_K > 1) * SPLIT_K * TILE_M * TILE_N / 10000
    summation: {when: SPLIT_K == 1}
    workspaces:
      gathered: {kind: scratch, bytes: gathered_bytes}
      parts: {kind: scratch, bytes: 4 * tiles * SPLIT_K * TILE_M * TILE_N if SPLIT_K > 1 else 0}
      arrivals: {kind: self_resetting, bytes: 4 * tiles if SPLIT_K > 1 else 0}
    grid: tiles, SPLIT_K
    block: 2 * TILE_N // SLABS
    shared: STAGES * stage_bytes
    pdl: true
    launches:
      - when: gathers
        source: gather.cu
        entry: gemm_quant_gather
        grid: m
        block: 256
        shared: 2 * k
        args: x, i64(stride(x, 0)), order, gathered, u32(k), u32(rows)
      - when: gathers
        args: gathered, i64(rows), i32(rows), weight, packing(), output(), u32(stage_bytes), parts, arrivals
      - when: not gathers
        args: x, i64(stride(x, 0)), i32(k), weight, packing(), output(), u32(stage_bytes), parts, arrivals

  few_rows:
    targets: sm80+
    source: few_rows.cu
    entry: gemm_quant_few_rows
    params:
      TILE_M: [8, 16]
      TILE_N: [16, 32, 64]
      WARPS: [4, 8, 16]
      STAGES: [2, 4]
      PREFETCH: {values: [0, 2, 4, 8], scope: runtime}
    default: {TILE_M: 8, TILE_N: 32, WARPS: 4, STAGES: 2, PREFETCH: 2}
    let:
      stage_bytes: tile_bytes + 272 * min(m, TILE_M)
      round_bytes: WARPS * block_bytes
      warp_bytes: max(STAGES * stage_bytes, 4 * TILE_M * TILE_N)
      share: cdiv(tiles, sms) * TILE_N * 128 * WARPS * cdiv(end2, WARPS)
      tensor_us: share * 4 * (28 + TILE_M + 400 / TILE_N + 280 / min(WARPS * cdiv(tiles, sms), 32)) / tensor_rate
      feed_us: share * (column_bits / rows / 8 + 2 * min(m, TILE_M) / TILE_N) / 45000
    require:
      - WARPS * warp_bytes <= max_shared: the stages do not fit shared memory
    consider:
      - m <= TILE_M < max(2 * m, 9): the tile does not suit this M
      - 4 * sms <= tiles * WARPS and (WARPS == 4 or tiles * WARPS <= 64 * sms) and WARPS < 2 * max(end2, 3): there are too few or too many warps
      - PREFETCH <= 2: a long prefetch wins only in chained calls and delays a call in a model
    cost: sqrt(sqrt(tensor_us**4 + feed_us**4 + (0.8 * memory_us)**4)) + 1.5
    summation: {params: [WARPS]}
    workspaces:
      gathered: {kind: scratch, bytes: gathered_bytes}
    grid: cdiv(n, TILE_N), cdiv(m, TILE_M)
    block: 32 * WARPS
    shared: WARPS * warp_bytes
    pdl: true
    launches:
      - when: gathers
        source: gather.cu
        entry: gemm_quant_gather
        grid: m
        block: 256
        shared: 2 * k
        args: x, i64(stride(x, 0)), order, gathered, u32(k), u32(rows)
      - when: gathers
        args: weight, u32(panel_bytes), early_loads(), gathered, i64(rows), i32(rows), packing(), output(), ring()
      - when: not gathers
        args: weight, u32(panel_bytes), early_loads(), x, i64(stride(x, 0)), i32(k), packing(), output(), ring()
