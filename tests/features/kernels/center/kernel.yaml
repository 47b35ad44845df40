name: center
problem: {n: int}
tensors:
  x: {type: "in f32[n]", fill: "range(1, 2)"}
  y: out f32[n]
reference: reference.py:center
tolerance: {relative: 0, of_scale: 1.0e-5}
variants:
  only:
    source: center.cu
    entry: center
    params:
      BLOCK: {values: [256, 64], scope: runtime}
    let:
      grid_blocks: min(cdiv(n, BLOCK), resident_blocks)
    cooperative: true
    grid: grid_blocks
    block: BLOCK
    shared: 40000 + BLOCK * sizeof(double)
    workspaces:
      sums: {kind: scratch, bytes: 8 * grid_blocks}
    args: y, x, sums, i32(n)
