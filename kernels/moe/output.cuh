// A tile's epilogue: scales, bias, the activation or the routing weight, and the store. The accumulators have tokens as
// their columns, so they pass through shared memory, a chunk of tokens at a time, to be written as whole rows.
#pragma once
#include "fp8_rows.cuh"
#include "layer.cuh"
#include "sm80/cp_async.cuh"

namespace kc::moe {

constexpr int CHUNK = TILE_M < 4096 / TILE_N ? TILE_M : 4096 / TILE_N;
constexpr int PITCH = 2 * TILE_N + 16, CHUNK_BYTES = CHUNK * PITCH, STAGING_BYTES = 2 * CHUNK_BYTES;

// What the epilogue needs to know of each token of a row tile, in shared memory.
struct TokenTable {
    static constexpr int BYTES = 3 * 4 * TILE_M;
    u32 address;

    KC_DEVICE u32 slot(int token) const { return address + 4 * token; }
    KC_DEVICE u32 weight(int token) const { return slot(token) + 4 * TILE_M; }
    KC_DEVICE u32 scale(int token) const { return slot(token) + 8 * TILE_M; }

    // Writes one token, which has this slot. Some of that is by cp.async.
    KC_DEVICE void fill(const Layer& layer, const Work& work, int token, int own_slot) const {
        store_shared_float(slot(token), __int_as_float(own_slot));
        const routing_type* source = layer.routing.weights + own_slot;
        if (work.is_down == layer.weight_on_input) store_shared_float(weight(token), 1);
        else if constexpr (sizeof(routing_type) == 4) copy_word_async(weight(token), source, true);
        else store_shared_float(weight(token), to_float(*source));
        if (FP8 && !work.is_down) copy_word_async(scale(token), layer.x_scales + u32(own_slot) / layer.routing.top_k, true);
    }
};

// The bias and the scale of each of a thread's rows. They are read before the main loop, which hides their latency.
struct RowFactors {
    Element biases[SLABS][2];
    float scales[SLABS][2];

    KC_DEVICE RowFactors(const Layer& layer, const Work& work, int tile, int warp) {
        const Gemm& gemm = gemm_of(layer, work);
#pragma unroll
        for (int i = 0; i < 2 * SLABS; ++i) {
            const WeightRow at(gemm, work.is_gated(), tile, (warp / 4 * SLABS + i / 2) * 64 + warp % 4 * 16 + i % 2 * 8 + lane_id() / 4);
            const bool exists = at.column < gemm.n;
            const i64 first_bias = i64(work.expert) * gemm.n * (1 + work.is_gated());
            biases[i / 2][i % 2] = gemm.bias && exists ? gemm.bias[first_bias + at.row] : Element{};
            scales[i / 2][i % 2] = FP8 && layer.per_channel && exists ? gemm.scales[work.expert * gemm.scales_expert + at.row * gemm.scales_row] : 1;
        }
    }
};

// All the warps that multiply use one of these together.
struct TileWriter {
    static constexpr int THREADS = MATH_WARPS * WARP;
    const Layer& layer;
    u32 staging;
    int warp;
    u32 which = 0;  // of the two buffers, so that one barrier for each chunk is enough

    static KC_DEVICE void sync() { named_barrier_sync(1, THREADS); }

    KC_DEVICE void write(const float (&acc)[SLABS][COUNT], const Work& work, int tile, const RowFactors& factors, TokenTable tokens) {
        if (work.is_down) write<true>(acc, work, tile, factors, tokens);
        else write<false>(acc, work, tile, factors, tokens);
    }

    // Writes the chunks from the token FIRST on. A loop would not always be unrolled, which would put the sums in memory.
    template <bool IS_DOWN, int FIRST = 0>
    KC_DEVICE void write(const float (&acc)[SLABS][COUNT], const Work& work, int tile, const RowFactors& factors, TokenTable tokens) {
        const u32 buffer = staging + (which ^= 1) * CHUNK_BYTES;
        // Shared memory is accessed in program order, so all the reads come first.
        float2 weights[CHUNK / 8], scales[CHUNK / 8];
#pragma unroll
        for (int i = 0; i < CHUNK / 8; ++i) {
            const int token = FIRST + 8 * i + lane_id() % 4 * 2;
            weights[i] = IS_DOWN || layer.weight_on_input ? load_shared_float2(tokens.weight(token)) : float2{1, 1};
            if constexpr (FP8 && !IS_DOWN) scales[i] = load_shared_float2(tokens.scale(token));
        }
#pragma unroll
        for (int row = 0; row < CHUNK; row += 8) {
            const float2 weight = weights[row / 8], scale = FP8 && !IS_DOWN ? scales[row / 8] : float2{1, 1};
#pragma unroll
            for (int slab = 0; slab < SLABS; ++slab) {
                float v[4];
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const float factor = FP8 ? factors.scales[slab][i / 2] * (i % 2 ? scale.y : scale.x) : SUM_SCALE;
                    v[i] = (acc[slab][(FIRST + row) / 2 + i] * factor + to_float(factors.biases[slab][i / 2])) * (i % 2 ? weight.y : weight.x);
                }
                stage<IS_DOWN>(v, buffer + row * PITCH, (warp / 4 * SLABS + slab) * 4 + warp % 4);
            }
        }
        sync();
        copy_out<IS_DOWN>(buffer, work, tile, FIRST, tokens);
        if constexpr (FIRST + CHUNK < TILE_M)
            if (FIRST + CHUNK < work.count) write<IS_DOWN, FIRST + CHUNK>(acc, work, tile, factors, tokens);
    }

