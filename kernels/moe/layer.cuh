// The two GEMMs of an expert layer, and the shape of their tiles. Both compute D^T = W * X^T, so that the weights are the
// tensor cores' rows and an expert's few tokens are their columns. A tile has TILE_N rows of W, and up to TILE_M tokens.
#pragma once
#include "fused/activation.cuh"
#include "quantized.cuh"
#include "routing.cuh"
#include "scheduler.cuh"
#include "shared.cuh"
#ifdef weight_type_mxfp4
#include "mxfp4.cuh"
#endif

namespace kc::moe {

using Element = dtype;

enum class WeightType { dense, fp8, int4, int8, mxfp4 };
enum class GateOrder { gate_first, up_first, interleaved, none };

constexpr WeightType WEIGHTS = WeightType::weight_type;
constexpr bool FP8 = WEIGHTS == WeightType::fp8, PACKED = !FP8 && WEIGHTS != WeightType::dense;
constexpr bool GATED = GateOrder::gate_order != GateOrder::none, INTERLEAVED = GateOrder::gate_order == GateOrder::interleaved;
using Input = conditional_t<FP8, e4m3, Element>;

// A stage has boxes of 128 bytes of K of each token, and then the weights.
constexpr int BOXES = PACKED ? 2 : 1, BOX_K = 128 / sizeof(Input), TILE_K = BOXES * BOX_K;
constexpr int BOX_BYTES = TILE_M * 128, X_BYTES = BOXES * BOX_BYTES;
constexpr int PANELS = TILE_N / PANEL_COLUMNS;  // SLABS of them for each four warps
constexpr int MATH_WARPS = 4 * PANELS / SLABS, COUNT = TILE_M / 2;
// A tile runs at the least multiple of this many tokens that holds its own.
constexpr int TOKEN_STEP = TILE_M <= 16 ? TILE_M : TILE_M <= 64 ? 16 : TILE_M <= 128 || WEIGHTS == WeightType::dense ? 32 : TILE_M / 4;

// The columns of its output that a tile of the first GEMM has. In FP8, CHAIN_K of them share a scale, so the second GEMM
// has CHAINS sums in each stage.
constexpr int UP_COLUMNS = TILE_N / (1 + GATED), CHAIN_K = UP_COLUMNS < 128 ? UP_COLUMNS : 128, CHAINS = 128 / CHAIN_K;

// The first GEMM, with W1, or the second.
struct Gemm {
    const u8* x;  // rows of activations
    const u8 *weights, *panels;  // 16-bit or packed; FP8 weights are read only through tensor maps
    const float* scales;  // of FP8 weights
    const Element* bias;  // or null
    void* out;
    i64 x_stride;                          // in bytes
    i64 expert_stride, row_stride;         // of the weights, in bytes; a packed one's row is a panel
    i64 scales_expert, scales_row, scales_k;
    Packing packing;
    int n, k;  // n counts outputs, which is half the rows of a gated W1
    int span;  // how many tiles along N a block takes at a time
};

struct Layer {
    Gemm up, down;
    Routing routing;
    Sorted sorted;
    const float* x_scales;  // in FP8, for each token
    float* h_scales;        // [row tile, CHAIN_K columns of the activation's output, TILE_M]
    int per_channel, weight_on_input;
};

// Some tiles side by side, of one row tile.
struct alignas(16) Work {
    int count;     // of tokens, or 0 if there is no more work
    int position;  // of the first
    int expert, row_tile;
    int is_down;
    int first, end;  // tiles along N
    int counter;     // of the first GEMM's finished work, which the second waits for
    int needed;

