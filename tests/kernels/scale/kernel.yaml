# y = x * c, with c in constant memory. It may run in place.
name: scale
problem: {n: int}
tensors:
  x: in f32[n]
  c: in f32[1]
  y: {type: "out f32[n]", may_alias: x}
reference: unverified
tolerance: exact
variants:
  only: {source: scale.cu, entry: scale_by_constant, grid: "cdiv(n, 128)", block: 128, constants: {factor: c}, args: "y, x, i32(n)"}
