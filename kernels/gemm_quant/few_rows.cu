// Y^T = W^T * X^T for a few rows of X, where starting and finishing take much of the time. A block has only TILE_N columns,
// and its warps take the blocks of K in turn. Each warp copies what it multiplies, through a cp.async ring of its own, so
// the only barrier is the one before the warps' sums are added.
#include "output.cuh"
#include "pdl.cuh"
#include "prefetch.cuh"
#include "shared.cuh"
#include "sm80/cp_async.cuh"
#include "sm80/mma.cuh"
#include "weight_format.cuh"

using namespace kc;
using Element = dtype;

constexpr int STRIPS = TILE_N / STRIP_COLUMNS, FRAGMENTS = TILE_M / 8, SUMS = STRIPS * FRAGMENTS;
constexpr int RESIDENT_WARPS = SUMS == 1 ? 32 : SUMS == 2 ? 24 : 16;  // on an SM, which limits their registers
constexpr int X_PITCH = 2 * BLOCK_ROWS + 16;  // the padding spreads the rows over the banks

// A stage is a block of weights that has only the tile's columns, and then the rows of X.
struct Ring {
    u32 stage_bytes, x_offset, warp_bytes;

    KC_DEVICE u32 first(int warp) const { return shared_base() + warp * warp_bytes; }
};

// The tile's rows of X, and its columns of the weights.
struct Operands {
    const Element* x;
    i64 x_stride;
    int rows, k;
    const u8* panel;  // from the current segment on
    u32 first_strip;
};

// A block's table has rows of BYTES for each column. Returns which of its 16-byte chunks is this one of the tile's.
template <int BYTES>
static KC_DEVICE u32 chunk_of_block(u32 chunk, u32 first_strip) {
    return (chunk / (BYTES * STRIPS) * 4 + first_strip) * BYTES + chunk % (BYTES * STRIPS);
}

// A lane's part in copying a warp's blocks of one width, whose strips have STRIP_BYTES of codes.
template <int STRIP_BYTES>
struct Loader {
    static constexpr int CODE_BYTES = STRIPS * STRIP_BYTES, TABLE_PASSES = ceil_div(12 * STRIPS, WARP);
    const u8* codes;
    const Element* x;
    i64 x_stride;
    int rows_left, k_left;
    u32 block_bytes, table_chunks;
    int table[TABLE_PASSES];  // from the lane's codes to its 16 bytes of scales or zero points

    KC_DEVICE Loader(const Operands& from, int block, int warp, u32 block_bytes, const Packing& packing)
        : x_stride(from.x_stride), block_bytes(block_bytes), table_chunks(STRIPS * packing.groups * (2 + packing.zeros)) {
        const u32 lane = lane_id(), own = from.first_strip * STRIP_BYTES + 16 * lane;
        const int column = block * BLOCK_ROWS + lane % 16 * 8;
        codes = from.panel + warp * block_bytes + own;
        x = from.x + lane / 16 * x_stride + column, rows_left = from.rows - lane / 16, k_left = from.k - column;
#pragma unroll
        for (int pass = 0; pass < TABLE_PASSES; ++pass) {
            const u32 chunk = pass * WARP + lane, of_scales = 2 * STRIPS * packing.groups, zero = chunk - of_scales;
            const u32 source = chunk < of_scales ? chunk_of_block<COLUMN_SCALE_BYTES>(chunk, from.first_strip)
                                                 : 8 * packing.groups + chunk_of_block<1>(zero, from.first_strip);
            table[pass] = 4 * STRIP_BYTES + 16 * source - own;
        }
    }

    KC_DEVICE void load_next(u32 stage, u32 x_offset) {
        const u32 lane = lane_id();
#pragma unroll
        for (int row = 0; row < TILE_M; row += 2) {
            if (row >= rows_left) break;
            copy_async(stage + x_offset + (row + lane / 16) * X_PITCH + lane % 16 * 16, x + row * x_stride, k_left > 0);
        }
#pragma unroll
        for (int offset = 0; offset < CODE_BYTES; offset += 16 * WARP)
            if (offset + 16 * lane < CODE_BYTES) copy_async(stage + offset + 16 * lane, codes + offset, true);
#pragma unroll
        for (int pass = 0; pass < TABLE_PASSES; ++pass)
            if (pass * WARP + lane < table_chunks) copy_async(stage + CODE_BYTES + 16 * (pass * WARP + lane), codes + table[pass], true);
        codes += WARPS * block_bytes, x += WARPS * BLOCK_ROWS, k_left -= WARPS * BLOCK_ROWS;
    }
};

// `x_rows` has the lane's ldmatrix offset for each 8 rows.
template <class Fragment>
static KC_DEVICE void multiply(float (&acc)[SUMS][4], u32 stage, const u32 (&x_rows)[FRAGMENTS], const Packing& packing) {
    u32 b[BLOCK_STEPS / 2][FRAGMENTS][4];
#pragma unroll
    for (int i = 0; i < BLOCK_STEPS / 2 * FRAGMENTS; ++i) load_matrices(b[i / FRAGMENTS][i % FRAGMENTS], stage + x_rows[i % FRAGMENTS] + i / FRAGMENTS * 64);
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
        Fragment packed;
        packed.template load<TILE_N>(stage, strip, packing);
#pragma unroll
        for (int step = 0; step < BLOCK_STEPS; ++step) {
            u32 a[4];
            packed.decode(a, step);
#pragma unroll
            for (int j = 0; j < FRAGMENTS; ++j) mma<Element>(acc[strip * FRAGMENTS + j], a, b[step / 2][j][step % 2 * 2], b[step / 2][j][step % 2 * 2 + 1]);
        }
    }
}

