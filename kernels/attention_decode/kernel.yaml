# The newest tokens of each request attend to its KV cache. docs/attention.md explains the options and the tunables.
format: 2
name: attention_decode
problem:
  batch: int
  length: hint
  heads: int
  kv_heads: int
  head_size: [128, 64, 256, 16, 32, 48, 80, 96, 112, 144, 160, 176, 192, 208, 224, 240]
  dtype: {type: [bf16, f16], borrows: true}
  kv: {type: [bf16, f16, fp8, i8], borrows: {f16: bf16, i8: fp8}}
  layout: {type: [nhd, hnd], borrows: true}
  paged: {type: [1, 0], borrows: true}
  windowed: [0, 1]
  with_sinks: {type: [0, 1], borrows: true}
  capped: {type: [0, 1], borrows: true}
  with_lse: {type: [0, 1], borrows: true}
  draft: [none, causal, tree]
  beam_search: [0, 1]
  rope: [none, neox, gptj]
  token_pages: [0, 1]
  csr: {type: [0, 1], borrows: true}
  ragged_q: {type: [0, 1], borrows: true}
  with_q_scales: {type: [0, 1], borrows: true}
  with_k_scales: {type: [0, 1], borrows: true}
  with_v_scales: {type: [0, 1], borrows: true}
  q_tokens: {type: int, default: "1 if draft == 'none' else 4"}
  # These two only change defaults: of the sizes below, so that lengths can differ, and of the caches' strides.
  uneven: {type: int, default: 0, selects: false}
  side_by_side: {type: int, default: 0, selects: false}
  # A contiguous cache has one page for each request.
  page_size: {type: int, default: "1 if token_pages else 64 if paged else max(length, 1)", selects: false}
  max_pages: {type: int, default: "max(cdiv(length, page_size), 1) * (4 if uneven else 1) if paged else 1", selects: false}
  pages:
    type: int
    default: batch * (max(length, 1) + page_size - 1) // page_size if uneven and paged else batch * max_pages
    selects: false
  window: {type: int, default: 1024 if windowed else 0, selects: false}
  beams: {type: int, default: 4 if beam_search else 1, selects: false}
  positions: {type: int, default: "0 if rope == 'none' else max_pages * page_size", selects: false}
  table_entries: {type: int, default: batch * max_pages if csr else 0, selects: false}
  queries: {type: int, default: batch * q_tokens if ragged_q else 0, selects: false}
  scale_heads: {type: int, default: kv_heads if with_q_scales or with_k_scales or with_v_scales else 0, selects: false}