    KC_DEVICE bool is_gated() const { return GATED && !is_down; }
    KC_DEVICE int columns() const { return is_down ? TILE_N : UP_COLUMNS; }
};

KC_DEVICE const Gemm& gemm_of(const Layer& layer, const Work& work) { return work.is_down ? layer.down : layer.up; }

KC_DEVICE int slot_at(const Layer& layer, int position) { return layer.sorted.slots ? layer.sorted.slots[position] : position; }

// Returns how many tiles along N a GEMM has.
KC_DEVICE int tiles_along(const Layer& layer, bool is_down) {
    return is_down ? ceil_div(layer.down.n, TILE_N) : ceil_div(layer.up.n, UP_COLUMNS);
}

// Returns how many pieces of work a GEMM has for each row tile.
KC_DEVICE int spans_along(const Layer& layer, bool is_down) {
    return ceil_div(u32(tiles_along(layer, is_down)), u32(is_down ? layer.down.span : layer.up.span));
}

// Returns piece `index` of a GEMM's work, which is one of this expert's. Its rows are shared evenly among its row tiles.
KC_DEVICE Work work_of(const Layer& layer, bool is_down, u32 index, const ExpertRows& rows) {
    const int spans = spans_along(layer, is_down), span = is_down ? layer.down.span : layer.up.span;
    const Raster<TILE_M, 1> raster(rows.count, spans, true);
    const TileIndex at = raster[index - rows.first_tile * spans];
    const int each = round_up(ceil_div(u32(rows.count), raster.tiles_m), TOKEN_STEP);
    return {min(each, rows.count - at.m * each), rows.first + at.m * each, rows.expert, rows.first_tile + at.m, is_down,
            at.n * span, min((at.n + 1) * span, tiles_along(layer, is_down)), rows.expert, int(raster.tiles_m) * spans_along(layer, false)};
}

// A thread's two rows of accumulators, 8 apart, are the gate and the up of one output. Otherwise they are two outputs,
// which in a packed weight are adjacent.
struct WeightRow {
    int column;  // of the GEMM's output
    int row;     // of the bias, the scales and a weight that is not packed

    KC_DEVICE WeightRow(const Gemm& gemm, bool is_gated, int tile, int row_of_tile) {
        const int strip = row_of_tile / 16, within = row_of_tile % 8, second = row_of_tile / 8 % 2;
        if (is_gated) {
            column = tile * (TILE_N / 2) + 8 * strip + within;
            const int half = PACKED && GateOrder::gate_order == GateOrder::up_first ? 1 - second : second;
            row = INTERLEAVED ? 2 * column + half : half * gemm.n + column;
        } else {
            row = column = tile * TILE_N + (PACKED ? 16 * strip + 2 * within + second : row_of_tile);
        }
    }
};

// The factor by which the sums of the main loop are too small.
#ifdef weight_type_mxfp4
constexpr float SUM_SCALE = Mxfp4Fragment<Element>::SUM_SCALE;
#else
constexpr float SUM_SCALE = 1;
#endif

// Returns the bytes of one block of one panel.
KC_DEVICE u32 block_bytes(const Packing& packing) {
#ifdef weight_type_mxfp4
    return Mxfp4Fragment<Element>::BYTES;
#else
    return packing.block_bytes(WEIGHTS == WeightType::int8 ? 8 : 4);
#endif
}

// Returns a panel of a tile of packed weights. Past the last panel, that one is read again, and nothing is stored.
KC_DEVICE const u8* panel_of(const Gemm& gemm, const Work& work, int tile, int index) {
    const int last = (gemm.n * (1 + work.is_gated()) - 1) / PANEL_COLUMNS;
    return gemm.panels + work.expert * gemm.expert_stride + min(tile * PANELS + index, last) * gemm.row_stride;
}

// Calls `body` with the FragmentType of a packed weight.
template <class Body>
KC_DEVICE void with_fragment(const Packing& packing, Body body) {
#ifdef weight_type_mxfp4
    body(FragmentType<Mxfp4Fragment<Element>>{});
#else
    constexpr int BITS = WEIGHTS == WeightType::int8 ? 8 : 4;
    if (packing.groups == 1) body(FragmentType<PackedFragment<Element, BITS, true>>{});
    else body(FragmentType<PackedFragment<Element, BITS, false>>{});
#endif
}

}  // namespace kc::moe
