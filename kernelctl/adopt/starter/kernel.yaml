# yaml-language-server: $schema=kernel.schema.json
name: NAME
# What callers vary. One cubin serves every size.
problem:
  m: int
  n: int
tensors:
  x: in f32[m, n]
  y: out f32[n, m]
work:
  bytes: 8 * m * n
# Every config is checked against this before it is timed.
reference: reference.py:reference
tolerance: exact  # or {relative: 1e-5, of_scale: 1e-5}
variants:
  tiled:
    source: kernel.cu
    entry: transpose
    # Each reaches the source as a macro.
    params:
      TILE: [16, 32, 64]
      ROWS: [4, 8, 16]
      PAD: [0, 1]
    default: {TILE: 32, ROWS: 8, PAD: 1}
    require:
      - TILE * ROWS <= 1024: a block has at most 1,024 threads
    grid: cdiv(n, TILE), cdiv(m, TILE)
    block: TILE, ROWS
    args: y, x, i32(m), i32(n)
