# Structs of operand.cuh, for the GEMMs' manifests.
format: 2
structs:
  # A gemm::BatchedMatrix, from a tensor with three axes or with two.
  batched_matrix(x):
    data: x
    batch_stride: i64(stride(x, 0))
    row_stride: i64(stride(x, 1))
    column_stride: i64(stride(x, 2))
  matrix(x):
    data: x
    batch_stride: i64(0)
    row_stride: i64(stride(x, 0))
    column_stride: i64(stride(x, 1))
