// Chooses each token's experts and their weights. A warp takes a token, and keeps all its experts' ranks in registers.
// Each group of experts is dealt out to `group_lanes` neighbouring lanes. With no groups, that is the whole warp.
#include "numeric.cuh"
#include "pdl.cuh"

using namespace kc;

struct Arguments {
    const dtype* logits;
    const bias_type* bias;
    int* ids;
    float* weights;
    i64 token_stride, expert_stride, ids_stride, weights_stride;
    int tokens, top_k, groups, top_groups, group_size, group_lanes;
    float scale;
    bool renormalize;
};

#ifdef scoring_softmax
constexpr bool IS_SOFTMAX = true;
#else
constexpr bool IS_SOFTMAX = false;
#endif
constexpr float LARGEST = 3.402823466e38f;
constexpr u32 EXCLUDED = 0;  // the rank of an expert that cannot be chosen, which is below that of any number

static KC_DEVICE float minus_infinity() { return __uint_as_float(0xFF800000); }

// Returns the value with NaN as minus infinity, infinity as the largest number, and -0 as 0.
static KC_DEVICE float comparable(float value) { return fminf(fmaxf(value, minus_infinity()), LARGEST) + 0.0f; }

// Returns an integer that is ordered as the value is.
static KC_DEVICE u32 rank_of(float value) {
    const u32 bits = __float_as_uint(comparable(value));
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

static KC_DEVICE float value_of(u32 rank) { return __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank); }

// Returns the warp's largest value, or the lowest finite one if that is more, so that subtracting it gives no NaN.
static KC_DEVICE float finite_warp_max(float value) {
    return value_of(__reduce_max_sync(~0u, rank_of(fmaxf(value, -LARGEST))));
}

static KC_DEVICE float warp_sum(float value) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

// This turns a logit into its score. Only softmax uses the members.
struct Scorer {
    float max = 0, inverse_sum = 1;

    KC_DEVICE float operator()(float logit) const {
#if defined(scoring_softmax)
        return expf(logit - max) * inverse_sum;
#elif defined(scoring_sigmoid)
        return __fdividef(1, 1 + expf(-logit));
#else
        return sqrtf(fmaxf(logit, 0) + log1pf(expf(-fabsf(logit))));
#endif
    }
};

template <int COUNT>
static KC_DEVICE Scorer softmax_over(const float (&logits)[COUNT]) {
    float max = logits[0], sum = 0;
#pragma unroll
    for (int i = 1; i < COUNT; ++i) max = fmaxf(max, logits[i]);
    max = finite_warp_max(max);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sum += expf(logits[i] - max);
    return {max, 1 / fmaxf(warp_sum(sum), 1)};  // the sum is under 1 only if every score is 0
}

// Returns whether this lane's group is among the best. A group is as good as its best expert, or with a bias, as the
// sum of its best two.
template <int COUNT>
static KC_DEVICE bool is_in_top_groups(const Arguments& a, const u32 (&ranks)[COUNT], int group) {
    u32 first = EXCLUDED, second = EXCLUDED;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        second = max(second, min(first, ranks[i]));
        first = max(first, ranks[i]);
    }
    for (int distance = 1; distance < a.group_lanes; distance *= 2) {
        const u32 other_first = __shfl_xor_sync(~0u, first, distance), other_second = __shfl_xor_sync(~0u, second, distance);
        second = max(min(first, other_first), max(second, other_second));
        first = max(first, other_first);
    }
    const u32 own = biased ? rank_of(value_of(first) + value_of(second)) : first;
    int better = 0;
#pragma unroll 8
    for (int other = 0; other < a.groups; ++other) {
        const u32 rank = __shfl_sync(~0u, own, other * a.group_lanes);
        better += rank > own || (rank == own && other < group);
    }
    return better < a.top_groups;
}

// Returns the j-th best expert to lane j. A lane's ranks are those of every `step`-th expert from `first`.
template <int COUNT>
static KC_DEVICE int choose(u32 (&ranks)[COUNT], int first, int step, int top_k) {
    int chosen = 0;
#pragma unroll 1
    for (int j = 0; j < top_k; ++j) {
        u32 own_best = ranks[0];
        int own_expert = first;
#pragma unroll
        for (int i = 1; i < COUNT; ++i) {
            own_expert = ranks[i] > own_best ? first + i * step : own_expert;
            own_best = max(own_best, ranks[i]);
        }
        const bool has_best = own_best == __reduce_max_sync(~0u, own_best);
        const int expert = __reduce_min_sync(~0u, has_best ? u32(own_expert) : ~0u);
#pragma unroll
        for (int i = 0; i < COUNT; ++i) ranks[i] = first + i * step == expert ? EXCLUDED : ranks[i];
        chosen = lane_id() == j ? expert : chosen;
    }
    return chosen;
}

// Routes one token, with up to COUNT experts in each lane.
template <int COUNT>
static KC_DEVICE void route(const Arguments& a, int token) {
    const int lane = lane_id(), step = a.group_lanes, group = lane / step;
    const int first = group * a.group_size + lane % step, end = min(group + 1, a.groups) * a.group_size;
    const dtype* row = a.logits + token * a.token_stride;
    wait_for_previous_kernel();

    float logits[COUNT], biases[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        const int expert = min(first + i * step, end - 1);  // with no branch, all the loads are in flight at once
        logits[i] = to_float(row[expert * a.expert_stride]);
        biases[i] = biased ? to_float(a.bias[expert]) : 0;
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) logits[i] = first + i * step < end ? comparable(logits[i]) : minus_infinity();
    Scorer score;
    if (IS_SOFTMAX && (biased || !a.renormalize)) score = softmax_over(logits);

    // Scores rise with logits, so with no bias the logits give the order, even where scores round to the same number.
    u32 ranks[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        const u32 rank = rank_of(biased ? __fadd_rn(score(logits[i]), biases[i]) : logits[i]);
        ranks[i] = first + i * step < end ? rank : EXCLUDED;
    }
    if (a.top_groups < a.groups && !is_in_top_groups(a, ranks, group)) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) ranks[i] = EXCLUDED;
    }
    const int expert = choose(ranks, first, step, a.top_k);

    const float logit = lane < a.top_k ? comparable(to_float(row[expert * a.expert_stride])) : minus_infinity();
    if (IS_SOFTMAX && a.renormalize) score = {finite_warp_max(logit), 1};  // the other experts cancel out
    float weight = score(logit);
    if (a.renormalize) weight /= warp_sum(weight) + 1e-20f;
    if (lane < a.top_k) {
        a.ids[token * a.ids_stride + lane] = expert;
        a.weights[token * a.weights_stride + lane] = weight * a.scale;
    }
}

extern "C" __global__ void __launch_bounds__(WARP * WARPS) moe_route(const Arguments a) {
    allow_next_kernel();
    const int token = blockIdx.x * WARPS + warp_id();
    if (token >= a.tokens) return;
    if (a.group_size <= 2 * a.group_lanes)
        route<2>(a, token);
    else if (a.group_size <= 4 * a.group_lanes)
        route<4>(a, token);
    else if (a.group_size <= 8 * a.group_lanes)
        route<8>(a, token);
    else if (a.group_size <= 16 * a.group_lanes)
        route<16>(a, token);
    else
        route<32>(a, token);
}
