# The 16-bit matrix that a packed weight stands for, as [N, K]. The problem values are gemm_quant's: docs/quantized.md.
format: 2
name: dequantize
fragments: quantized.yaml
problem:
  n: int
  k: int
  dtype: [bf16, f16]
  packing_version: [1]
  weight_format: [integer, mxfp4]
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
tensors:
  weight: {type: "in u8[cdiv(n, 64), panel_bytes]", align: 16}
  order: {type: "in i32[rows]", when: permuted}
  matrix: out dtype[n, k]
require:
  - n <= 2**30 and 0 < k <= rows <= 2**20: N is limited to 2^30, and K to 2^20
  - whole_blocks
  - widths_add_up
  - mxfp4_layout
  - group in (32, 64, 128) and (zeros | permuted) in (0, 1)
work:
  bytes: 2 * n * k + n * column_bits // 8
inputs: ../gemm_quant/inputs.py:random_weight
reference:
  source: ../gemm_quant/reference.cu
  entry: dequantize_reference
  grid: n
  block: 256
  args: reference_weights(), matrix, i64(k)
# Equal values. The sign of a zero may differ.
tolerance: {relative: 0, of_scale: 0}

variants:
  blocks:
    targets: sm80+
    source: dequantize.cu
    entry: dequantize
    grid: cdiv(n, 64), rows // 128
    block: 128
    args: weight, order, packing(), matrix, u32(n), u32(k)