tensors:
  q:
    type: in dtype[all_queries, heads, head_size]
    strides: [any, head_size, 1]
    align: 4
    fill: normal(0, 1 / 16 if kv == 'i8' else 2)
  k_cache:
    type: in kv[pages, page_size if layout == 'nhd' else kv_heads, kv_heads if layout == 'nhd' else page_size, head_size]
    strides: [any, any, "any(head_size * (2 if side_by_side else 1))", 1]
    align: 16
    fill: normal(0, 32 if kv == 'i8' else 1)
    when: rope == 'none'
  v_cache: {extends: k_cache, inside: {tensor: k_cache, offset: head_size if side_by_side else 0}}
  # With RoPE the kernel writes the caches, and takes them under these names.
  k_append:
    extends: k_cache
    type: inout kv[pages, page_size if layout == 'nhd' else kv_heads, kv_heads if layout == 'nhd' else page_size, head_size]
    when: rope != 'none'
  v_append: {extends: k_append}
  lengths: {type: "in i32[batch]", when: not csr}
  page_table: {type: "in i32[batch, max_pages]", strides: [any, 1], when: paged and not csr}
  page_indptr: {type: "in i32[batch + 1]", when: csr}
  page_indices: {type: "in i32[table_entries]", when: csr}
  last_page_lengths: {type: "in i32[batch]", when: csr}
  query_starts: {type: "in i32[batch + 1]", when: ragged_q}
  q_scales: {type: "in f32[scale_heads]", strides: [any], batched: true, fill: "range(0.5, 1.5)", when: with_q_scales}
  k_scales: {extends: q_scales, when: with_k_scales}
  v_scales: {extends: q_scales, when: with_v_scales}
  sinks: {type: "in f32[heads]", fill: "normal(4, 3)", when: with_sinks}
  tree_mask: {type: "in u32[all_queries, cdiv(q_tokens, 32)]", when: draft == 'tree'}
  beam_sources: {type: "in i32[batch, max_pages * page_size]", fill: "range(0, beams)", when: beam_search}
  k_new:
    type: in dtype[batch, kv_heads, head_size]
    strides: [any, head_size, 1]
    align: 4
    fill: normal(0, 32 if kv == 'i8' else 1)
    when: rope != 'none'
  v_new: {extends: k_new}
  rope_table: {type: "in f32[positions, head_size]", align: 8, fill: "range(-1, 1)", when: rope != 'none'}
  out: {type: "out dtype[all_queries, heads, head_size]", align: 8}
  lse: {type: "out f32[all_queries, heads]", when: with_lse}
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
  - not ragged_q or (draft != 'none' and (batch >= 1 or queries == 0)): query_starts needs a draft mask and a request
  - not beam_search or not csr: beam search cannot be combined with a CSR page table
  - paged or not (csr or token_pages): a contiguous cache has no page table and no pages
  - not paged or page_size % 16 == 0 or page_size == 1: a page must have one token or a multiple of 16
  - token_pages == (paged and page_size == 1): token_pages must be 1 for pages of one token, and only for those
  - scale_heads in (1, kv_heads) or not (with_q_scales or with_k_scales or with_v_scales):
      a tensor of scales must have one element, or one for each KV head
  - paged or (pages == batch and max_pages == 1): a contiguous cache must have one entry for each request
  - batch == 0 or min(pages, max_pages, page_size) >= 1: the cache must have room for a token
  - capacity <= 2**30 and batch * max(capacity, 16) <= 2**34 and heads <= 2**16:
      a request may have room for 2^30 tokens and the batch for 2^34, with 2^16 heads
  - 1 <= window <= 2**30 if windowed else window == 0: a sliding window must have 1 to 2^30 tokens
  - beams >= 1 and batch % beams == 0 and (beam_search or beams == 1): beam search needs whole groups of beams
  - rope == 'none' or positions >= max(capacity, 1) or batch == 0: rope_table must cover every position that a request has room for
  - page_stride == stride(v_cache, 0) + stride(v_append, 0): K and V must have the same strides
  - outer_stride == stride(v_cache, 1) + stride(v_append, 1): K and V must have the same strides
  - inner_stride == stride(v_cache, 2) + stride(v_append, 2): K and V must have the same strides
  - (page_stride | outer_stride | inner_stride) * sizeof(kv) % 16 == 0: pages, tokens and heads must start on 16-byte boundaries
  - (stride(q, 0) | stride(k_new, 0) | stride(v_new, 0)) % 2 == 0: tokens of q, k_new and v_new must start on 4-byte boundaries
