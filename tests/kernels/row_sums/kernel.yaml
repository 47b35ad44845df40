# sums = alpha * (x @ weights) + bias, in two launches. It uses most of what a manifest can say.
name: row_sums
problem:
  m: int
  n: {type: int, default: 64}
  biased: [0, 1]
batch_sizes: m
scalars:
  alpha: {type: float, default: 1}
tensors:
  x: {type: "in f32[m, n]", strides: [any, 1], fill: "range(-1, 1)"}
  weights: {type: "in f32[n]", fill: "reference.py:weights"}
  bias: {type: "in f32[m]", when: biased}
  sums: out f32[m]
require:
  - n <= 1024: the weights must fit constant memory
reference: reference.py:row_sums
tolerance: {relative: 1e-5, of_scale: 1e-5}
variants:
  split:
    source: row_sums.cu
    params:
      BLOCK: {values: [32, 128], scope: template}
      SPLITS: {values: [1, 2, 4], scope: runtime}
      RESETS: {values: [1, 0], scope: runtime}
    default: {BLOCK: 32, SPLITS: 2}
    require:
      - n % SPLITS == 0
    consider:
      - RESETS or (SPLITS == 1 and BLOCK == 32)
    summation: {params: SPLITS}
    workspaces:
      parts: {kind: scratch, bytes: 4 * m * SPLITS}
      blocks_done: {kind: zeroed, bytes: 4}
      flag: {kind: self_resetting, bytes: 4}
    block: BLOCK
    launches:
      - entry: demo::partial_sums<{BLOCK}>
        grid: cdiv(m, BLOCK), SPLITS
        constants: {weights: weights}
        args: struct(i32(m), x, i64(stride(x, 0)), i32(n // SPLITS)), parts, blocks_done, flag
      - entry: demo::finish
        grid: cdiv(m, BLOCK)
        args: sums, parts, bias, i32(m), i32(SPLITS), f32(alpha), blocks_done, flag, bool(RESETS)