// Adds the warp's share of the blocks from `begin` to the segment's end.
template <class Fragment>
static KC_DEVICE void multiply_segment(float (&acc)[SUMS][4], const Operands& operands, int begin, WidthSegment segment,
                                       const Packing& packing, Ring ring, int warp) {
    Loader<WARP * sizeof(Fragment::words)> loader(operands, begin + warp, warp, packing.block_bytes(segment.bits), packing);
    const int count = (segment.end - begin - warp + WARPS - 1) / WARPS;
    wait_for_previous_kernel();
    const u32 first = ring.first(warp), last = first + (STAGES - 1) * ring.stage_bytes;
    const auto feed = [&](int index, u32 stage) {
        if (index < count) loader.load_next(stage, ring.x_offset);
        commit_copies();
        if (index == count) allow_next_kernel();
    };
#pragma unroll 1
    for (int i = 0; i < STAGES; ++i) feed(i, first + i * ring.stage_bytes);

    u32 x_rows[FRAGMENTS];  // a row past the last is that one again, and its results are not stored
#pragma unroll
    for (int j = 0; j < FRAGMENTS; ++j) x_rows[j] = ring.x_offset + min(8 * j + lane_id() % 8, operands.rows - 1) * X_PITCH + lane_id() / 8 * 16;
    u32 stage = first;
#pragma unroll 1
    for (int i = 0; i < count; ++i, stage = stage == last ? first : stage + ring.stage_bytes) {
        wait_for_copies<STAGES - 1>();
        __syncwarp();
        multiply<Fragment>(acc, stage, x_rows, packing);
        __syncwarp();
        feed(i + STAGES, stage);
    }
}

// The blocks that share a panel each prefetch their share of it, in the rounds in which the warps will need it.
struct EarlyLoads {
    EarlyRows x;
    u32 round_bytes, bytes;  // of the panel

    KC_DEVICE void prefetch(const u8* panel) const {
#if __CUDA_ARCH__ >= 900
        constexpr u32 SHARERS = PANEL_COLUMNS / TILE_N;
        x.prefetch();
#pragma unroll 1
        for (u32 offset = 0; offset < bytes; offset += round_bytes) {
            const u32 share = min(round_bytes, bytes - offset) / SHARERS;
            prefetch_bytes(panel + offset + blockIdx.x % SHARERS * share, share);
        }
#endif
    }
};

extern "C" __global__ void __launch_bounds__(WARPS * WARP, RESIDENT_WARPS / WARPS)
gemm_quant_few_rows(const u8* weight, u32 panel_bytes, EarlyLoads early, const Element* x, i64 x_stride, int k, Packing packing,
                    Output<Element> output, Ring ring KC_AND_EPILOGUE) {
    const u8* const panel = weight + u64(blockIdx.x / (PANEL_COLUMNS / TILE_N)) * panel_bytes;
    if (threadIdx.x == 0) early.prefetch(panel);
    const int warp = warp_id(), first_row = blockIdx.y * TILE_M, first_column = blockIdx.x * TILE_N;
    Operands operands{x + first_row * x_stride, x_stride, min(output.m - first_row, TILE_M), k, panel, blockIdx.x * STRIPS % 4};
    const int column = first_column + warp * STRIP_COLUMNS;  // the first warps finish a strip each
    if (warp < STRIPS) output.prefetch_bias(column), KC_EPILOGUE.prefetch(first_row, column, TILE_M, STRIP_COLUMNS);

    float acc[SUMS][4] = {};
    int block = 0;
    do {
        const WidthSegment segment = packing.segment(block, packing.blocks());
        with_weight_fragment<Element>(segment.bits, packing, [&](auto strip) {
            multiply_segment<typename decltype(strip)::type>(acc, operands, block, segment, packing, ring, warp);
        });
        operands.panel += (segment.end - block) * packing.block_bytes(segment.bits), block = segment.end;
    } while (block < packing.blocks());

    const auto place = [&](int of_warp, int sum) { return ring.first(of_warp) + 16 * (sum * WARP + lane_id()); };
#pragma unroll
    for (int sum = 0; sum < SUMS; ++sum) store_shared_float4(place(warp, sum), acc[sum]);
    __syncthreads();
    if (warp >= STRIPS) return;
    float total[FRAGMENTS][4] = {};
#pragma unroll
    for (int from = 0; from < WARPS; ++from) {
#pragma unroll
        for (int j = 0; j < FRAGMENTS; ++j) {
            const float4 part = load_shared_float4(place(from, warp * FRAGMENTS + j));
            total[j][0] += part.x, total[j][1] += part.y, total[j][2] += part.z, total[j][3] += part.w;
        }
    }
    rescale_sums<Element>(total);
    output.finish<4 * FRAGMENTS>(total[0], first_row, column, KC_EPILOGUE);
}