work:
  flops: 4 * all_queries * heads * head_size * tokens_seen
  bytes: 2 * kv_heads * head_size * sizeof(kv) * min(batch // beams * tokens_seen, pages * page_size)
inputs: inputs.py:make_inputs
reference:
  source: reference.cu
  entry: attention_reference
  grid: all_queries * heads
  block: head_size
  launches:
    - entry: mark_unchanged
      when: rope != 'none'
      grid: 1024
      block: 256
      args:
        - marks(k_append), marks(v_append)
        - i64((pages - 1) * page_stride + (page_size - 1) * token_stride + (kv_heads - 1) * head_stride + head_size)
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
    discarded: {kind: scratch, bytes: 4 * all_queries * heads * head_size}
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
  outer_stride: stride(k_cache, 1) + stride(k_append, 1)
  inner_stride: stride(k_cache, 2) + stride(k_append, 2)
  token_stride: outer_stride if layout == 'nhd' else inner_stride
  head_stride: inner_stride if layout == 'nhd' else outer_stride
  # The longest request. One may have all of a CSR table, so there the limits on sizes apply to its length instead.
  csr_limit: min(2**34 // max(batch, 16), 2**30 if rope == 'none' else positions)
  capacity: min(table_entries * page_size, csr_limit) if csr else max_pages * page_size
  tokens_seen: min(length, table_entries // max(batch, 1) * page_size if csr else capacity, window if windowed else length)
  all_queries: queries if ragged_q else batch * q_tokens
  # A column is the elements of a token that are swizzled together. cache_map.cuh explains the tensor maps.
  column: 128 if sizeof(kv) == 1 and head_size > 64 else 64
  map_width: column if head_size % column == 0 else head_size
  # The grid. A team is the blocks that have the same heads and rows, one for each split.
  in_cluster: 0
  query_rows: heads // kv_heads * q_tokens
  row_blocks: cdiv(query_rows, ROWS)
  teams: kv_heads // HEADS * row_blocks
  step_tokens: WARPS // HEADS * TILE
  most_steps: batch + capacity // step_tokens if csr else batch * cdiv(capacity, step_tokens)
  splits: max(min(sms * FILL // (100 * teams), most_steps, 8 if in_cluster else 1024), 1)
  # Memory. A slot holds one block's partial result for one request.
  slot_bytes: 4 * HEADS * ROWS * (head_size + 4)
  stage_bytes: 2 * TILE * round_up(head_size, column) * sizeof(kv)
  shared_bytes: WARPS * (STAGES * (stage_bytes + 128 * token_pages) + 128) + (2 * slot_bytes if in_cluster else 0)
  in_workspace: not in_cluster and splits > 1
  parts_bytes: 2 * teams * splits * slot_bytes if in_workspace else 0
  # The bytes that an SM has in flight, and whether the launch is so short that it could have all of its own in flight.
  flight_bytes: WARPS * STAGES * stage_bytes * FILL // 100
  short: 2 * batch * kv_heads * min(length, window if windowed else length) * head_size * sizeof(kv) <= sms * 131072
  # The cost model. The largest of three limits counts most: the memory's bandwidth, one SM's, and a chain of latencies.
  all_steps: batch * (max(tokens_seen, 1) + step_tokens - 1) // step_tokens
  block_steps: max(cdiv(all_steps, splits), 1)
  block_requests: cdiv(batch, splits)
  sharing_splits: cdiv(all_steps, max(batch, 1) * block_steps)  # of one request
  memory_us: 2 * batch * tokens_seen * kv_heads * head_size * sizeof(kv) / (0.95 * bandwidth)
  feed_us: cdiv(teams * splits, sms) * block_steps * WARPS * stage_bytes / 55000
  step_us: max(0.9 / STAGES, 0.1 + TILE * head_size * (8 + min(ROWS, 32)) / 250000)
  latency_us: cdiv(teams * splits, sms * occupancy) * (2.2 + block_steps * step_us + 0.6 * block_requests)
  merge_us: 0 if splits == 1 else (0.5 if in_cluster else 1.2) + sharing_splits * min(query_rows, ROWS) / 400
  total_us: 1 + merge_us + 0.2 * block_requests + sqrt(sqrt(memory_us**4 + feed_us**4 + latency_us**4))
rules:
  only_reads_caches: {rope == 'none' and not beam_search: TMA copies whole tiles that the kernel does not write}
  whole_tiles: {not token_pages: TMA needs the tokens of a tile to be in one page}
  fits_shared: {shared_bytes <= max_shared: the stages do not fit shared memory}
  fits_page: {TILE == 16 or token_pages or not paged or page_size % TILE == 0: a tile must lie in one page}
  fits_registers: {ROWS * head_size <= 2048 and ROWS * TILE <= 512: the rows do not fit the registers}
  covers_rows:
    (ROWS == 8 or 2 * query_rows > ROWS) and (query_rows <= ROWS or ROWS == 32 or ROWS * head_size > 1024):
      ROWS must just cover the rows
  whole_heads: {HEADS == 1 or kv_heads % HEADS == 0: a block has whole KV heads}
  no_prefetch: {PREFETCH == 0: prefetching wins only in chained calls and delays a call in a model}
  enough_in_flight:
    (32768 if short else 65536) <= flight_bytes <= 262144: too little or too much would be in flight
  two_blocks_fit:
    FILL <= 100 or ((not short or batch * teams > sms // 2) and 2 * shared_bytes < max_shared):
      two blocks for each SM must fit it and have work
  uses_every_sm:
    FILL >= 100 or (short and WARPS == 8 and not in_cluster): only a short launch can leave SMs idle
  pairs_only_short_rows:
    HEADS == 1 or (head_size * sizeof(kv) <= 128 and WARPS == 8 and not short): only short rows gain by being read in pairs
structs:
  # The HeadScales and Arguments of arguments.cuh.
  head_scales(t):
    data: t
    stride: i64(stride(t, 0) if scale_heads > 1 else 0)
  arguments:
    q_scales: head_scales(q_scales)
    k_scales: head_scales(k_scales)
    v_scales: head_scales(v_scales)
    page_indptr: page_indptr
    page_indices: page_indices
    last_page_lengths: last_page_lengths
    query_starts: query_starts
    table_entries: i32(table_entries)
    queries: i32(queries)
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
    page_reciprocal: u64(2**62 // max(page_size, 1) + 1)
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
    default: {CONSUMERS: 1, TILE: 16, STAGES: 4, FILL: 100, PREFETCH: 0}
    let:
      ROWS: 64 * CONSUMERS
      HEADS: 1
      WARPS: 2 if head_size > 128 else 4
      slot_bytes: 4 * ROWS * (head_size + 8)
      shared_bytes: WARPS * (STAGES + (4 if sizeof(kv) == 1 else 0)) * stage_bytes + 512
    require:
      - only_reads_caches
      - whole_tiles
      - query_rows > (8 if head_size > 128 else 16): so few rows are left to mma.sync
      - fits_shared
      - head_size <= 128 or (CONSUMERS == 1 and TILE == 16): the rows do not fit the registers
      - head_size > 128 or (CONSUMERS == 2) == (query_rows > 64): CONSUMERS must just cover the rows
      - fits_page
    consider:
      - 32768 <= flight_bytes <= 262144: too little or too much would be in flight
      - FILL <= 100 or (CONSUMERS == 1 and TILE * head_size <= 2048 and 2 * shared_bytes < max_shared):
          two blocks for each SM must fit it
      - FILL >= 100 or short: only a short launch can leave SMs idle
      - no_prefetch
    cost: total_us
    tensor_maps:
      k_map:
        tensor: k_cache
        shape: pages, kv_heads, head_size // map_width, page_size, map_width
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
    default: {ROWS: 8, TILE: 16, WARPS: 8, HEADS: 1, STAGES: 2, MERGE: workspace, FILL: 100, PREFETCH: 0}
    let: {in_cluster: MERGE == 'cluster'}
    require:
      - only_reads_caches
      - whole_tiles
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
      - no_prefetch
    cost: total_us
    tensor_maps:
      k_map:
        tensor: k_cache
        shape: pages, kv_heads, head_size // map_width, page_size, map_width
        strides: page_stride, head_stride, column, token_stride, 1
        box: 1, 1, head_size // map_width, TILE, column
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
      - target != 'sm90' or rope != 'none' or beam_search or token_pages: TMA is faster on sm90
    cost: total_us + 1
    workspaces:
      parts: {kind: scratch, bytes: parts_bytes}
      arrivals: {kind: self_resetting, bytes: 4 * teams * splits if in_workspace else 0}
    grid: kv_heads // HEADS, splits, row_blocks
    block: 32 * WARPS
    shared: shared_bytes
    pdl: true
    args: arguments(), out, lse, parts, arrivals
