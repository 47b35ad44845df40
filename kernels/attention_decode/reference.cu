// Decode attention in float64, one block for each query row. It shares only its arguments with the kernels.
#include <cuda_fp8.h>

#include "arguments.cuh"

constexpr u8 CHECKED = 0, UNCHANGED = 2;
constexpr i64 MASKED = -1, OUTSIDE = -2;  // in place of an offset: a token that is not seen, and one that reads as zeros

static __device__ double real(f16 x) { return to_float(x); }
static __device__ double real(bf16 x) { return to_float(x); }
static __device__ double real(signed char x) { return x; }
static __device__ double real(e4m3 x) { return __half2float(__nv_cvt_fp8_to_halfraw(x.bits, __NV_E4M3)); }

// Returns the nearest value that the caches can hold.
static __device__ double as_stored(float x) {
    if constexpr (is_same<Stored, e4m3>) return real(e4m3{__nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E4M3)});
    return is_same<Stored, signed char> ? fminf(fmaxf(rintf(x), -128), 127) : real(from_float<Element>(x));
}

// Returns element d after RoPE. It is computed in f32, as the kernels must, because the result is then rounded.
static __device__ float rotated(const Arguments& args, const Element* vector, int d, int position) {
    const int pair = ROPE == Rope::neox ? d % (HEAD / 2) : d / 2;
    const int first = ROPE == Rope::neox ? pair : 2 * pair, second = first + (ROPE == Rope::neox ? HEAD / 2 : 1);
    const float2 angle = args.rope_table[i64(position) * (HEAD / 2) + pair];
    const float x = to_float(vector[first]), y = to_float(vector[second]);
    return d == first ? fmaf(x, angle.x, -__fmul_rn(y, angle.y)) : fmaf(y, angle.x, __fmul_rn(x, angle.y));
}

// Returns where a token lies in the caches, or OUTSIDE if its beam or its page does not exist.
static __device__ i64 offset_of(const Arguments& args, int request, int token, int kv_head, bool is_appended) {
    if (beam_search && !is_appended) {
        const int beam = args.beam_sources[i64(request) * args.capacity + token];
        if (beam < 0 || beam >= args.beams) return OUTSIDE;
        request += beam - request % args.beams;
    }
    const int* pages = csr ? args.page_indices + args.page_indptr[request] : args.page_table + request * args.table_stride;
    const i64 page = paged ? pages[token / args.page_size] : request;
    if (page < 0 || page >= args.pages) return OUTSIDE;
    return page * args.page_stride + token % args.page_size * args.token_stride + kv_head * args.head_stride;
}

// Returns the number of a request's tokens, which is 0 if anything that it follows from is out of range.
static __device__ int length_of(const Arguments& args, int request) {
    i64 length = csr ? 0 : args.lengths[request];
    if constexpr (csr) {
        const i64 first = args.page_indptr[request], end = args.page_indptr[request + 1], last = args.last_page_lengths[request];
        if (0 <= first && first < end && end <= args.table_entries && 1 <= last && last <= args.page_size)
            length = (end - first - 1) * args.page_size + last;
    }
    return 0 <= length && length <= args.capacity ? length : 0;
}

// The request that a query token belongs to, or -1, and which of how many of its query tokens that is.
struct Owner {
    int request, index, count;
};

static __device__ Owner owner_of(const Arguments& args, i64 query) {
    if constexpr (!ragged_q) return {int(query / args.q_tokens), int(query % args.q_tokens), args.q_tokens};
    for (int request = 0; request < args.batch; ++request) {
        const i64 first = args.query_starts[request], end = args.query_starts[request + 1];
        if (0 <= first && first <= query && query < end && end <= args.queries && end - first <= args.q_tokens)
            return {request, int(query - first), int(end - first)};
    }
    return {-1};
}

static __device__ bool sees(const Arguments& args, i64 query, const Owner& owner, int length, int token) {
    const int first_draft = length - owner.count, own = first_draft + owner.index;
    if (token >= length || (windowed && token <= own - args.window)) return false;
    if (DRAFT != Draft::tree || token < first_draft) return token <= own;
    const int column = token - first_draft;
    return args.tree_mask[query * ceil_div(args.q_tokens, 32) + column / 32] >> column % 32 & 1;
}

