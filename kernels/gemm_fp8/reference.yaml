# Structs of reference.cu, for the dense and the grouped GEMM.
format: 2
structs:
  # An Operand, whose scales have three axes or two.
  batched_operand(x, x_scales):
    data: x
    scales: x_scales
    batch_stride: i64(stride(x_scales, 0))
    row_stride: i64(stride(x_scales, 1))
    column_stride: i64(stride(x_scales, 2))
  operand(x, x_scales):
    data: x
    scales: x_scales
    batch_stride: i64(0)
    row_stride: i64(stride(x_scales, 0))
    column_stride: i64(stride(x_scales, 1))
