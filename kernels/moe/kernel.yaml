# A mixture-of-experts layer: out[t] = sum of w[t, j] * W2[e] act(W1[e] x[t]), with e = ids[t, j]. docs/moe.md explains it.
format: 2
name: moe
problem:
  m: int  # tokens
  experts: int  # on this GPU
  top_k: int
  hidden: int
  width: int  # of an expert
  weight_type: [dense, fp8, int4, int8, mxfp4]
  dtype: {type: [bf16, f16], borrows: true}
  activation: {type: [silu, gelu, gelu_tanh, relu2, swiglu_oai], borrows: true}
  # Where W1 and its bias have the gate's rows. A packed W1 always has each gate just before its up.
  gate_order: {type: [gate_first, up_first, interleaved, none], borrows: true}
  id_type: {type: [i32, i64], borrows: true}
  routing_type: {type: [f32, bf16, f16], borrows: true}
  # Every cubin and every table entry serves all the values of the rest.
  global_experts: {type: int, default: experts, selects: false}
  mapped: {type: int, default: global_experts != experts, selects: false}
  w1_biased: {type: int, default: 0, selects: false}
  w2_biased: {type: int, default: w1_biased, selects: false}
  weight_on_input: {type: int, default: 0, selects: false}
  per_channel: {type: int, default: 0, selects: false}  # whether FP8 has a scale for each row, and not each 128 x 128
  group: {type: int, default: "32 if weight_type == 'mxfp4' else 128", selects: false}
  zeros: {type: int, default: 0, selects: false}
batch_sizes: m
tensors:
  x: {type: "in dtype[m, hidden]", strides: [any, 1], align: 16}
  topk_ids: in id_type[m, top_k]
  topk_weights: in routing_type[m, top_k]
  expert_map: {type: "in i32[global_experts]", when: mapped}
  w1: {type: "in dtype[experts, w1_rows, hidden]", strides: [any, any, 1], align: 16, when: weight_type == 'dense', fill: "normal(0, 1 / sqrt(hidden))"}
  w2: {extends: w1, type: "in dtype[experts, hidden, width]", fill: "normal(0, 1 / sqrt(width))"}
  fp8_w1: {extends: w1, type: "in e4m3[experts, w1_rows, hidden]", when: fp8, fill: "normal(0, 64)"}
  fp8_w2: {extends: fp8_w1, type: "in e4m3[experts, hidden, width]"}
  w1_scales:
    type: in f32[experts, cdiv(w1_rows, scale_rows), 1 if per_channel else cdiv(hidden, 128)]
    strides: [any, any, any]
    when: fp8
    fill: inputs.py:w1_scales
  w2_scales: {extends: w1_scales, type: "in f32[experts, cdiv(hidden, scale_rows), 1 if per_channel else cdiv(width, 128)]", fill: "inputs.py:w2_scales"}
  packed_w1: {type: "in u8[experts, cdiv(w1_rows, 64), cdiv(hidden, 128) * block_bytes]", align: 16, when: packed, fill: "inputs.py:packed_w1"}
  packed_w2: {extends: packed_w1, type: "in u8[experts, cdiv(hidden, 64), cdiv(width, 128) * block_bytes]", fill: "inputs.py:packed_w2"}
  w1_bias: {type: "in dtype[experts, w1_rows]", when: w1_biased}
  w2_bias: {type: "in dtype[experts, hidden]", when: w2_biased}
  out: {type: "out dtype[m, hidden]", strides: [any, 1], align: 16, may_alias: [x]}
