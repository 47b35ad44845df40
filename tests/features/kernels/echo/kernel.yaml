name: echo
problem: {n: int}
tensors:
  y: out f64[22]
scalars:
  shift: {type: int, test: -5}
  seed: {type: int, default: 0, test: 1099511627776}
  alpha: float
  negate: bool
reference: reference.py:echo
tolerance: exact
variants:
  only:
    source: echo.cu
    entry: echo
    grid: 1
    block: 1
    args:
      - y, i8(shift), u8(n), i16(-n), u16(65535), f16(alpha), bf16(alpha), bool(negate), u64(seed)
      - dim3(n, 2), float2(alpha, shift)
      - struct(tag=i8(7), four=int4(1, 2, shift, n), halves=half2(0.5, alpha), pair=double2(alpha, 1 / 4))