    // Puts a warp's values for 8 tokens into their rows. A strip is 16 rows of the weights.
    template <bool IS_DOWN>
    static KC_DEVICE void stage(float (&v)[4], u32 rows, int strip) {
        constexpr auto ACTIVATION = fused::Activation::activation;
        if constexpr (GATED && !IS_DOWN) {
            constexpr int GATE = !PACKED && GateOrder::gate_order == GateOrder::up_first ? 2 : 0, UP = 2 - GATE;
            store_transposed(rows + 16 * strip, pack<Element>(fused::gated<ACTIVATION>(v[GATE], v[UP]), fused::gated<ACTIVATION>(v[GATE + 1], v[UP + 1])));
        } else {
            if constexpr (!IS_DOWN)
                for (float& each : v) each = fused::activate<ACTIVATION>(each);
            if constexpr (PACKED) {
                const u32 address = rows + lane_id() % 4 * 2 * PITCH + 32 * strip + lane_id() / 4 * 4;
#pragma unroll
                for (int i = 0; i < 2; ++i) store_shared_float(address + i * PITCH, __uint_as_float(pack<Element>(v[i], v[i + 2])));
            } else {
                store_transposed(rows + 32 * strip, pack<Element>(v[0], v[1]));
                store_transposed(rows + 32 * strip + 16, pack<Element>(v[2], v[3]));
            }
        }
    }

    // Stores an 8x8 matrix of which a lane has two tokens, with a row for each token.
    static KC_DEVICE void store_transposed(u32 corner, u32 pair) {
#if __CUDA_ARCH__ >= 900
        asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(corner + lane_id() % 8 * PITCH), "r"(pair) : "memory");
#else
        asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
        store_shared_float(corner + lane_id() / 4 * PITCH + lane_id() % 4 * 4, __uint_as_float(pair));
#endif
    }

    // The first GEMM's rows go to their positions, in FP8 with their scales. The second's go to their slots.
    template <bool IS_DOWN>
    KC_DEVICE void copy_out(u32 buffer, const Work& work, int tile, int chunk, TokenTable tokens) const {
        constexpr int VECTORS = (IS_DOWN ? TILE_N : UP_COLUMNS) / 8;
        const Gemm& gemm = IS_DOWN ? layer.down : layer.up;
        const int thread = warp * WARP + lane_id(), vector = thread % VECTORS, column = (tile * VECTORS + vector) * 8;
        constexpr int ROWS_AT_ONCE = THREADS / VECTORS, PASSES = ceil_div(CHUNK, ROWS_AT_ONCE);
        if (ROWS_AT_ONCE > CHUNK && thread / VECTORS >= CHUNK) return;  // whole warps
        Vector<Element> values[PASSES];
        int rows[PASSES];
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const int row = pass * ROWS_AT_ONCE + thread / VECTORS;
            reinterpret_cast<float4&>(values[pass]) = load_shared_float4(buffer + row * PITCH + 16 * vector);
            rows[pass] = IS_DOWN ? __float_as_int(load_shared_float(tokens.slot(chunk + row))) : work.position + chunk + row;
        }
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const int token = chunk + pass * ROWS_AT_ONCE + thread / VECTORS;
            const bool exists = token < work.count && column < gemm.n;
            const i64 at = i64(rows[pass]) * gemm.n + column;
            if constexpr (FP8 && !IS_DOWN) {
                const Fp8Scale scale(largest_among<CHAIN_K / 8>(values[pass].largest()));
                if (exists) *reinterpret_cast<uint2*>(static_cast<u8*>(gemm.out) + at) = scale.quantize(values[pass]);
                if (exists && column % CHAIN_K == 0)
                    layer.h_scales[(i64(work.row_tile) * ceil_div(gemm.n, CHAIN_K) + column / CHAIN_K) * TILE_M + token] = scale.value();
            } else {
                store_if(exists, static_cast<Element*>(gemm.out) + at, values[pass].words);
            }
        }
    }

    // With an `if`, the compiler would branch around each store and its address, one after another.
    static KC_DEVICE void store_if(bool condition, void* address, const uint4& v) {
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }"
                     ::"r"(int(condition)), "l"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
    }
};

}  // namespace kc::moe
