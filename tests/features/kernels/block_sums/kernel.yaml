name: block_sums
problem: {n: int}
tensors:
  x: {type: "in f32[n]", fill: "range(1, 2)"}
  sums: out f32[tiles]
let:
  tiles: cdiv(n, BLOCK)
reference: reference.py:total
tolerance: {relative: 1.0e-5, of_scale: 0}
variants:
  only:
    source: block_sums.cu
    entry: block_sums<{BLOCK}>
    params:
      BLOCK: {values: [256, 64], scope: template}
      SKIPS_LAST: {values: [0, 1], scope: runtime}
    grid: tiles
    block: BLOCK
    shared: sizeof(Staging<{BLOCK}, float>) + 2 * sizeof(double)
    args: sums, x, i32(n), bool(SKIPS_LAST)
