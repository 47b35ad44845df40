# The newest tokens of each request attend to its KV cache. docs/attention.md explains the options and the tunables.
format: 2
name: attention_decode
problem:
  batch: int
  length: hint
  heads: int
  kv_heads: int
  head_size: [128, 64, 256]
  dtype: [bf16, f16]
  kv: [bf16, f16, fp8, i8]
  layout: [nhd, hnd]
  paged: [1, 0]
  windowed: [0, 1]
  with_sinks: [0, 1]
  capped: [0, 1]
  with_lse: [0, 1]
  draft: [none, causal, tree]
  beam_search: [0, 1]
  rope: [none, neox, gptj]
  q_tokens: {type: int, default: "1 if draft == 'none' else 4"}
  # A contiguous cache has one page for each request.
  page_size: {type: int, default: "64 if paged else max(length, 1)", selects: false}
  max_pages: {type: int, default: "max(cdiv(length, page_size), 1) if paged else 1", selects: false}
  pages: {type: int, default: batch * max_pages, selects: false}
  window: {type: int, default: 1024 if windowed else 0, selects: false}
  beams: {type: int, default: 4 if beam_search else 1, selects: false}
  positions: {type: int, default: "0 if rope == 'none' else max_pages * page_size", selects: false}
tensors:
  q:
    type: in dtype[batch * q_tokens, heads, head_size]
    strides: [any, head_size, 1]
    align: 4
    fill: normal(0, 1 / 16 if kv == 'i8' else 2)
  k_cache:
    type: in kv[pages, page_size if layout == 'nhd' else kv_heads, kv_heads if layout == 'nhd' else page_size, head_size]
    strides: [any, "(kv_heads if layout == 'nhd' else page_size) * head_size", head_size, 1]
    align: 16
    fill: normal(0, 32 if kv == 'i8' else 1)
    when: rope == 'none'
  v_cache: {extends: k_cache}
  # With RoPE the kernel writes the caches, and takes them under these names.
  k_append:
    extends: k_cache
    type: inout kv[pages, page_size if layout == 'nhd' else kv_heads, kv_heads if layout == 'nhd' else page_size, head_size]
    when: rope != 'none'
  v_append: {extends: k_append}
  lengths: in i32[batch]
  page_table: {type: "in i32[batch, max_pages]", strides: [any, 1], when: paged}
  sinks: {type: "in f32[heads]", fill: "normal(4, 3)", when: with_sinks}
  tree_mask: {type: "in u32[batch * q_tokens, cdiv(q_tokens, 32)]", when: draft == 'tree'}
  beam_sources: {type: "in i32[batch, max_pages * page_size]", fill: "range(0, beams)", when: beam_search}
  k_new:
    type: in dtype[batch, kv_heads, head_size]
    strides: [any, head_size, 1]
    align: 4
    fill: normal(0, 32 if kv == 'i8' else 1)
    when: rope != 'none'
  v_new: {extends: k_new}
  rope_table: {type: "in f32[positions, head_size]", align: 8, fill: "range(-1, 1)", when: rope != 'none'}
  out: {type: "out dtype[batch * q_tokens, heads, head_size]", align: 8}
  lse: {type: "out f32[batch * q_tokens, heads]", when: with_lse}
scalars:
  q_scale: {type: float, default: 1, test: 0.875}
  k_scale: {type: float, default: 1, test: 0.75}
  v_scale: {type: float, default: 1, test: 1.25}
  soft_cap: {type: float, default: 50, test: 2.5}
