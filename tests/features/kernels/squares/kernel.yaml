name: squares
problem:
  n: int
  dtype: [c64, c128]
tensors:
  x: in dtype[n]
  mask: in bool[n]
  y: out dtype[n]
  positive: out bool[n]
reference: reference.py:squares
tolerance: {relative: 1.0e-6, of_scale: 0}
variants:
  only:
    source: squares.cu
    entry: squares<{dtype}>
    params:
      FAULT: {values: [0, 1, 2, 3], scope: runtime}
    grid: cdiv(n, 128)
    block: 128
    args: y, positive, x, mask, i32(n), i32(FAULT)
