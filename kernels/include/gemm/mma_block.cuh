// One block of a GEMM for sm80 and later: a cp.async ring, ldmatrix and mma.sync. It computes one tile, or a part of its K.
// The source defines `Element` and `Sum`, and the macros TILE_M, TILE_N, K_BYTES, WARP_M, WARP_N and STAGES.
#pragma once
#include "../fused/halves.cuh"
#include "../scheduler.cuh"
#include "ffma_operand.cuh"
#include "mma_operand.cuh"

using namespace kc;

// With EXACT, the CUDA cores multiply fp32 inputs, into the accumulators that mma would have.
#ifndef EXACT
#define EXACT 0
#endif

constexpr int WARPS_N = TILE_N / WARP_N, THREADS = TILE_M / WARP_M * WARPS_N * WARP;
constexpr int FRAGMENTS_M = WARP_M / 16, FRAGMENTS_N = WARP_N / 8, STEPS = K_BYTES / (EXACT ? 4 : 32), TILE_K = K_BYTES / sizeof(Element);
#if EXACT
using A = gemm::FfmaOperand<TILE_M, TILE_K, gemm::A_TRANSPOSED, THREADS, 1, (WARP_M < 32 ? 16 : 32)>;
using HalfB = gemm::FfmaOperand<TILE_N / fused::HALVES, TILE_K, gemm::B_TRANSPOSED, THREADS, 2, (WARP_N / fused::HALVES < 16 ? 8 : 16)>;
#else
using A = gemm::MmaOperand<Element, TILE_M, TILE_K, gemm::A_TRANSPOSED, THREADS>;
using HalfB = gemm::MmaOperand<Element, TILE_N / fused::HALVES, TILE_K, gemm::B_TRANSPOSED, THREADS>;
#endif
using B = conditional_t<fused::HALVES == 2, gemm::StackedOperand<Element, HalfB>, HalfB>;
constexpr int STAGE_BYTES = A::BYTES + B::BYTES;

#if EXACT
// A lane's operands for one K.
struct Fragments {
    float a[2 * FRAGMENTS_M], b[2 * FRAGMENTS_N];

    KC_DEVICE void load(u32 stage, int row, int column, int step) {
        A::read_floats(a, stage, row, lane_id() / 4, step);
        B::read_floats(b, stage + A::BYTES, column, lane_id() % 4, step);
    }

    // The columns go back and forth, so that every FMA finds one operand in the cache of registers that the last one read.
    KC_DEVICE void multiply(float (&acc)[FRAGMENTS_M * FRAGMENTS_N][4]) const {
#pragma unroll
        for (int i = 0; i < 2 * FRAGMENTS_M; ++i)
#pragma unroll
            for (int across = 0; across < 2 * FRAGMENTS_N; ++across) {
                const int j = i % 2 ? 2 * FRAGMENTS_N - 1 - across : across;
                acc[i / 2 * FRAGMENTS_N + j / 2][i % 2 * 2 + j % 2] += a[i] * b[j];
            }
    }
};
#else
// A warp's operands for one step of 32 bytes in K.
struct Fragments {
    u32 a[FRAGMENTS_M][4], b[FRAGMENTS_N / 2][4];

    KC_DEVICE void load(u32 stage, int row, int column, int step) {
        A::read<true>(a, stage, row, step);
        B::read<false>(b, stage + A::BYTES, column, step);
    }

    KC_DEVICE void multiply(Sum (&acc)[FRAGMENTS_M * FRAGMENTS_N][4]) const {
#pragma unroll
        for (int i = 0; i < FRAGMENTS_M; ++i)
#pragma unroll
            for (int j = 0; j < FRAGMENTS_N; ++j)
                mma<Element>(acc[i * FRAGMENTS_N + j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
    }
};
#endif

// Sums `k_tiles` for the warp at `row` and `column` of the tile, and passes its accumulators to `finish`. `started` is
// called once the first loads are under way.
template <class Started, class Finish>
KC_DEVICE void multiply_tile(const A& a_rows, const B& b_rows, Span k_tiles, int k_end, int row, int column, Started started, Finish finish) {
    const auto load = [&](u32 stage, int k_tile, int part, int parts) {
        a_rows.copy(stage, k_tile * TILE_K, k_end, part, parts);
        b_rows.copy(stage + A::BYTES, k_tile * TILE_K, k_end, part, parts);
    };

#pragma unroll
    for (int i = 0; i < STAGES - 1; ++i) {
        load(shared_base() + i * STAGE_BYTES, k_tiles.begin + i, 0, 1);
        commit_copies();
    }
    started();
    wait_for_copies<STAGES - 2>();
    __syncthreads();

    // Fragments are loaded a step ahead of their use, across tiles too. Meanwhile the stage before is refilled.
    Sum acc[FRAGMENTS_M * FRAGMENTS_N][4] = {};
    Fragments fragments[2];
    u32 reading = shared_base(), writing = reading + (STAGES - 1) * STAGE_BYTES;
    fragments[0].load(reading, row, column, 0);
    for (int k_tile = k_tiles.begin; k_tile < k_tiles.end; ++k_tile) {
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            if (step == STEPS - 1) {
                commit_copies();
                wait_for_copies<STAGES - 2>();
                __syncthreads();
                writing = reading;
                reading = reading == shared_base() + (STAGES - 1) * STAGE_BYTES ? shared_base() : reading + STAGE_BYTES;
            }
            fragments[(step + 1) % 2].load(reading, row, column, (step + 1) % STEPS);
            if (step < STEPS - 1) load(writing, k_tile + STAGES - 1, step, STEPS - 1);
            fragments[step % 2].multiply(acc);
        }
    }
    wait_for_copies<0>();
    finish(acc);
}

// Applies the epilogue to a warp's values, and stores them. `row` and `column` are the warp's first in D.
template <class Output, class Epilogue>
KC_DEVICE void write_tile(float (&acc)[FRAGMENTS_M * FRAGMENTS_N][4], const Epilogue& epilogue, const gemm::BatchedMatrix<Output>& d,
                          int batch_index, int row, int column, int m, int n) {
#pragma unroll
    for (int i = 0; i < FRAGMENTS_M; ++i)
        epilogue.template tile<false, 1, WARP_N, 0>(row + 16 * i, column, batch_index).apply(acc[i * FRAGMENTS_N], 0, 0, WARP_N);
    if (!Epilogue::FIRST_IS_D) return;
#ifdef FUSED_GATED
#pragma unroll
    for (int i = 0; i < FRAGMENTS_M; ++i)
        epilogue.out0.template store_strip<WARP_N / 2>(epilogue.coord(row + 16 * i, column / 2, batch_index), acc[i * FRAGMENTS_N]);
#else
#pragma unroll
    for (int i = 0; i < 2 * FRAGMENTS_M; ++i) {
        const int d_row = row + 8 * i + lane_id() / 4;
#pragma unroll
        for (int j = 0; j < FRAGMENTS_N; ++j) {
            const int d_column = column + 8 * j + lane_id() % 4 * 2;
            const float* pair = &acc[i / 2 * FRAGMENTS_N + j][i % 2 * 2];
            if (d_row < m && d_column < n) store_pair(d.at(batch_index, d_row, 0) + d_column, pair[0], pair[1]);
        }
    }
#endif
}
