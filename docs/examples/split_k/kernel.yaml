name: split_k
problem:
  m: int
  n: int
  k: int
tensors:
  a: in f32[m, k]
  b: in f32[n, k]
  c: out f32[m, n]
scalars:
  alpha: {type: float, default: 1}
work:
  flops: 2 * m * n * k
  bytes: 4 * (m * k + n * k + m * n)
reference: reference.py:reference
tolerance: {relative: 1e-5, of_scale: 1e-4}
variants:
  tiled:
    source: split_k.cu
    params:
      TILE: {values: [8, 16, 32], scope: template}
      DEPTH: {values: [32, 64], scope: template}
      SPLITS: {values: [1, 8, 32, 64], scope: runtime}  # one cubin serves them all
    default: {TILE: 16, DEPTH: 32, SPLITS: 1}
    workspaces:
      partial: {kind: scratch, bytes: 4 * SPLITS * m * n}
    # Both launches take this. Since the members are named, the compiler checks each against `Params`.
    args: struct(a=a, b=b, partial=partial, m=i32(m), n=i32(n), k=i32(k), splits=i32(SPLITS), alpha=f32(alpha), c=c)
    launches:
      - entry: split_k::multiply<{TILE}, {DEPTH}>
        grid: cdiv(n, TILE), cdiv(m, TILE), SPLITS
        block: TILE, TILE
      - entry: split_k::reduce<256>
        grid: cdiv(m * n, 256)
        block: 256