require:
  - sizeof(kv) == 1 or kv == dtype: a 16-bit cache must have the type of the queries
  - rope == 'none' or draft == 'none': RoPE with cache append cannot be combined with speculative decoding
  - not beam_search or draft == 'none': beam search cannot be combined with speculative decoding
  - not windowed or draft != 'tree': a sliding window cannot be combined with a tree mask
  - kv_heads >= 1 and heads % kv_heads == 0 and heads <= 32 * kv_heads: each KV head must have 1 to 32 query heads
  - q_tokens == 1 or (draft != 'none' and 1 <= q_tokens <= 1024): several query tokens, up to 1,024, need a draft mask
  - not paged or page_size in (16, 32, 64, 128): a page must have 16, 32, 64 or 128 tokens
  - paged or (pages == batch and max_pages == 1): a contiguous cache must have one entry for each request
  - batch == 0 or min(pages, max_pages, page_size) >= 1: the cache must have room for a token
  - capacity <= 2**30 and batch * max(capacity, 16) <= 2**34 and heads <= 2**16:
      a request may have room for 2^30 tokens and the batch for 2^34, with 2^16 heads
  - 1 <= window <= 2**30 if windowed else window == 0: a sliding window must have 1 to 2^30 tokens
  - beams >= 1 and batch % beams == 0 and (beam_search or beams == 1): beam search needs whole groups of beams
  - rope == 'none' or positions >= capacity: rope_table must cover every position that a request has room for
  - stride(k_cache, 0) == stride(v_cache, 0) and stride(k_append, 0) == stride(v_append, 0): K and V must have the same strides
  - (stride(k_cache, 0) + stride(k_append, 0)) * sizeof(kv) % 16 == 0: pages must start on 16-byte boundaries
  - (stride(q, 0) | stride(k_new, 0) | stride(v_new, 0)) % 2 == 0: tokens of q, k_new and v_new must start on 4-byte boundaries
