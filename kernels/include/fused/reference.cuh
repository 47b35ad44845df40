// An epilogue's reference: the generated expression on float64 intervals.
//
// A sum is only known to within its own tolerance, and an expression may magnify that without limit, or jump. So each
// operation gives the range of all that a right kernel could compute, widened for fp32's rounding. NaN is "anything".
#pragma once
#include "operands.cuh"

namespace kc::fused {

struct Interval {
    double low, high;

    Interval() = default;
    KC_DEVICE Interval(double value) : low(value), high(value) {}
    KC_DEVICE Interval(double low, double high) : low(low), high(high) {}

    KC_DEVICE bool is_known() const { return fabs(low) < 1e37 && fabs(high) < 1e37; }
    KC_DEVICE double largest() const { return fmax(fabs(low), fabs(high)); }
    KC_DEVICE bool has(double value) const { return low <= value && value <= high; }
    KC_DEVICE Interval widened(double relative = 0x1p-21, double absolute = 1e-37) const {
        return {low - relative * fabs(low) - absolute, high + relative * fabs(high) + absolute};
    }
};

namespace op {

using I = Interval;

KC_DEVICE I anything() { return __longlong_as_double(-1); }
KC_DEVICE I if_known(I a, I b, I result) { return a.is_known() && b.is_known() ? result : anything(); }
KC_DEVICE I hull(I a, I b) { return if_known(a, b, {fmin(a.low, b.low), fmax(a.high, b.high)}); }
KC_DEVICE I truth(I a, I b, bool surely, bool possibly) { return a.is_known() && b.is_known() ? I(surely, possibly) : I(0, 1); }

// Returns the range of a function whose extremes lie at the corners.
template <class F>
KC_DEVICE I corners(I a, I b, F f) {
    return if_known(a, b, hull(hull(f(a.low, b.low), f(a.low, b.high)), hull(f(a.high, b.low), f(a.high, b.high)))).widened();
}

KC_DEVICE I add_(I a, I b) { return corners(a, b, [](double x, double y) { return x + y; }); }
KC_DEVICE I sub_(I a, I b) { return corners(a, b, [](double x, double y) { return x - y; }); }
KC_DEVICE I mul_(I a, I b) { return corners(a, b, [](double x, double y) { return x * y; }); }
template <bool PRECISE>
KC_DEVICE I div_(I a, I b) { return b.has(0) ? anything() : corners(a, b, [](double x, double y) { return x / y; }); }
KC_DEVICE I neg_(I a) { return {-a.high, -a.low}; }
KC_DEVICE I lt_(I a, I b) { return truth(a, b, a.high < b.low, a.low < b.high); }
KC_DEVICE I le_(I a, I b) { return truth(a, b, a.high <= b.low, a.low <= b.high); }
KC_DEVICE I eq_(I a, I b) { return truth(a, b, a.low == b.high && a.high == b.low, a.low <= b.high && b.low <= a.high); }
KC_DEVICE I ne_(I a, I b) { return {1 - eq_(a, b).high, 1 - eq_(a, b).low}; }
KC_DEVICE I where_(I test, I a, I b) { return !test.is_known() ? hull(a, b) : !test.has(0) ? a : test.largest() == 0 ? b : hull(a, b); }
KC_DEVICE I min_(I a, I b) { return if_known(a, b, {fmin(a.low, b.low), fmin(a.high, b.high)}); }
KC_DEVICE I max_(I a, I b) { return if_known(a, b, {fmax(a.low, b.low), fmax(a.high, b.high)}); }
KC_DEVICE I clamp_(I x, I low, I high) { return min_(max_(x, low), high); }
KC_DEVICE I abs_(I x) { return if_known(x, x, {x.has(0) ? 0 : fmin(fabs(x.low), fabs(x.high)), x.largest()}); }
template <bool PRECISE>
KC_DEVICE I exp_(I x) { return I(exp(x.low), exp(x.high)).widened(0x1p-21 * (PRECISE ? 1 : 1 + fmin(x.largest(), 100.0))); }
template <bool PRECISE>
KC_DEVICE I log_(I x) { return x.low > 1e-37 ? I(log(x.low), log(x.high)).widened(0x1p-21, PRECISE ? 0 : 0x1p-21) : anything(); }
KC_DEVICE I sqrt_(I x) { return I(sqrt(x.low), sqrt(x.high)).widened(0x1p-21, 0); }
KC_DEVICE I tanh_(I x) { return if_known(x, x, I(tanh(x.low), tanh(x.high)).widened()); }
KC_DEVICE I erf_(I x) { return if_known(x, x, I(erf(x.low), erf(x.high)).widened()); }
KC_DEVICE I floor_(I x) { return {floor(x.low), floor(x.high)}; }
KC_DEVICE I relu_(I x) { return max_(x, 0.0); }
template <bool PRECISE>
KC_DEVICE I sigmoid_(I x) { return if_known(x, x, I(1 / (1 + exp(-x.low)), 1 / (1 + exp(-x.high))).widened(PRECISE ? 0x1p-21 : 0x1p-16)); }
template <bool PRECISE>
KC_DEVICE I silu_(I x) { return mul_(x, sigmoid_<PRECISE>(x)); }
template <bool PRECISE>
KC_DEVICE I gelu_(I x) { return mul_(mul_(x, 0.5), add_(erf_(mul_(x, sqrt(0.5))), 1.0)); }

template <bool PRECISE>
KC_DEVICE I gelu_tanh_(I x) {
    const I inner = mul_(add_(x, mul_(mul_(x, mul_(x, x)), 0.044715)), 0.7978845608028654);
    return mul_(mul_(x, 0.5), add_(tanh_(inner).widened(PRECISE ? 0 : 0x1p-10), 1.0));
}

// A base that may be negative needs a whole exponent that is known exactly.
KC_DEVICE I pow_(I a, I b) {
    const bool is_whole = b.low == b.high && b.low == floor(b.low);
    if ((a.low < 0 && !is_whole) || (a.has(0) && b.low <= 0)) return anything();
    const I ends = corners(a, b, [](double x, double y) { return pow(x, y); }).widened(0x1p-20);
    return a.has(0) ? hull(ends, 0.0) : ends;
}

}  // namespace op

template <class T>
struct Expected {
    float *values, *scale;
    u8* marks;

