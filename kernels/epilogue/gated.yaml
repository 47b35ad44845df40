# What a gated epilogue changes in each GEMM's manifest. N still counts the rows of the whole weight, so the plain kernel's
# configs, tiles and grids all hold, and outputs have n // 2 columns. `without` drops the rules that have those messages.
# A variant that only names another gets the same changes. The tensor maps are those of include/sm90/stacked_tile.cuh.
gemm:
  reference: {grid: "batch * cdiv(m, 64) * cdiv(n // 2, 64)"}
  variants:
    wgmma:
      let: {chunk: "min(TILE_N // 2 & -(TILE_N // 2), 128 // output_size)"}
      without: [N and K must be multiples of 16 bytes, rows of D must start on 16-byte boundaries]
      require:
        - k > 0 and k * (layout != 'tn') * size % 16 == 0: K must be a multiple of 16 bytes
        - not b_transposed or (TILE_N % 128 == 0 and n % 16 == 0): each half of a transposed B is whole vectors and boxes
        - align(d) >= 16: D must start on a 16-byte boundary
      tensor_maps:
        b_map:
          shape: batch, 1, 2, k if b_transposed else n // 2, n // 2 if b_transposed else k
          strides: b_step, b_pitch, n // 2 * stride(b, 1), b_pitch, 1
          box: 1, 1, 1 if b_transposed else 2 // CLUSTER_M, 64 if b_transposed else TILE_N // 2, box_k
        # Rows that are not whole vectors are stored without it.
        d_map:
          shape: batch, m, n // 2
          strides: round_up(d_step, 8), round_up(stride(d, 1), 8), 1
          swizzle: 0 if chunk == 8 else chunk * size
    wgmma_swapped:
      let: {other_bytes: "warps * STORE_BUFFERS * 8 * chunk * output_size + 8 * team_warps"}
      require:
        - n % 16 == 0 and not b_transposed: each half of B is whole groups of 8 rows, with K dense
      tensor_maps:
        b_map:
          shape: batch, n // 16, 2, 8, k
          strides: b_step, 8 * b_pitch, n // 2 * b_pitch, b_pitch, 1
          box: 1, TILE_N // 16 // CLUSTER_M, 2, 8, box_k
        d_map: {shape: "batch, m, n // 2", box: "1, chunk, 8", swizzle: 0}
    wgmma_stream_k: wgmma
    mma:
      without: [rows of D must start on pairs of elements]
      require:
        - not b_transposed or n * size % 32 == 0: each half of a transposed B is whole vectors
    ffma: mma
    gemv:
      require:
        - TILE_N >= 8 and n * b_transposed % 8 == 0: each half of a tile, and of a transposed B, is whole vectors

gemm_fp8:
  require:
    - n % 16 == 0: each half of B must be a multiple of 8 rows
  reference: {grid: "cdiv(m, 64) * cdiv(n // 2, 64)"}
  variants:
    wgmma:
      let:
        chunk: min(TILE_N // 2 & -(TILE_N // 2), 128 // output_size)
        granule: TILE_N // 2 & -(TILE_N // 2)
        scale_bytes: 4 * (TILE_M + max(16, round_up(TILE_N // granule, 4)))
      require:
        - n // 2 % granule == 0: the up half's scales would change inside a granule of the tile
      tensor_maps:
        b_map:
          shape: 1, 1, 2, n // 2, k
          strides: n * stride(b, 0), stride(b, 0), n // 2 * stride(b, 0), stride(b, 0), 1
          box: 1, 1, 2 // CLUSTER_M, TILE_N // 2, 128
        d_map: {shape: "1, m, n // 2", swizzle: 0 if chunk == 8 else 2 * chunk}
    wgmma_swapped:
      let: {other_bytes: "warps * STORE_BUFFERS * 8 * chunk * output_size + 8 * team_warps", scale_bytes: "4 * (TILE_M + max(16, TILE_N // 8))"}
      tensor_maps:
        b_map:
          shape: 1, n // 16, 2, 8, k
          strides: n * stride(b, 0), 8 * stride(b, 0), n // 2 * stride(b, 0), stride(b, 0), 1
          box: 1, TILE_N // 16 // CLUSTER_M, 2, 8, 128
        d_map: {shape: "1, m, n // 2", box: "1, chunk, 8", swizzle: 0}
    wgmma_stream_k: wgmma

# Its weight is packed with the two halves' columns in turn, so the loads are the plain kernel's. Such a weight has
# a problem value that the plain kernel refuses.
gemm_quant:
  problem:
    gated: {type: int, default: 1, selects: false}
  require:
    - gated == 1: the weight must be packed for a gated epilogue
  reference: {grid: "cdiv(m, 64) * cdiv(n // 2, 64)"}
  variants:
    wgmma_staged:
      require:
        - n % 16 == 0: rows of Y must be whole vectors
      tensor_maps:
        y_map: {box: "TILE_M, 8"}