work:
  flops: 4 * batch * q_tokens * heads * head_size * tokens_seen
  bytes: 2 * kv_heads * head_size * sizeof(kv) * min(batch // beams * tokens_seen, pages * page_size)
inputs: inputs.py:make_inputs
reference:
  source: reference.cu
  entry: attention_reference
  grid: batch * q_tokens * heads
  block: head_size
  launches:
    - entry: mark_unchanged
      when: rope != 'none'
      grid: 1024
      block: 256
      args: marks(k_append), marks(v_append), i64(pages * page_stride)
    - args:
        - arguments(k_append=before(k_append), v_append=before(v_append))
        - out, scale(out), lse, scale(lse), k_append, v_append, marks(k_append), marks(v_append)
tolerance:
  # Half a unit in the last place for the final rounding. The weights are rounded to 16 bits too, and four times the
  # bound of one such rounding is nine standard deviations of their sum. The reference gives each element its scale.
  out:
    relative: 1 / 256 if dtype == 'bf16' else 1 / 2048
    of_scale: 4 / 256 if kv == 'bf16' else 4 / 2048
  lse: {relative: 0.00001, of_scale: 0.0001}
  k_append: {relative: 0, of_scale: 0}
  v_append: {relative: 0, of_scale: 0}
peers:
  xqa: peers.py:Xqa
  fa3: peers.py:FlashAttention3
  flashinfer: peers.py:FlashInferDecode
# With an FP8 cache XQA rounds queries and weights to e4m3, so it is allowed half of an element's scale. Scales grow with
# v_scale: the second launch keeps only those, for 256 times its test value, or the usual 8 times with other caches.
peer_reference:
  extends: reference
  workspaces:
    discarded: {kind: scratch, bytes: 4 * batch * q_tokens * heads * head_size}
  launches:
    - args:
        - arguments(k_append=before(k_append), v_append=before(v_append))
        - out, scale(out), lse, scale(lse), k_append, v_append, marks(k_append), marks(v_append)
    - args:
        - arguments(k_append=before(k_append), v_append=before(v_append), v_scale=f32(1.25 * (256 if kv == 'fp8' else 8)))
        - discarded, scale(out), lse, scale(lse), k_append, v_append, marks(k_append), marks(v_append)

let:
  # The caches. Only one of k_cache and k_append exists, and the other's stride is 0.
  page_stride: stride(k_cache, 0) + stride(k_append, 0)
  token_stride: kv_heads * head_size if layout == 'nhd' else head_size
  head_stride: head_size if layout == 'nhd' else page_size * head_size
  capacity: max_pages * page_size
  tokens_seen: min(length, capacity, window if windowed else length)
  column: min(128 // sizeof(kv), head_size)  # the elements of a token that are swizzled together
  # The grid. A team is the blocks that have the same heads and rows, one for each split.
  in_cluster: 0
  query_rows: heads // kv_heads * q_tokens
  row_blocks: cdiv(query_rows, ROWS)
  teams: kv_heads // HEADS * row_blocks
  most_steps: batch * cdiv(capacity, WARPS // HEADS * TILE)
  splits: max(min(sms * FILL // (100 * teams), most_steps, 8 if in_cluster else 1024), 1)
  # Memory. A slot holds one block's partial result for one request.
  slot_bytes: 4 * HEADS * ROWS * (head_size + 4)
  stage_bytes: 2 * TILE * head_size * sizeof(kv)
  shared_bytes: WARPS * (STAGES * stage_bytes + 128) + (2 * slot_bytes if in_cluster else 0)
  in_workspace: not in_cluster and splits > 1
  parts_bytes: 2 * teams * splits * slot_bytes if in_workspace else 0
  # The bytes that an SM has in flight, and whether the launch is so short that it could have all of its own in flight.
  flight_bytes: WARPS * STAGES * stage_bytes * FILL // 100
  short: 2 * batch * kv_heads * min(length, window if windowed else length) * head_size * sizeof(kv) <= sms * 131072
rules:
  only_reads_caches: {rope == 'none' and not beam_search: TMA copies whole tiles that the kernel does not write}
  fits_shared: {shared_bytes <= max_shared: the stages do not fit shared memory}
  fits_page: {TILE == 16 or not paged or TILE <= page_size: a tile must lie in one page}
  fits_registers: {ROWS * head_size <= 2048 and ROWS * TILE <= 512: the rows do not fit the registers}
  covers_rows:
    (ROWS == 8 or 2 * query_rows > ROWS) and (query_rows <= ROWS or ROWS * head_size == 2048): ROWS must just cover the rows
  whole_heads: {HEADS == 1 or kv_heads % HEADS == 0: a block has whole KV heads}
  prefetch_fits_l2: {PREFETCH * WARPS * stage_bytes * FILL <= 100 * 131072: L2 would not keep that much}
  enough_in_flight:
    (32768 if short else 65536) <= flight_bytes <= 262144: too little or too much would be in flight
  two_blocks_fit:
    FILL <= 100 or (not short and 2 * shared_bytes < max_shared): two blocks for each SM must fit it and have work
  uses_every_sm:
    FILL >= 100 or (short and WARPS == 8 and not in_cluster): only a short launch can leave SMs idle
  pairs_only_short_rows:
    HEADS == 1 or (head_size * sizeof(kv) <= 128 and WARPS == 8 and not short): only short rows gain by being read in pairs
structs:
  # The Arguments of arguments.cuh.
  arguments:
    q: q
    k_cache: k_cache
    v_cache: v_cache
    k_append: k_append
    v_append: v_append
    lengths: lengths
    page_table: page_table
    sinks: sinks
    tree_mask: tree_mask
    beam_sources: beam_sources
    k_new: k_new
    v_new: v_new
    rope_table: rope_table
    q_stride: i64(stride(q, 0))
    k_new_stride: i64(stride(k_new, 0))
    v_new_stride: i64(stride(v_new, 0))
    table_stride: i64(stride(page_table, 0))
    page_stride: i64(page_stride)
    token_stride: i64(token_stride)
    head_stride: i64(head_stride)
    batch: i32(batch)
    kv_heads: i32(kv_heads)
    group: i32(heads // kv_heads)
    q_tokens: i32(q_tokens)
    pages: i32(pages)
    page_size: i32(page_size)
    capacity: i32(capacity)
    window: i32(window)
    beams: i32(beams)
    q_scale: f32(q_scale)
    k_scale: f32(k_scale)
    v_scale: f32(v_scale)
    soft_cap: f32(soft_cap)

# With no table, the first that is legal runs.
variants:
  wgmma:
    targets: sm90
    source: wgmma/wgmma.cu
    entry: attention_wgmma
    params:
      CONSUMERS: [1, 2]
      TILE: [16, 32]
      STAGES: [2, 3, 4]
      FILL: {values: [50, 100, 200], scope: runtime}
      PREFETCH: {values: [0, 2, 4], scope: runtime}
    default: {CONSUMERS: 1, TILE: 16, STAGES: 4, FILL: 100, PREFETCH: 2}
    let:
      ROWS: 64 * CONSUMERS
      HEADS: 1
      WARPS: 2 if head_size == 256 else 4
      slot_bytes: 4 * ROWS * (head_size + 8)
      shared_bytes: WARPS * (STAGES + (4 if sizeof(kv) == 1 else 0)) * stage_bytes + 512
    require:
      - only_reads_caches
      - query_rows > (8 if head_size == 256 else 16): so few rows are left to mma.sync
      - fits_shared
      - head_size < 256 or (CONSUMERS == 1 and TILE == 16): the rows do not fit the registers
      - head_size == 256 or (CONSUMERS == 2) == (query_rows > 64): CONSUMERS must just cover the rows
      - fits_page
    consider:
      - 32768 <= flight_bytes <= 262144: too little or too much would be in flight
      - FILL <= 100 or (CONSUMERS == 1 and TILE * head_size <= 2048 and 2 * shared_bytes < max_shared):
          two blocks for each SM must fit it
      - FILL >= 100 or short: only a short launch can leave SMs idle
      - prefetch_fits_l2
    tensor_maps:
      k_map:
        tensor: k_cache
        shape: pages, kv_heads, head_size // column, page_size, column
        strides: page_stride, head_stride, column, token_stride, 1
        box: 1, 1, 1, TILE, column
        swizzle: column * sizeof(kv)
        promotion: 128  # what lies beside a row is another block's
      v_map: {extends: k_map, tensor: v_cache}
    workspaces:
      parts: {kind: scratch, bytes: parts_bytes}
      arrivals: {kind: self_resetting, bytes: 16 * CONSUMERS * teams * splits if in_workspace else 0}
    grid: kv_heads, splits, row_blocks
    block: 128 * (1 + CONSUMERS)
    shared: shared_bytes
    pdl: true
    args: arguments(), out, lse, parts, arrivals, k_map, v_map, u32(PREFETCH)

  tma:
    targets: sm90
    source: tma.cu
    entry: attention_tma
    params:
      ROWS: [8, 16, 32]
      TILE: [16, 32, 64]
      WARPS: [4, 8]
      HEADS: [1, 2]
      STAGES: [1, 2, 3, 4]
      MERGE: [workspace, cluster]
      FILL: {values: [50, 100, 200], scope: runtime}
      PREFETCH: {values: [0, 1, 2], scope: runtime}
    default: {ROWS: 8, TILE: 16, WARPS: 8, HEADS: 1, STAGES: 2, MERGE: workspace, FILL: 100, PREFETCH: 1}
    let: {in_cluster: MERGE == 'cluster'}
    require:
      - only_reads_caches
      - fits_shared
      - fits_registers
      - covers_rows
      - whole_heads
      - fits_page
    consider:
      - enough_in_flight
      - two_blocks_fit
      - uses_every_sm
      - pairs_only_short_rows
      - not in_cluster or (short and 2 * teams <= sms): a cluster only saves latency
      - prefetch_fits_l2
    tensor_maps:
      k_map:
        tensor: k_cache
        shape: pages, kv_heads, head_size // column, page_size, column
        strides: page_stride, head_stride, column, token_stride, 1
        box: 1, 1, head_size // column, TILE, column
        swizzle: column * sizeof(kv)
        promotion: 128
      v_map: {extends: k_map, tensor: v_cache}
    workspaces:
      parts: {kind: scratch, bytes: parts_bytes}
      arrivals: {kind: self_resetting, bytes: 4 * teams * splits if in_workspace else 0}
    grid: kv_heads // HEADS, splits, row_blocks
    block: 32 * WARPS
    cluster: 1, splits if in_cluster else 1
    shared: shared_bytes
    pdl: true
    args: arguments(), out, lse, parts, arrivals, k_map, v_map, u32(PREFETCH)

  cp_async:
    targets: sm80+
    source: cp_async.cu
    entry: attention_cp_async
    params:
      ROWS: [8, 16, 32]
      TILE: [16, 32]
      WARPS: [4, 8]
      HEADS: [1, 2]
      STAGES: [1, 2, 3, 4]
      FILL: {values: [50, 100, 200], scope: runtime}
    default: {ROWS: 8, TILE: 16, WARPS: 8, HEADS: 1, STAGES: 2, FILL: 100}
    require: [fits_shared, fits_registers, covers_rows, whole_heads, fits_page]
    consider:
      - enough_in_flight
      - two_blocks_fit
      - uses_every_sm
      - pairs_only_short_rows
      - target != 'sm90' or rope != 'none' or beam_search: TMA is faster on sm90
    workspaces:
      parts: {kind: scratch, bytes: parts_bytes}
      arrivals: {kind: self_resetting, bytes: 4 * teams * splits if in_workspace else 0}
    grid: kv_heads // HEADS, splits, row_blocks
    block: 32 * WARPS
    shared: shared_bytes
    pdl: true
    args: arguments(), out, lse, parts, arrivals
