// The inputs and outputs of an epilogue.
//
// A patch is a warp's 16 rows by 32 columns, as the tensor cores hold them: value i of lane l is at row l / 4 + 8 * (i / 2 % 2)
// and column 8 * (i / 4) + 2 * (l % 4) + i % 2. An input's read() takes a patch into WORDS registers without waiting for
// them, and decode() turns those into values. Reads are clamped to the matrix, so that they need no branches.
#pragma once
#include "../numeric.cuh"
#include "halves.cuh"

namespace kc::fused {

enum { PATCH_COLUMNS = 32, PATCH_VALUES = 16 };
using Patch = float[PATCH_VALUES];

// A position in the output, and the size of the output.
struct TileCoord {
    int batch_index, row, column, m, n;

    KC_DEVICE bool is_inside() const { return row < m && column < n; }
    KC_DEVICE int row_of(int half) const { return min(row + lane_id() / 4 + 8 * half, m - 1); }
    KC_DEVICE int column_of(int group) const { return min(column + 8 * group, n - 8) + lane_id() % 4 * 2; }
};

// Two adjacent elements, which are one word or two.
template <class T>
struct Pair {
    static constexpr int WORDS = sizeof(T) / 2;

    static KC_DEVICE void read(u32* words, const T* at) {
        if constexpr (WORDS == 1) {
            words[0] = *reinterpret_cast<const u32*>(at);
        } else {
            const uint2 both = *reinterpret_cast<const uint2*>(at);
            words[0] = both.x, words[1] = both.y;
        }
    }

    static KC_DEVICE void decode(float* values, const u32* words) {
        if constexpr (WORDS == 1)
            values[0] = to_float(T{u16(words[0])}), values[1] = to_float(T{u16(words[0] >> 16)});
        else
            values[0] = __uint_as_float(words[0]), values[1] = __uint_as_float(words[1]);
    }
};

template <class>
struct Scalar {
    static constexpr int WORDS = 0;
    float value;

    KC_DEVICE float at(int, int, int) const { return value; }
    KC_DEVICE void prefetch(TileCoord, int, int) const {}
    KC_DEVICE void read(u32*, TileCoord) const {}
    KC_DEVICE void decode(Patch& patch, const u32*) const {
#pragma unroll
        for (float& each : patch) each = value;
    }
};

template <class T>
struct Column {
    static constexpr int WORDS = 2;
    const T* data;
    i64 batch_stride, stride;

    KC_DEVICE float at(int batch_index, int row, int) const { return to_float(data[batch_index * batch_stride + row * stride]); }
    KC_DEVICE void prefetch(TileCoord, int, int) const {}
    KC_DEVICE void read(u32* words, TileCoord coord) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) words[half] = __float_as_uint(at(coord.batch_index, coord.row_of(half), 0));
    }
    KC_DEVICE void decode(Patch& patch, const u32* words) const {
#pragma unroll
        for (int i = 0; i < PATCH_VALUES; ++i) patch[i] = __uint_as_float(words[i / 2 % 2]);
    }
};

template <class T>
struct Matrix {
    static constexpr int WORDS = 8 * Pair<T>::WORDS;
    const T* data;
    i64 batch_stride, stride;

    KC_DEVICE const T* row_at(int batch_index, int row) const { return data + batch_index * batch_stride + row * stride; }
    KC_DEVICE float at(int batch_index, int row, int column) const { return to_float(row_at(batch_index, row)[column]); }

#ifndef __HIP__
    KC_DEVICE void prefetch(TileCoord coord, int rows, int columns) const {
        constexpr int LINE = 128 / sizeof(T);
        const int lines = ceil_div(columns, LINE);
        for (int i = lane_id(); i < rows * lines; i += WARP) {
            const int row = coord.row + i / lines, column = coord.column + i % lines * LINE;
            if (row < coord.m && column < coord.n) asm volatile("prefetch.global.L2 [%0];" ::"l"(row_at(coord.batch_index, row) + column));
        }
    }

    // Of 16-bit elements each lane reads 16 bytes, which is one group of 8 columns. The four lanes of a row then exchange
    // words.
    KC_DEVICE const T* vector_at(TileCoord coord, int half) const {
        return row_at(coord.batch_index, coord.row_of(half)) + min(coord.column + lane_id() % 4 * 8, coord.n - 8);
    }

    KC_DEVICE void read(u32* words, TileCoord coord) const {
#pragma unroll
        for (int half = 0; half < 2; ++half, words += WORDS / 2) {
            if constexpr (sizeof(T) == 4) {
                const T* row = row_at(coord.batch_index, coord.row_of(half));
#pragma unroll
                for (int group = 0; group < 4; ++group) Pair<T>::read(words + 2 * group, row + coord.column_of(group));
            } else {
                const uint4 vector = *reinterpret_cast<const uint4*>(vector_at(coord, half));
                words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
            }
        }
    }

