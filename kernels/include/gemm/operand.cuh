// The GEMMs' operands in global memory. The macro `layout` says which are transposed.
#pragma once
#include "../numeric.cuh"

namespace kc::gemm {

// Ordinarily K is the dense axis of A and of B. In a transposed one it is M, or N.
#if defined(layout_tn) || defined(layout_tt)
constexpr bool A_TRANSPOSED = true;
#else
constexpr bool A_TRANSPOSED = false;
#endif
#if defined(layout_nn) || defined(layout_tn)
constexpr bool B_TRANSPOSED = true;
#else
constexpr bool B_TRANSPOSED = false;
#endif

// A matrix for each member of the batch. Strides are in elements.
template <class T>
struct BatchedMatrix {
    T* data;
    i64 batch_stride, row_stride, column_stride;

    KC_DEVICE T* at(int batch_index, int row, int column) const {
        return data + batch_index * batch_stride + row * row_stride + column * column_stride;
    }
};

}  // namespace kc::gemm
