// The decoder for a manifest's compile-time choice `weight_format`.
#pragma once
#include "mxfp4.cuh"

namespace kc {

// The bytes that each column has in one row of a block's scales. MXFP4 has a single row.
#ifdef weight_format_mxfp4
enum { COLUMN_SCALE_BYTES = 4 };
#else
enum { COLUMN_SCALE_BYTES = 2 };
#endif

// Calls `body` with the FragmentType for blocks of this width.
template <class T, class Body>
KC_DEVICE void with_weight_fragment(int bits, const Packing& packing, Body body) {
#ifdef weight_format_mxfp4
    body(FragmentType<Mxfp4Fragment<T>>{});
#else
    with_fragment_type<T>(bits, packing, body);
#endif
}

// Multiplies sums of such fragments by the factor that decoding left out.
template <class T, int ROWS, int COUNT>
KC_DEVICE void rescale_sums(float (&acc)[ROWS][COUNT]) {
#ifdef weight_format_mxfp4
#pragma unroll
    for (int i = 0; i < ROWS * COUNT; ++i) acc[i / COUNT][i % COUNT] *= Mxfp4Fragment<T>::SUM_SCALE;
#endif
}

}  // namespace kc
