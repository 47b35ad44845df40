// Y^T = W^T * X^T for sm80 and later: a cp.async ring of packed weights and X, with the weights decoded in registers
// as the A operand of mma.sync. A block computes one tile, or a part of its K.
#include "output.cuh"
#include "pdl.cuh"
#include "scheduler.cuh"
#include "sm80/cp_async.cuh"
#include "sm80/quantized_step.cuh"
#include "weight_format.cuh"
#include "workspace_reduce.cuh"

using namespace kc;
using Element = dtype;

constexpr int PANELS = TILE_N / PANEL_COLUMNS;  // SLABS of them for each four warps
constexpr int THREADS = 4 * WARP * PANELS / SLABS;
constexpr int FRAGMENTS = TILE_M / 8;
// A stage has X in two boxes of 64 swizzled columns, then the panels.
constexpr int BOX_BYTES = TILE_M * 128, X_BYTES = 2 * BOX_BYTES;

// A thread's part in copying the tile's blocks, one after another.
struct Loader {
    const Element* x;
    i64 x_stride;
    int rows_left, k;
    const u8* panels[PANELS];
    int block, end;

    KC_DEVICE void load_next(u32 stage, const Packing& packing) {
        if (block < end) {
            const u32 bytes = packing.block_bytes(packing.segment(block, end).bits);
#pragma unroll
            for (int i = 0; i < PANELS; ++i) {
#pragma unroll 1
                for (u32 offset = 16 * threadIdx.x; offset < bytes; offset += 16 * THREADS)
                    copy_async(stage + X_BYTES + i * bytes + offset, panels[i] + offset, true);
                panels[i] += bytes;
            }
            const int chunk = threadIdx.x % 16, column = block * BLOCK_ROWS + 8 * chunk;
#pragma unroll
            for (int pass = 0; pass < ceil_div(TILE_M * 16, THREADS); ++pass) {
                const int row = (pass * THREADS + threadIdx.x) / 16;
                if (row < TILE_M)
                    copy_async(stage + chunk / 8 * BOX_BYTES + swizzle<128>(row * 128 + chunk % 8 * 16), x + row * x_stride + column,
                               row < rows_left && column < k);
            }
            ++block;
        }
        commit_copies();
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
gemm_quant_mma(const Element* x, i64 x_stride, int k, const u8* weight, Packing packing, Output<Element> output, u32 stage_bytes,
               float4* parts, u32* arrivals KC_AND_EPILOGUE) {
    const TileIndex tile = Raster<TILE_M, TILE_N>(output.m, output.n, true)[blockIdx.x];
    const Span blocks = split_range(packing.blocks(), blockIdx.y, gridDim.y);
    const int warp = warp_id(), first_row = tile.m * TILE_M;
    Loader loader{x + first_row * x_stride, x_stride, output.m - first_row, k, {}, blocks.begin, blocks.end};
#pragma unroll
    for (int i = 0; i < PANELS; ++i) {
        // Past the last panel, that one is read again, and nothing is stored.
        const int panel = min(tile.n * PANELS + i, (output.n - 1) / PANEL_COLUMNS);
        loader.panels[i] = weight + u64(panel) * packing.panel_bytes() + packing.offset(blocks.begin);
    }
    allow_next_kernel();
    wait_for_previous_kernel();

    u32 reading = shared_base(), writing = reading;
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; ++i, writing += stage_bytes) loader.load_next(writing, packing);
    const u32 last = writing;
    KC_EPILOGUE.prefetch(first_row + warp % 4 * (TILE_M / 4), tile.n * TILE_N + warp / 4 * SLABS * PANEL_COLUMNS, TILE_M / 4, SLABS * PANEL_COLUMNS);

    float acc[SLABS * FRAGMENTS][4] = {};
    for (int block = blocks.begin; block < blocks.end; ++block) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        loader.load_next(writing, packing);
        const int bits = packing.segment(block, blocks.end).bits;
        with_weight_fragment<Element>(bits, packing, [&](auto strip) {
            multiply_packed_block<Element, typename decltype(strip)::type, SLABS>(acc, reading, packing.block_bytes(bits), packing, warp);
        });
        writing = reading;
        reading = reading == last ? shared_base() : reading + stage_bytes;
    }

    if (gridDim.y > 1) {
        float4* tile_parts = parts + u64(blockIdx.x) * gridDim.y * (TILE_M * TILE_N / 4);
        if (!reduce_over_workspace<THREADS>(acc, tile_parts, arrivals + blockIdx.x, blockIdx.y, gridDim.y)) return;
    }
    rescale_sums<Element>(acc);
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
        const int column = tile.n * TILE_N + (warp / 4 * SLABS + slab) * PANEL_COLUMNS + warp % 4 * STRIP_COLUMNS;
        output.finish<4 * FRAGMENTS>(acc[slab * FRAGMENTS], first_row, column, KC_EPILOGUE);
    }
}
