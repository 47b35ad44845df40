# y = 2 x, with one fault planted in every config but `none`. All the others are faster than it.
name: planted
problem:
  n: int
tensors:
  x: in f32[n]
  y: out f32[n]
reference: reference.py:double
tolerance: exact
variants:
  only:
    source: planted.cu
    entry: planted<Fault::{FAULT}>
    params:
      FAULT:
        values: [wrong, unwritten, before, after, input, trap, spin, syntax, registers, none]
        scope: template
    default: {FAULT: wrong}
    grid: cdiv(n, 1024)
    block: 1024
    args: y, x, i32(n)
