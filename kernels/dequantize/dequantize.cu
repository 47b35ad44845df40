// Decodes packed weights to a 16-bit matrix of shape [N, K]. Four warps take one block of one panel.
#include "weight_format.cuh"

using namespace kc;
using Element = dtype;

constexpr int LARGEST_BLOCK_BYTES = PANEL_COLUMNS * (BLOCK_ROWS + BLOCK_ROWS / SMALLEST_GROUP * 3);

extern "C" __global__ void __launch_bounds__(4 * WARP)
dequantize(const u8* weight, const u32* order, Packing packing, Element* matrix, u32 n, u32 k) {
    const int panel = blockIdx.x, block = blockIdx.y, strip = warp_id();
    const u32 column = panel * PANEL_COLUMNS + strip * STRIP_COLUMNS + lane_id() / 4 * 2;
    const bool in_pairs = !order && (u64(matrix) / sizeof(Element) | k) % 2 == 0;

    __shared__ uint4 staged[LARGEST_BLOCK_BYTES / 16];
    const int bits = packing.segment(block, block + 1).bits;
    const uint4* source = reinterpret_cast<const uint4*>(weight + u64(panel) * packing.panel_bytes() + packing.offset(block));
    for (u32 i = threadIdx.x; i < packing.block_bytes(bits) / 16; i += 4 * WARP) staged[i] = source[i];
    __syncthreads();

    u32 fragments[BLOCK_STEPS][4];
    with_weight_fragment<Element>(bits, packing, [&](auto type) {
        typename decltype(type)::type packed;
        packed.load(__cvta_generic_to_shared(staged), strip, packing);
#pragma unroll
        for (int step = 0; step < BLOCK_STEPS; ++step) packed.decode(fragments[step], step);
    });
#if defined(weight_format_mxfp4) && defined(dtype_bf16)
    const u32 factor = pack<Element>(Mxfp4Fragment<Element>::SUM_SCALE, Mxfp4Fragment<Element>::SUM_SCALE);
#pragma unroll
    for (int i = 0; i < 4 * BLOCK_STEPS; ++i) fragments[i / 4][i % 4] = Pairs<Element>::multiply(fragments[i / 4][i % 4], factor);
#endif
#pragma unroll
    for (int i = 0; i < 4 * BLOCK_STEPS; ++i) {
        if (column + i % 2 >= n) continue;
        const u32 pair = fragments[i / 4][i % 4], row = block * BLOCK_ROWS + i / 2 * 8 + lane_id() % 4 * 2;
        Element* const line = matrix + u64(column + i % 2) * k;
        if (in_pairs) {
            if (row < k) *reinterpret_cast<u32*>(line + row) = pair;
        } else {
            for (int half = 0; half < 2; ++half)
                if (const u32 input = order ? order[row + half] : row + half; input < k) line[input].bits = pair >> 16 * half;
        }
    }
}
