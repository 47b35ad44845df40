// Stores Y through shared memory and TMA. All the blocks of a wave finish their tiles together, and would otherwise wait
// while L2 took every store at once. This way the stores drain during the next tile's main loop.
#pragma once
#include "output.cuh"
#include "sm90/tma.cuh"

// What takes the place of a StagedOutput in a kernel that stores straight from its registers.
template <class T>
struct DirectOutput {
    KC_DEVICE void wait() const {}

    template <int COUNT, class Epilogue>
    KC_DEVICE void finish(const Output<T>& output, int, const float* acc, int first_row, int first_column, const Epilogue& epilogue) const {
        output.template finish<COUNT>(acc, first_row, first_column, epilogue);
    }
};

// A warp has a buffer for each of its strips, which is one box of the tensor map.
template <class T>
struct StagedOutput {
    enum { WIDTH = kc::STRIP_COLUMNS / kc::fused::HALVES, STRIP_BYTES = TILE_M * kc::STRIP_COLUMNS * sizeof(T) };
    const kc::TensorMap& map;
    kc::u32 buffers;  // the warp's

    // Waits until TMA has read the buffers. Call it before each tile's strips, and before the block exits.
    KC_DEVICE void wait() const {
        if (kc::lane_id() == 0) kc::wait_for_store_reads<0>();
        __syncwarp();
    }

    // Does what `output.finish` does.
    template <int COUNT, class Epilogue>
    KC_DEVICE void finish(Output<T> output, int slab, const float* acc, int first_row, int first_column, const Epilogue& epilogue) const {
        using namespace kc;
        const u32 buffer = buffers + slab * STRIP_BYTES;
        const int column = first_column / fused::HALVES;
        output.y = static_cast<T*>(__cvta_shared_to_generic(buffer)) - (i64(first_row) * WIDTH + column);
        output.stride = WIDTH, output.m = first_row + TILE_M;  // TMA clips the box
        output.template finish<COUNT>(acc, first_row, first_column, epilogue);
        fence_async_proxy();
        __syncwarp();
        if (Epilogue::FIRST_IS_D && lane_id() == 0) map.store(buffer, first_row, column);
    }
};
