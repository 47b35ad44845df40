// The arguments of the attention kernels and of their reference. kernel.yaml fills them as the struct `arguments`.
#pragma once
#include "numeric.cuh"

using namespace kc;

#if kv_fp8
using Stored = e4m3;
#elif kv_i8
using Stored = signed char;
#else
using Stored = dtype;
#endif
using Element = dtype;

enum class Draft { none, causal, tree };
enum class Rope { none, neox, gptj };
constexpr Draft DRAFT = Draft::draft;
constexpr Rope ROPE = Rope::rope;
constexpr int HEAD = head_size;

// One scale for each KV head, on the device. The stride is 0 if the heads share one.
struct HeadScales {
    const float* data;
    i64 stride;

    KC_DEVICE float operator[](int kv_head) const { return data[kv_head * stride]; }
};

// What most calls leave out comes first, so that the rest shares few lines of the constant cache.
struct Arguments {
    HeadScales q_scales, k_scales, v_scales;
    const int *page_indptr, *page_indices, *last_page_lengths, *query_starts;
    int table_entries, queries;
    const Element* q;
    const Stored *k_cache, *v_cache;
    Stored *k_append, *v_append;  // the caches, in place of those two, when the kernel writes them
    const int *lengths, *page_table;
    const float* sinks;
    const u32* tree_mask;
    const int* beam_sources;
    const Element *k_new, *v_new;
    const float2* rope_table;
    i64 q_stride, k_new_stride, v_new_stride, table_stride, page_stride, token_stride, head_stride;  // in elements
    u64 page_reciprocal;  // 2^62 / page_size + 1
    int batch, kv_heads, group, q_tokens, pages, page_size, capacity, window, beams;
    float q_scale, k_scale, v_scale, soft_cap;

    KC_DEVICE const Stored* keys() const { return ROPE == Rope::none ? k_cache : k_append; }
    KC_DEVICE const Stored* values() const { return ROPE == Rope::none ? v_cache : v_append; }
    KC_DEVICE float query_scale(int kv_head) const { return with_q_scales ? q_scale * q_scales[kv_head] : q_scale; }
    KC_DEVICE float key_scale(int kv_head) const { return with_k_scales ? k_scale * k_scales[kv_head] : k_scale; }
    KC_DEVICE float value_scale(int kv_head) const { return with_v_scales ? v_scale * v_scales[kv_head] : v_scale; }
};
