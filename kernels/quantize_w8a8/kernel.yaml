# A matrix to int8 or e4m3, with a scale for each row or one for all, as gemm_w8a8 takes it. docs/w8a8.md explains it.
format: 2
name: quantize_w8a8
problem:
  m: int
  k: int
  q_dtype: [i8, e4m3]
  dtype: {type: [bf16, f16, f32], borrows: true}
  # Every cubin and every table entry serves both values of these.
  per_row: {type: int, default: 1, selects: false}
  zero_points: {type: int, default: 0, selects: false}
  given: {type: int, default: 0, selects: false}  # the scale is an input
batch_sizes: m
tensors:
  x: {type: "in dtype[m, k]", strides: [any, 1], align: 16}
  scale: {type: "in f32[m if per_row else 1, 1]", strides: [any, any], fill: "range(0.002, 0.05)", when: given}
  zero_point: {extends: scale, type: "in i32[m if per_row else 1, 1]", fill: "range(-128, 128)", when: given and zero_points}
  q: {type: "out q_dtype[m, k]", strides: [any, 1], align: 8}
  scales: {type: "out f32[m if per_row else min(m, 1), 1]", when: not given}
  zeros: {type: "out i32[m if per_row else min(m, 1), 1]", when: zero_points and not given}
require:
  - max(m, k) <= 2**30: sizes are limited to 2^30
  - k > 0 and (k | stride(x, 0) | stride(q, 0)) % 8 == 0: K must be a positive multiple of 8, and so must the distance between rows
  - q_dtype == 'i8' or not zero_points: only int8 has zero points
  - (per_row | zero_points | given) in (0, 1)
work:
  bytes: (sizeof(dtype) + 1) * m * k
reference: reference.py:quantize
tolerance: exact
structs:
  row_values(x): {data: x, stride: "i64(stride(x, 0) * per_row)"}
variants:
  rows:
    targets: sm80+
    source: quantize.cu
    summation: {}
    params:
      VECTORS: [1, 2, 4]
    default: {VECTORS: 2}
    let:
      range_count: 0 if per_row or given else min(m, 4 * sms)
    require:
      - q_dtype == 'i8' or target not in ('sm80', 'sm86', 'sm87', 'sm88'): e4m3 needs sm89 or later
    cost: 2 + (sizeof(dtype) * (1 + (range_count > 0)) + 1) * m * k / bandwidth
    workspaces:
      ranges: {kind: scratch, bytes: 8 * range_count}
    block: min(1024, round_up(cdiv(k, 8 * VECTORS), 32))
    pdl: true
    launches:
      - entry: w8a8_ranges
        when: range_count > 0
        grid: range_count
        args: x, i64(stride(x, 0)), i32(m), i32(k), ranges
      - entry: quantize_w8a8
        grid: m
        args: >-
          x, i64(stride(x, 0)), q, i64(stride(q, 0)), i32(k), row_values(scale), row_values(zero_point), ranges, i32(range_count),
          scales, zeros
