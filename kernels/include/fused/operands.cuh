// The inputs and outputs of an epilogue.
//
// A patch is a warp's 16 rows by 32 columns, as the tensor cores hold them: value i of lane l is at row l / 4 + 8 * (i / 2 % 2)
// and column 8 * (i / 4) + 2 * (l % 4) + i % 2. Loads are clamped to the matrix, so that they need no branches.
#pragma once
#include "../numeric.cuh"

namespace kc::fused {

constexpr int PATCH_COLUMNS = 32, PATCH_VALUES = 16;
using Patch = float[PATCH_VALUES];

struct Place {
    int row, column, m, n;

    KC_DEVICE bool is_inside() const { return row < m && column < n; }
    KC_DEVICE int row_of(int half) const { return min(row + lane_id() / 4 + 8 * half, m - 1); }
    KC_DEVICE int column_of(int group) const { return min(column + 8 * group, n - 8) + lane_id() % 4 * 2; }
};

KC_DEVICE float as_float(float x) { return x; }
template <class T>
KC_DEVICE float as_float(T x) {
    return to_float(x);
}

template <class T>
KC_DEVICE float2 unpack(u32 pair) {
    return {to_float(T{u16(pair)}), to_float(T{u16(pair >> 16)})};
}

template <class T>
KC_DEVICE float2 load_pair(const T* at) {
    if constexpr (is_same<T, float>)
        return *reinterpret_cast<const float2*>(at);
    else
        return unpack<T>(*reinterpret_cast<const u32*>(at));
}

template <class>
struct Scalar {
    float value;

    KC_DEVICE float at(int, int) const { return value; }
    KC_DEVICE void prefetch(Place, int, int) const {}
    KC_DEVICE void load(Patch& patch, Place) const {
#pragma unroll
        for (float& each : patch) each = value;
    }
};

template <class T>
struct Column {
    const T* data;
    i64 stride;

    KC_DEVICE float at(int row, int) const { return as_float(data[row * stride]); }
    KC_DEVICE void prefetch(Place, int, int) const {}
    KC_DEVICE void load(Patch& patch, Place place) const {
#pragma unroll
        for (int i = 0; i < PATCH_VALUES; ++i) patch[i] = at(place.row_of(i / 2 % 2), 0);
    }
};

template <class T>
struct Matrix {
    const T* data;
    i64 stride;

    KC_DEVICE float at(int row, int column) const { return as_float(data[row * stride + column]); }

#ifndef __HIP__
    // By a warp, into L2.
    KC_DEVICE void prefetch(Place place, int rows, int columns) const {
        constexpr int LINE = 128 / sizeof(T);
        const int lines = ceil_div(columns, LINE);
        for (int i = lane_id(); i < rows * lines; i += WARP) {
            const Place line{place.row + i / lines, place.column + i % lines * LINE, place.m, place.n};
            if (line.is_inside()) asm volatile("prefetch.global.L2 [%0];" ::"l"(data + line.row * stride + line.column));
        }
    }

    // Each lane reads 16 bytes, which is one group of 8 columns. The four lanes of a row then trade words.
    KC_DEVICE void load(Patch& patch, Place place) const {
        const int lane = lane_id();
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const T* row = data + place.row_of(half) * stride;
            float2 pairs[4];
            if constexpr (is_same<T, float>) {
#pragma unroll
                for (int group = 0; group < 4; ++group) pairs[group] = load_pair(row + place.column_of(group));
            } else {
                const uint4 vector = *reinterpret_cast<const uint4*>(row + min(place.column + lane % 4 * 8, place.n - 8));
                u32 words[] = {vector.x, vector.y, vector.z, vector.w};
                trade(words[0], words[1], 1), trade(words[2], words[3], 1);
                trade(words[0], words[2], 2), trade(words[1], words[3], 2);
#pragma unroll
                for (int group = 0; group < 4; ++group) pairs[group] = unpack<T>(words[group]);
            }
#pragma unroll
            for (int group = 0; group < 4; ++group)
                patch[4 * group + 2 * half] = pairs[group].x, patch[4 * group + 2 * half + 1] = pairs[group].y;
        }
    }

    // Transposes the 2 x 2 words of two lanes that are `distance` apart.
    static KC_DEVICE void trade(u32& first, u32& second, int distance) {
        const bool is_upper = lane_id() & distance;
        const u32 received = __shfl_xor_sync(~0u, is_upper ? first : second, distance);
        first = is_upper ? received : first, second = is_upper ? second : received;
    }
#endif
};

template <class T>
struct Row {
    const T* data;
    i64 stride;

    KC_DEVICE float at(int, int column) const { return as_float(data[column]); }
    KC_DEVICE void prefetch(Place place, int, int columns) const { Matrix<T>{data, 0}.prefetch(place, 1, columns); }
    KC_DEVICE void load(Patch& patch, Place place) const {
#pragma unroll
        for (int group = 0; group < 4; ++group) {
            const float2 pair = load_pair(data + place.column_of(group));
            patch[4 * group] = patch[4 * group + 2] = pair.x, patch[4 * group + 1] = patch[4 * group + 3] = pair.y;
        }
    }
};

template <class T>
struct Result {
    T* data;
    i64 stride;

    KC_DEVICE void store(Place place, float value) const {
        if constexpr (is_same<T, float>)
            data[place.row * stride + place.column] = value;
        else
            data[place.row * stride + place.column] = from_float<T>(value);
    }

#ifndef __HIP__
    KC_DEVICE void store(Place place, float left, float right) const {
        if constexpr (is_same<T, float>)
            *reinterpret_cast<float2*>(data + place.row * stride + place.column) = {left, right};
        else
            *reinterpret_cast<u32*>(data + place.row * stride + place.column) = pack<T>(left, right);
    }
#endif
};

}  // namespace kc::fused