require:
  - 1 <= experts <= 4096 and 1 <= global_experts <= 2**20: there must be 1 to 4,096 experts on a GPU, and up to 2^20 in all
  - 1 <= top_k <= 32: a token must choose 1 to 32 experts
  - 0 < min(hidden, width) and max(hidden, width) <= 2**18 and (hidden | width) % (16 if fp8 else 8) == 0:
      the hidden size and the experts' width must be multiples of 8, or of 16 in FP8, up to 2^18
  - slots <= 2**24 and max(m * stride(x, 0), slots * width, (slots + 8 * experts) * (hidden + width) // 4) < 2**35:
      there are too many tokens; split them
  - (stride(x, 0) | stride(out, 0)) % 8 == 0 and (w1_step | w1_pitch | w2_step | w2_pitch) * size % 16 == 0:
      rows must be a multiple of 16 bytes apart
  - mapped or global_experts == experts: only an expert_map can name more experts than there are here
  - (mapped | w1_biased | w2_biased | weight_on_input | per_channel | zeros) in (0, 1)
  - "group == 32 and not zeros if weight_type == 'mxfp4' else group in (32, 64, 128)"
work:
  flops: 2 * local_slots * weights_of_expert
  bytes: active * weights_of_expert * bits // 8 + 2 * min(m, local_slots) * hidden + 2 * m * hidden
inputs: inputs.py:routing
reference:
  source: reference.cu
  block: 16, 16
  workspaces:
    lists: {kind: scratch, bytes: 4 * (slots + 2 * experts)}
    activations: {kind: scratch, bytes: 8 * slots * width + 4 * m * hidden}
  launches:
    - {entry: moe_reference_begin, grid: "max(experts, m)", args: "reference()"}
    - {entry: moe_reference_up, grid: "cdiv(width, 64), experts, cdiv(slots, 256 * experts)", args: "reference()"}
    - {entry: moe_reference_down, grid: "cdiv(hidden, 64), experts, cdiv(slots, 256 * experts)", args: "reference()"}
    - {entry: moe_reference_end, grid: m, args: "reference()"}
tolerance:
  # Half a unit in the last place for the final rounding. The activation's output and each expert's are rounded too, and
  # the scale is such that these are six or more standard deviations of all those errors.
  relative: 1 / 256 if dtype == 'bf16' else 1 / 2048
  of_scale: 0.17 if fp8 else (4 / 256 if dtype == 'bf16' else 4 / 2048) + 0.0005 * (1 + (hidden + width) / 16384)
peers:
  triton: peers/vllm_triton.py:Triton
  torch_grouped_mm: peers/grouped.py:TorchGroupedMm
  deepgemm: peers/grouped.py:DeepGemm
  marlin: peers/vllm_marlin.py:Marlin
  humming: peers/humming_experts.py:HummingIndexed
  humming_grouped: peers/humming_experts.py:HummingGrouped
# Peers round more of the values in between, and quantise x with other scales.
peer_reference:
  extends: reference
  defines: {FOR_PEERS: 1}

let:
  fp8: weight_type == 'fp8'
  packed: weight_type not in ('dense', 'fp8')
  size: 1 if fp8 else 2
  bits: 16 if weight_type == 'dense' else 8 if weight_type in ('fp8', 'int8') else 4
  halves: 1 if gate_order == 'none' else 2
  w1_rows: halves * width
  scale_rows: 1 if per_channel else 128
  block_bytes: 1024 * bits + 64 * 128 // group * (1 if weight_type == 'mxfp4' else 2 + zeros)
  # From one expert's weights to the next, and from row to row. A tensor that is absent has strides of 0.
  w1_step: stride(w1, 0) + stride(fp8_w1, 0)
  w1_pitch: stride(w1, 1) + stride(fp8_w1, 1)
  w2_step: stride(w2, 0) + stride(fp8_w2, 0)
  w2_pitch: stride(w2, 1) + stride(fp8_w2, 1)
  weights_of_expert: (w1_rows + width) * hidden

  # What a routing is expected to be like. `active` is the experts that get a token, which inputs.py mirrors.
  slots: m * top_k
  local_slots: cdiv(slots * experts, global_experts)
  active: min(cdiv(experts * local_slots * (local_slots + 2 * experts), local_slots * (local_slots + 2 * experts) + 2 * experts**2), slots)
  rows: cdiv(local_slots, max(active, 1))

  # The tiles, as in layer.cuh.
  up_columns: TILE_N // halves
  chain_k: min(up_columns, 128)
  up_tiles: cdiv(width, up_columns)
  down_tiles: cdiv(hidden, TILE_N)
  row_tiles: active * cdiv(rows + rows // 4, TILE_M)
  most_row_tiles: min(slots // TILE_M + experts, slots)
  accumulators: SLABS * TILE_M // 2
  staging_bytes: 2 * min(TILE_M, 4096 // TILE_N) * (2 * TILE_N + 16)
  operand_bytes: 256 * TILE_M + TILE_N // 64 * block_bytes if packed else 128 * (TILE_M + TILE_N)
  # A config with room for this runs every packing.
  largest_stage: round_up(256 * TILE_M + TILE_N * (16 * bits + 12) if packed else operand_bytes + 16 * TILE_M + 128, 1024)
  sort_blocks: min(cdiv(slots, 1024), 32) if SORT else 0

  # The values of what only `wgmma` has.
  SORT: 1
  counter_count: 0
  up_span: 1
  down_span: 1

  # The cost model's parts that the variants share.
  weight_bytes: active * weights_of_expert * bits / 8
  memory_us: 1.08 * (weight_bytes + 2 * local_slots * (hidden + width)) / bandwidth
  other_us: 4 + 2.5 * (SORT or fp8) + (2 * (local_slots + m) + (3 * m if fp8 else 0)) * hidden / bandwidth
  limits_us: sqrt(sqrt(tensor_us**4 + feed_us**4 + memory_us**4))
structs:
  # Those of routing.cuh and layer.cuh.
  routing:
    ids: topk_ids
    weights: topk_weights
    expert_map: expert_map
    slots: i32(slots)
    top_k: i32(top_k)
    experts: i32(experts)
    global_experts: i32(global_experts)
  sorted: {slots: sorted_slots, tiles: tiles, tile_count: tile_count}
  packing:
    ends: [i32(0), i32(0), i32(0), i32(0), i32(0), i32(0)]  # unused, since an expert has one width
    groups: i32(128 // group)
    zeros: i32(zeros)
  gemm(input, input_stride, w, panels, scales, bias, output, n, k, span):
    x: input
    weights: w
    panels: panels
    scales: scales
    bias: bias
    out: output
    x_stride: i64(input_stride * size)
    expert_stride: i64(2 * stride(w, 0) + stride(panels, 0))
    row_stride: i64(2 * stride(w, 1) + stride(panels, 1))
    scales_expert: i64(stride(scales, 0))
    scales_row: i64(stride(scales, 1))
    scales_k: i64(stride(scales, 2))
    packing: packing()
    n: i32(n)
    k: i32(k)
    span: i32(span)
  layer(tokens, token_stride):
    up: gemm(tokens, token_stride, w1, packed_w1, w1_scales, w1_bias, h, width, hidden, up_span)
    down: gemm(h, width, w2, packed_w2, w2_scales, w2_bias, y, hidden, width, down_span)
    routing: routing()
    sorted: sorted()
    x_scales: x_scales
    h_scales: h_scales
    per_channel: i32(per_channel)
    weight_on_input: i32(weight_on_input)
  stages: {depth: u32(depth), bytes: u32(stage_bytes)}
  # The Problem of reference.cu.
  reference:
    x: x
    ids: topk_ids
    weights: topk_weights
    expert_map: expert_map
    w1: reference_matrix(w1, fp8_w1, packed_w1, w1_scales, w1_bias, w1_rows, hidden)
    w2: reference_matrix(w2, fp8_w2, packed_w2, w2_scales, w2_bias, hidden, width)
    lists: lists
    activations: activations
    out: out
    scale: scale(out)
    m: i32(m)
    top_k: i32(top_k)
    experts: i32(experts)
    global_experts: i32(global_experts)
    weight_on_input: i32(weight_on_input)
  reference_matrix(w, fp8_w, panels, scales, bias, n, k):
    values: w
    fp8_values: fp8_w
    panels: panels
    scales: scales
    bias: bias
    expert_bytes: i64(stride(panels, 0))
    n: i32(n)
    k: i32(k)
    per_channel: i32(per_channel)
    group: i32(group)
    zeros: i32(zeros)

variants:
  wgmma:
    extends: mma
    targets: sm90
    source: wgmma/wgmma.cu
    entry: moe_wgmma
    summation: {params: [TILE_N]}  # in FP8, it decides how much of K shares a scale
    params:
      TILE_M: [8, 16, 32, 64, 128, 192, 256]
      TILE_N: [64, 128, 256]
      SLABS: [1, 2]
      RESIDENT: [1, 2, 3]
      SORT: {values: [1, 0], scope: runtime}
      SPAN: {values: [64, 256], scope: runtime}
    default: {TILE_M: 64, TILE_N: 128, SLABS: 1, RESIDENT: 1, SORT: 1, SPAN: 256}
    let:
      consumers: TILE_N // (64 * SLABS)
      launch_registers: 64 // (RESIDENT * (consumers + 1)) * 8
      producer_registers: 72 if TILE_M > 128 else 56 if TILE_M > 64 and consumers * RESIDENT < 4 else 40
      registers: min(232, (launch_registers * (consumers + 1) - producer_registers) // (8 * consumers) * 8)
      stage_bytes: round_up(operand_bytes + (128 + 512 // chain_k * TILE_M if fp8 else 0), 1024)
      other_bytes: staging_bytes + 24 * TILE_M + 528
      room: (max_shared + 1024) // RESIDENT - 1024 - other_bytes
      depth: min(24, room // stage_bytes)
      counter_count: 1 + (experts if SORT else slots)
      # A block takes about SPAN * 1024 weights at a time, or fewer if there would be too little work to share out.
      up_span: max(min(cdiv(SPAN * 1024, TILE_N * hidden), row_tiles * up_tiles // (4 * sms * RESIDENT)), 1)
      down_span: max(min(cdiv(SPAN * 1024, TILE_N * width), cdiv(row_tiles * down_tiles, 2 * sms * RESIDENT)), 1)
      # The cost model. An SM's share of the weights counts whole tiles.
      share: TILE_N * (cdiv(row_tiles * up_tiles, sms) * hidden + cdiv(row_tiles * down_tiles, sms) * (width + 128))
      tokens: min(local_slots / max(row_tiles, 1) + TILE_M / 16, TILE_M)
      tensor_us: share * ((4 if packed else 2) * (1.3 * tokens + (14 if consumers * RESIDENT > 1 else 40)) / tensor_rate + (1 / 60000 if packed else 0))
      feed_us: share * (bits / 8 + size * tokens / TILE_N) / 70000
    require:
      - TILE_N % (64 * SLABS) == 0 and RESIDENT * (consumers + 1) <= 6: an SM has up to six warpgroups
      - accumulators + (32 + 40 * SLABS if packed else 32 + 64 // chain_k * TILE_M if fp8 else 48) <= registers and TILE_M // 2 + 30 <= launch_registers:
          the tile does not fit the registers
      - 2 * largest_stage <= room or depth >= 2: two stages do not fit shared memory
      - SORT or slots <= 32: only a warp's worth of slots can do without a sort
    consider:
      - min(rows, 64) <= TILE_M <= max(min(6 * rows, 2 * m - 1), 8) and (SORT or TILE_M == 8): the tile does not suit an expert's tokens
      - depth >= 3: too little would be in flight
      - rows <= 64 or TILE_M * TILE_N * RESIDENT >= 128 * 128: the tile is too small to feed the tensor cores
      - TILE_N < 256 or packed or TILE_M >= 64: only many tokens, or decoding, gain by so wide a tile
      - packed or (RESIDENT <= 2 and consumers <= 2 and (SLABS == 1 or TILE_N == 256)): more warps only help to decode
      - SPAN == 256 or TILE_N * min(hidden, width) < 256 * 1024: a block takes one tile at a time either way
    cost: limits_us + other_us
    tensor_maps:
      w1_map:
        tensor: w1
        shape: experts, width // 8, halves, 8, hidden
        strides: >-
          w1_step, (16 if gate_order == 'interleaved' else 8) * w1_pitch, (1 if gate_order == 'interleaved' else width) * w1_pitch,
          (2 if gate_order == 'interleaved' else 1) * w1_pitch, 1
        box: 1, up_columns // 8, halves, 8, 128 // size
        swizzle: 128
      w2_map:
        tensor: w2
        shape: experts, hidden // 8, 1, 8, width
        strides: w2_step, 8 * w2_pitch, w2_pitch, w2_pitch, 1
        box: 1, TILE_N // 8, 1, 8, 128 // size
        swizzle: 128
      fp8_w1_map: {extends: w1_map, tensor: fp8_w1}
      fp8_w2_map: {extends: w2_map, tensor: fp8_w2}
    grid: sms * RESIDENT
    block: 128 * (consumers + 1)
    shared: depth * stage_bytes + other_bytes
    pdl: true
    launches:
      - when: SORT or fp8
        source: prepare.cu
        entry: moe_prepare
        grid: sort_blocks + m * fp8
        block: 512
        shared: 16 * experts * SORT
        args: routing(), sorted(), i32(sort_blocks), i32(TILE_M), x, i64(stride(x, 0)), i32(hidden), quantized, x_scales
      - {when: fp8, args: "fp8_w1_map, fp8_w2_map, layer(quantized, hidden), stages(), counters"}
      - {when: not fp8, args: "w1_map, w2_map, layer(x, stride(x, 0)), stages(), counters"}
      - source: sum.cu
        entry: moe_sum
        grid: m, cdiv(hidden, 1024)
        block: 128
        shared: 0
        args: routing(), y, out, i64(stride(out, 0)), i32(hidden), counters, i32(counter_count)

  mma:
    targets: sm80+
    source: mma.cu
    entry: moe_mma
    summation: {}
    params:
      TILE_M: [8, 16, 32, 64]
      TILE_N: [64, 128, 256]
      SLABS: [1, 2, 4]
      STAGES: [2, 3, 4]
    default: {TILE_M: 32, TILE_N: 128, SLABS: 2, STAGES: 3}
    let:
      stage_bytes: round_up(operand_bytes, 1024)
      share: TILE_N * (cdiv(row_tiles * up_tiles, sms) * (hidden + 256) + cdiv(row_tiles * down_tiles, sms) * (width + 256))
      tensor_us: share * ((4 if packed else 2) * TILE_M * (1.6 + 18.3 / TILE_M + 1.1 / SLABS) / tensor_rate + (1 / 45000 if packed else 0))
      feed_us: share * (bits / 8 + 2 * min(rows, TILE_M) / TILE_N) / (12000 * STAGES)
    require:
      - not fp8: FP8 experts need sm90
      - TILE_N // (64 * SLABS) in (1, 2): a block has 4 or 8 warps
      - STAGES * largest_stage + 12 * TILE_M <= max_shared: the stages do not fit shared memory
    consider:
      - min(rows, 64) <= TILE_M <= max(4 * rows, 8): the tile does not suit an expert's tokens
      - SLABS * 32 >= TILE_M and SLABS * 4 <= TILE_M: the warps' tiles should be near square
      - target != 'sm90': wgmma is faster on sm90
    cost: limits_us + other_us + 3
    workspaces:
      sorted_slots: {kind: scratch, bytes: 4 * slots * SORT}
      tiles: {kind: scratch, bytes: 16 * most_row_tiles * SORT}
      tile_count: {kind: scratch, bytes: 4 * SORT}
      quantized: {kind: scratch, bytes: m * hidden * fp8}
      x_scales: {kind: scratch, bytes: 4 * m * fp8}
      h: {kind: scratch, bytes: slots * width * size}
      h_scales: {kind: scratch, bytes: "4 * (most_row_tiles if SORT else slots) * cdiv(width, chain_k) * TILE_M * fp8"}
      y: {kind: scratch, bytes: 2 * slots * hidden}
      counters: {kind: self_resetting, bytes: 4 * counter_count}
    block: 2 * TILE_N // SLABS
    shared: max(STAGES * stage_bytes, staging_bytes) + 12 * TILE_M
    pdl: true
    launches:
      - source: prepare.cu
        entry: moe_prepare
        grid: sort_blocks + m * fp8
        block: 512
        shared: 16 * experts * SORT
        args: routing(), sorted(), i32(sort_blocks), i32(TILE_M), x, i64(stride(x, 0)), i32(hidden), quantized, x_scales
      - {grid: most_row_tiles * up_tiles, args: "layer(x, stride(x, 0)), bool(0), u32(stage_bytes)"}
      - {grid: most_row_tiles * down_tiles, args: "layer(x, stride(x, 0)), bool(1), u32(stage_bytes)"}
      - source: sum.cu
        entry: moe_sum
        grid: m, cdiv(hidden, 1024)
        block: 128
        shared: 0
        args: routing(), y, out, i64(stride(out, 0)), i32(hidden), counters, i32(counter_count)
