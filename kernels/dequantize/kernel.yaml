# The 16-bit matrix that a packed weight stands for, as [N, K]. The problem values are gemm_quant's: docs/quantized.md.
format: 1
name: dequantize
problem:
  n: int
  k: int
  dtype: [bf16, f16]
  packing_version: [1]
  rows: {type: int, default: "round_up(k, 128)", selects: false}
  rows8: &none {type: int, default: 0, selects: false}
  rows6: *none
  rows5: *none
  rows3: *none
  rows2: *none
  rows4: {type: int, default: rows - rows8 - rows6 - rows5 - rows3 - rows2, selects: false}
  group: {type: int, default: 128, selects: false}
  zeros: *none
  permuted: *none
tensors:
  weight:
    type: in u8[cdiv(n, 64), 8 * (8 * rows8 + 6 * rows6 + 5 * rows5 + 4 * rows4 + 3 * rows3 + 2 * rows2) + 64 * rows // group * (2 + zeros)]
    align: 16
  order: {type: "in i32[rows]", when: permuted}
  matrix: out dtype[n, k]
require:
  - n <= 2**30 and 0 < k <= rows <= 2**20: N is limited to 2^30, and K to 2^20
  - min(rows8, rows6, rows5, rows4, rows3, rows2) >= 0 and (rows8 | rows6 | rows5 | rows4 | rows3 | rows2) % 128 == 0:
      each width has whole blocks of 128 rows
  - rows8 + rows6 + rows5 + rows4 + rows3 + rows2 == rows: the widths must add up to the stored rows
  - group in (32, 64, 128) and (zeros | permuted) in (0, 1)
work:
  bytes: 2 * n * k + n * (8 * rows8 + 6 * rows6 + 5 * rows5 + 4 * rows4 + 3 * rows3 + 2 * rows2) // 8
inputs: ../gemm_quant/inputs.py:random_weight
reference:
  source: ../gemm_quant/reference.cu
  entry: dequantize_reference
  grid: n
  block: 256
  args: >-
    struct(weight, order, i32(rows8), i32(rows6), i32(rows5), i32(rows4), i32(rows3), i32(rows2), i32(rows), i32(group),
    i32(zeros)), matrix, i64(k)
# Equal values. The sign of a zero may differ.
tolerance: {relative: 0, of_scale: 0}

variants:
  blocks:
    source: dequantize.cu
    entry: dequantize
    let:
      end8: rows8 // 128
      end6: end8 + rows6 // 128
      end5: end6 + rows5 // 128
      end4: end5 + rows4 // 128
      end3: end4 + rows3 // 128
    grid: cdiv(n, 64), rows // 128
    block: 128
    args: >-
      weight, order,
      struct(i32(end8), i32(end6), i32(end5), i32(end4), i32(end3), i32(rows // 128), i32(128 // group), i32(zeros)),
      matrix, u32(n), u32(k)
