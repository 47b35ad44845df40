// Packed weights decoded one at a time, for references. This shares nothing with the kernels that it checks, and is itself
// tested against NumPy. `Element` is __nv_bfloat16 or __half.
#pragma once

namespace kc {

// Manifests fill it as the struct `reference_weights`.
template <class Element>
struct IntegerWeights {
    const unsigned char* bytes;
    const int* order;
    int rows_of_width[6], rows, group, zeros;

    __device__ int input(int row) const { return order ? order[row] : row; }

    __device__ Element at(int row, long long column) const {
        const int widths[6] = {8, 6, 5, 4, 3, 2}, groups = 128 / group;
        long long panel_bytes = 0, start = 0;
        int bits = 0;
        for (int i = 0, first = 0; i < 6; first += rows_of_width[i++]) {
            const int block_bytes = 1024 * widths[i] + 64 * groups * (2 + zeros);
            if (first <= row && row < first + rows_of_width[i]) bits = widths[i], start = panel_bytes + (row - first) / 128 * block_bytes;
            panel_bytes += rows_of_width[i] / 128 * block_bytes;
        }
        const unsigned char* block = bytes + column / 64 * panel_bytes + start;
        const int r = row % 128, c = column % 64, lane = c % 16 / 2 * 4 + r % 8 / 2, vector = bits % 2 ? 2 : 4;
        int code = 0;
        for (int bit = 0; bit < bits; ++bit) {
            const int place = (r / 8 * 2 + c % 2) * bits + bit, word = place / 16;
            const int index = c / 16 * 64 * bits + (word / vector * 32 + lane) * vector + word % vector;
            code |= (reinterpret_cast<const unsigned*>(block)[index] >> (r % 2 * 16 + place % 16) & 1) << bit;
        }
        const unsigned char* table = block + 1024 * bits;
        const int entry = r / group * 64 + c, zero = zeros ? table[128 * groups + entry] : 1 << (bits - 1);
        return Element(float(code - zero) * float(reinterpret_cast<const Element*>(table)[entry]));
    }
};

// It has the same members, of which only `bytes` and `rows` count.
template <class Element>
struct Mxfp4Weights {
    const unsigned char* bytes;
    const int* order;
    int rows_of_width[6], rows, group, zeros;

    __device__ int input(int row) const { return row; }

    __device__ Element at(int row, long long column) const {
        const unsigned char* block = bytes + (column / 64 * (rows / 128) + row / 128) * 4352;
        const int r = row % 128, c = column % 64, lane = c % 16 / 2 * 4 + r % 8 / 2, pair = r % 32 / 8 * 2 + c % 2;
        const int turns[8] = {0, 4, 10, 2, 6, 12, 8, 14}, places[4] = {6, 7, 8, 15};
        int code = 0;
        for (int bit = 0; bit < 4; ++bit) {
            const int place = (32 + r % 2 * 16 + places[bit] - turns[pair]) % 32;
            const int word = r / 32 * 2 + (pair < 6 ? pair / 3 : !(0x0603 >> place % 16 & 1));
            const int index = c / 16 * 256 + (word / 4 * 32 + lane) * 4 + word % 4;
            code |= (reinterpret_cast<const unsigned*>(block)[index] >> place & 1) << bit;
        }
        const float sizes[8] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
        return Element(ldexpf(code < 8 ? sizes[code] : -sizes[code - 8], block[4096 + 4 * c + r / 32] - 127));
    }
};

}  // namespace kc
