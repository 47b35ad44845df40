# Every operation of f32x2.cuh, on the bits of floats: results[ftz, rounding, operation].
name: f32x2
problem:
  n: int
tensors:
  operands: {type: "in u32[3, n, 2]", align: 8}
  results: {type: "out u32[2, 4, 3, n, 2]", align: 8}
reference: reference.py:exact_results
tolerance: exact
variants:
  all:
    source: f32x2.cu
    entry: all_operations
    grid: cdiv(n, 128)
    block: 128
    args: operands, results, i32(n)
