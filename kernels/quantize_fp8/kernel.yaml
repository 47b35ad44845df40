# bf16 to e4m3 and scales, as gemm_fp8 takes them: per 1 x 128 for activations, per 128 x 128 for weights.
format: 2
name: quantize_fp8
problem:
  block_rows: [1, 128]
  m: int
  k: int
tensors:
  x: {type: "in bf16[m, k]", strides: [any, 1], align: 16}
  q: {type: "out e4m3[m, k]", strides: [any, 1], align: 8}
  scales:
    type: out f32[cdiv(m, block_rows), cdiv(k, 128)]
    strides: any(1 if block_rows == 1 else cdiv(k, 128)), any(round_up(m, 4) if block_rows == 1 else 1)
require:
  - max(m, k) <= 2**30: sizes are limited to 2^30
  - (k | stride(x, 0) | stride(q, 0)) % 8 == 0: K and the distance between rows must be multiples of 8
work:
  bytes: 3 * m * k
reference: reference.py:quantize
tolerance: exact
variants:
  registers:
    targets: sm89+
    source: quantize.cu
    entry: quantize_fp8
    params:
      THREADS: [64, 128, 256, 512, 1024]
      ROWS: [4, 8, 16, 32, 64, 128]
    default: {THREADS: 512, ROWS: 128}
    require:
      - block_rows == 1 or ROWS == 128: a block holds all the rows that share a scale
      - THREADS <= 16 * ROWS <= 8 * THREADS: a thread holds from 1 to 8 rows' vectors
    grid: cdiv(m, ROWS) * cdiv(k, 128)
    block: THREADS
    pdl: true
    args: x, q, scales, i32(m), i32(k), i64(stride(x, 0)), i64(stride(q, 0)), i64(stride(scales, 0)), i64(stride(scales, 1))