    KC_DEVICE void store(i64 index, Interval range) const {
        constexpr bool IS_HALF = is_same<T, f16>;
        const bool is_specified = range.is_known() && !(IS_HALF && range.largest() > 65504);
        values[index] = (range.low + range.high) / 2;
        // Half its width, with room for the roundings of these floats, and of a subnormal result.
        scale[index] = (range.high - range.low) * 0.503 + range.largest() * 0x1p-23 + (IS_HALF ? 0x1p-25 : 1e-37);
        marks[index] = !is_specified;
    }
};

#include "fused_expression.cuh"

struct Reference : Expression<Expected> {
    static KC_DEVICE Interval around(double sum, double error) { return {sum - error, sum + error}; }

#ifdef FUSED_GATED
    // Computes and stores a ReferenceTile of the outputs. b(half, column, k) is an element of the weight, and
    // range(half, column, sum, squares) is the interval that a right kernel's sum lies in.
    template <class Tile, class A, class B, class Range>
    KC_DEVICE void store_gated(const Tile& tile, i64 depth, A a, B b, Range range, int batch_index = 0) const {
        Interval ranges[2][4][4];
#pragma unroll 1
        for (int half = 0; half < 2; ++half) {
            Tile product = tile;
            product.multiply(depth, a, [&](i64 column, i64 at) { return b(half, column, at); });
            product.each([&](i64 row, i64 column, auto sum, float squares) {
                ranges[half][row % 64 / 16][column % 64 / 16] = range(half, column, sum, squares);
            });
        }
#pragma unroll 1
        for (int index = 0; index < 16; ++index)
            if (const int i = index / 4, j = index % 4; tile.row(i) < m && tile.column(j) < n)
                store_from(Halves<Interval>{ranges[0][i][j], ranges[1][i][j]}, tile.row(i), tile.column(j), batch_index);
    }
#else
    KC_DEVICE void store(double sum, double error, int row, int column, int batch_index = 0) const {
        store_from(around(sum, error), row, column, batch_index);
    }
#endif

    template <class Sums>
    KC_DEVICE void store_from(Sums acc, int row, int column, int batch_index) const {
        Interval in[INPUTS + 1], out[OUTPUTS];
        each_input([&](int i, const auto& input) { in[i] = input.at(batch_index, row, column); });
        compute(acc, in, out);
        each_output([&](int i, const auto& expected) { expected.store((i64(batch_index) * m + row) * n + column, out[i]); });
    }
};

}  // namespace kc::fused