    KC_DEVICE void decode(Patch& patch, u32* words) const {
#pragma unroll
        for (int half = 0; half < 2; ++half, words += WORDS / 2) {
            if constexpr (sizeof(T) == 2) {
                exchange(words[0], words[1], 1), exchange(words[2], words[3], 1);
                exchange(words[0], words[2], 2), exchange(words[1], words[3], 2);
            }
#pragma unroll
            for (int group = 0; group < 4; ++group) Pair<T>::decode(patch + 4 * group + 2 * half, words + group * Pair<T>::WORDS);
        }
    }

    // Transposes the 2 x 2 words of two lanes that are `distance` apart.
    static KC_DEVICE void exchange(u32& first, u32& second, int distance) {
        const bool is_upper = lane_id() & distance;
        const u32 received = __shfl_xor_sync(~0u, is_upper ? first : second, distance);
        first = is_upper ? received : first, second = is_upper ? second : received;
    }
#endif
};

template <class T>
struct Row {
    static constexpr int WORDS = 4 * Pair<T>::WORDS;
    const T* data;
    i64 batch_stride, unused_stride;

    KC_DEVICE float at(int batch_index, int, int column) const { return to_float(data[batch_index * batch_stride + column]); }
    KC_DEVICE void prefetch(TileCoord coord, int, int columns) const { Matrix<T>{data, batch_stride, 0}.prefetch(coord, 1, columns); }
    KC_DEVICE void read(u32* words, TileCoord coord) const {
#pragma unroll
        for (int group = 0; group < 4; ++group)
            Pair<T>::read(words + group * Pair<T>::WORDS, data + coord.batch_index * batch_stride + coord.column_of(group));
    }
    KC_DEVICE void decode(Patch& patch, const u32* words) const {
#pragma unroll
        for (int i = 0; i < PATCH_VALUES; i += 2) Pair<T>::decode(patch + i, words + i / 4 * Pair<T>::WORDS);
    }
};

// One half of a stacked row. It is read by elements, since the second half may start anywhere.
template <class T>
struct HalfRow : Row<T> {
    static constexpr int WORDS = 8;

    KC_DEVICE void read(u32* words, TileCoord coord) const {
        const auto* row = reinterpret_cast<const conditional_t<sizeof(T) == 2, u16, u32>*>(this->data + coord.batch_index * this->batch_stride);
#pragma unroll
        for (int i = 0; i < WORDS; ++i) words[i] = row[min(coord.column + i / 2 * 8 + lane_id() % 4 * 2 + i % 2, coord.n - 1)];
    }
    KC_DEVICE void decode(Patch& patch, const u32* words) const {
#pragma unroll
        for (int i = 0; i < PATCH_VALUES; ++i) {
            const u32 word = words[i / 4 * 2 + i % 2];
            if constexpr (sizeof(T) == 2)
                patch[i] = to_float(T{u16(word)});
            else
                patch[i] = __uint_as_float(word);
        }
    }
};

// A row with an element for each row of a stacked weight. It counts as two inputs.
template <class T>
struct Stacked {
    static constexpr int WORDS = 2 * HalfRow<T>::WORDS;
    const T* data;
    i64 batch_stride, unused_stride;

    KC_DEVICE HalfRow<T> from(int first) const { return {{data + first, batch_stride, 0}}; }
};

template <class T>
struct Result {
    T* data;
    i64 batch_stride, stride;

    KC_DEVICE T* address(TileCoord coord) const { return data + coord.batch_index * batch_stride + coord.row * stride + coord.column; }
    KC_DEVICE void store(TileCoord coord, float value) const { *address(coord) = from_float<T>(value); }

#ifndef __HIP__
    // Stores a warp's 16 rows by COLUMNS from its accumulators, whatever the matrix's width and alignment.
    template <int COLUMNS>
    KC_DEVICE void store_strip(TileCoord corner, const float* acc) const {
        const bool has_pairs = (u64(data) / sizeof(T) | batch_stride | stride | corner.n) % 2 == 0;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            TileCoord first = corner;
            first.row += lane_id() / 4 + 8 * half, first.column += lane_id() % 4 * 2;
            T* const row = address(first);
            const int columns_left = first.row < first.m ? first.n - first.column : 0;
#pragma unroll
            for (int column = 0; column < COLUMNS; column += 8) {
                const float* pair = acc + column / 2 + 2 * half;
                if (has_pairs && column < columns_left) store_pair(row + column, pair[0], pair[1]);
                if (!has_pairs && column < columns_left) row[column] = from_float<T>(pair[0]);
                if (!has_pairs && column + 1 < columns_left) row[column + 1] = from_float<T>(pair[1]);
            }
        }
    }
#endif
};

}  // namespace kc::fused