extern "C" __global__ void mark_unchanged(u8* k_marks, u8* v_marks, i64 count) {
    for (i64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        k_marks[i] = v_marks[i] = UNCHANGED;
}

// Thread d has element d of the output, and one token of each HEAD. `args` has the caches as they were before the call.
extern "C" __global__ void attention_reference(Arguments args, float* out, float* out_scale, float* lse, float* lse_scale,
                                               void* k_after, void* v_after, u8* k_marks, u8* v_marks) {
    __shared__ double q[HEAD], new_key[HEAD], logits[HEAD], squares[HEAD];
    __shared__ i64 offsets[HEAD];
    const i64 row = blockIdx.x, query = row / (args.kv_heads * args.group);
    const int d = threadIdx.x, head = row % (args.kv_heads * args.group), kv_head = head / args.group;
    const Owner owner = owner_of(args, query);
    const int request = owner.request, length = request < 0 ? 0 : length_of(args, request);
    const float q_scale = args.q_scale * (with_q_scales ? args.q_scales[kv_head] : 1);
    const float k_scale = args.k_scale * (with_k_scales ? args.k_scales[kv_head] : 1);
    const float v_scale = args.v_scale * (with_v_scales ? args.v_scales[kv_head] : 1);
    const int appended = ROPE == Rope::none ? -1 : length - 1;

    const Element* vector = args.q + query * args.q_stride + head * HEAD;
    q[d] = real(vector[d]);
    double new_value = 0;
    if (appended >= 0) q[d] = real(from_float<Element>(rotated(args, vector, d, appended)));
    if (const i64 slot = appended >= 0 ? offset_of(args, request, appended, kv_head, true) : OUTSIDE; slot != OUTSIDE) {
        const Element* key = args.k_new + request * args.k_new_stride + kv_head * HEAD;
        new_key[d] = as_stored(rotated(args, key, d, appended) / k_scale);
        new_value = as_stored(to_float(args.v_new[request * args.v_new_stride + kv_head * HEAD + d]) / v_scale);
        const i64 at = slot + d;
        k_marks[at] = v_marks[at] = CHECKED;
        if (is_same<Stored, signed char>)
            static_cast<signed char*>(k_after)[at] = new_key[d], static_cast<signed char*>(v_after)[at] = new_value;
        else
            static_cast<float*>(k_after)[at] = new_key[d], static_cast<float*>(v_after)[at] = new_value;
    }

    const bool has_sink = with_sinks && request >= 0;
    double top = has_sink ? args.sinks[head] : -1e300, sum = has_sink, total = 0, square = 0;
    for (int first = 0; first < length; first += HEAD) {
        __syncthreads();
        offsets[d] = sees(args, query, owner, length, first + d) ? offset_of(args, request, first + d, kv_head, first + d == appended) : MASKED;
        double logit = 0;
        if (offsets[d] >= 0)
            for (int i = 0; i < HEAD; ++i)
                logit += q[i] * (first + d == appended ? new_key[i] : real(args.keys()[offsets[d] + i]));
        logit *= double(q_scale) * k_scale / sqrt(double(HEAD));
        logits[d] = logit = offsets[d] == MASKED ? -1e308 : capped ? args.soft_cap * tanh(logit / args.soft_cap) : logit;
        __syncthreads();
        const double old = top;
        for (int i = 0; i < HEAD; ++i) top = fmax(top, logits[i]);
        __syncthreads();
        logits[d] = exp(logit - top);
        __syncthreads();
        const double decay = exp(old - top);
        sum *= decay, total *= decay, square *= decay * decay;
        for (int i = 0; i < HEAD; ++i) {
            if (offsets[i] == MASKED) continue;
            const double value = offsets[i] == OUTSIDE ? 0 : first + i == appended ? new_value : real(args.values()[offsets[i] + d]);
            const double term = logits[i] * value;
            sum += logits[i], total += term, square += term * term;
        }
    }

    // Rounding errors in the weights add up like the terms' squares. The row's mean keeps the scale from vanishing.
    squares[d] = square;
    __syncthreads();
    for (int i = 0; i < HEAD; ++i) square += squares[i] / (16 * HEAD);
    const double scale = sum > 0 ? v_scale / sum : 0;
    out[row * HEAD + d] = total * scale;
    // Below 2^-14, f16 rounds to multiples of 2^-24. The tolerance times 2^-16 is half of that.
    out_scale[row * HEAD + d] = sqrt(square) * fabs(scale) + (is_same<Element, f16> ? 0x1p-16 : 0);
    if (with_lse && d == 0) lse[row] = top + log(sum), lse_scale[row] = 1;
}
