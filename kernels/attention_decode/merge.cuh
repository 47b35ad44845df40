// Merges the warps' partial results into the outputs: first within the block, then across the splits that share a request.
// Both go in a fixed order and in f32, so the same lengths give the same bits.
#pragma once
#include "attend.cuh"
#include "workspace_reduce.cuh"
#if MERGE_cluster
#include "sm90/cluster.cuh"
#endif

// Four elements of one row, not yet normalised.
struct Partial {
    float4 values = {};
    float2 statistics = {LOWEST, 0};  // the maximum and the sum
};

// Returns `total` merged with `count` more parts. BATCH of them are fetched at a time, so that the loads overlap.
template <int BATCH, class Fetch>
KC_DEVICE Partial combine(Partial total, int count, Fetch fetch) {
#pragma unroll 1
    for (int first = 0; first < count; first += BATCH) {
        Partial parts[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
            if (first + i < count) parts[i] = fetch(first + i);
        float top = total.statistics.x;
#pragma unroll
        for (const Partial& part : parts) top = fmaxf(top, part.statistics.x);
        float2 low{}, high{};
        float sum = 0;
        const auto add = [&](const Partial& part) {
            const float weight = exp2_fast(part.statistics.x - top);
            low = F32x2<>::fma({part.values.x, part.values.y}, {weight, weight}, low);
            high = F32x2<>::fma({part.values.z, part.values.w}, {weight, weight}, high);
            sum = fmaf(part.statistics.y, weight, sum);
        };
        add(total);
#pragma unroll
        for (const Partial& part : parts) add(part);
        total = {{low.x, low.y, high.x, high.y}, {top, sum}};
    }
    return total;
}

// What a thread knows of its block's arrival among the splits of a request. Only one thread learns that it was the last.
enum class Arrival { not_yet, made, last };

struct Merger {
    static constexpr int VECTORS = HEAD / 4;
    static constexpr int ROW_VECTORS = VECTORS + 1;  // a stored row ends with its statistics
    static constexpr int SLOT_VECTORS = HEADS * ROWS * ROW_VECTORS;

    const Arguments& args;
    Element* out;
    float* lse;
    float4* parts;  // two slots for each block; a cluster has them in shared memory instead
    u32* arrivals;  // one counter for each block, for the request that begins in its range

    // Merges the block's warps, all of which call it when they are done with a request. `stage` is free, and has room for
    // 8 rows of f32.
    template <class Fence>
    KC_DEVICE void merge_warps(const Attention& attention, int warp, int stage, int request, bool whole, int slot,
                               Fence after_writing) const {
        const auto rows_of = [&](int from) { return in_shared<float>(stage_address(from, stage)); };
        const auto place = [](int row, int element) { return row * PADDED_HEAD + (element ^ row / 2 * 8); };  // spreads the banks
        const QueryRange queries = QueryRange::of(args, request);
        float2* statistics = in_shared<float2>(shared_base() + STATISTICS_OFFSET);
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet) {
            const int own_row = lane_id() % 4 * 2;
#pragma unroll
            for (int i = 0; i < HEAD / 4; ++i)
                rows_of(warp)[place(own_row + i % 2, Attention::element_of(i / 4, i % 4))] =
                    attention.output[octet][i / 4][i % 4];
            const float2 sums = attention.total(octet), maxima = attention.maxima[octet];
            if (lane_id() < 4) {
                statistics[8 * warp + own_row] = {maxima.x, sums.x};
                statistics[8 * warp + own_row + 1] = {maxima.y, sums.y};
            }
            after_writing();
            __syncthreads();
#pragma unroll 1
            for (u32 item = threadIdx.x; item < 8 * HEADS * VECTORS; item += THREADS) {
                const int vector = item % VECTORS, head = item / VECTORS % HEADS, in_octet = item / VECTORS / HEADS;
                const Row row(args, queries, kv_head_of(head), 8 * octet + in_octet);
                if (!row.exists) break;
                const auto of_way = [&](int way) {
                    const int from = way * HEADS + head;
                    const float* values = rows_of(from) + place(in_octet, 4 * vector);
                    return Partial{*reinterpret_cast<const float4*>(values), statistics[8 * from + in_octet]};
                };
                const Partial merged = combine<WAYS - 1>(of_way(0), WAYS - 1, [&](int i) { return of_way(i + 1); });
                if (whole) {
                    finish(merged, row, vector);
                } else {
                    float4* stored = own_slot(slot) + ((8 * octet + in_octet) * HEADS + head) * ROW_VECTORS;
                    stored[vector] = merged.values;
                    if (vector == 0) *reinterpret_cast<float2*>(stored + VECTORS) = merged.statistics;
                }
            }
            __syncthreads();
        }
    }

    // Counts the block's part of a request that began before its range, if more work follows. Such a part is then seldom the
    // last, so a block ends with one merge and not two. All warps call it, after merge_warps.
    KC_DEVICE Arrival arrive_early(const SplitRequest& continued) const {
#if MERGE_cluster
        return Arrival::not_yet;
#else
        const bool is_last = threadIdx.x == THREADS - 1 && arrive(counter_of(continued), continued.splits) == continued.splits - 1;
        return is_last ? Arrival::last : Arrival::made;
#endif
    }

    // Merges the requests that this block shares with other splits. All warps call it, after their last step.
    KC_DEVICE void merge_splits(const SplitRequest& continued, const SplitRequest& begun, Arrival of_continued) const {
#if MERGE_cluster
        cluster_sync();
        if (begun.splits) gather(begun);
        cluster_sync_relaxed();  // a block's shared memory must outlive its peers' reads
#else
        const auto is_last = [&](const SplitRequest& shared_request) {
            return shared_request.splits && arrives_last(counter_of(shared_request), shared_request.splits);
        };
#pragma unroll 1
        for (int i = 0; i < 2; ++i) {
            const SplitRequest shared_request = i ? continued : begun;
            const bool has_arrived = i && of_continued != Arrival::not_yet;
            if (has_arrived ? __syncthreads_or(of_continued == Arrival::last) : is_last(shared_request)) gather(shared_request);
        }
#endif
    }

private:
    static KC_DEVICE u32 block_index(u32 split) { return (blockIdx.z * gridDim.x + blockIdx.x) * gridDim.y + split; }

#if MERGE_cluster
    KC_DEVICE float4* own_slot(int slot) const {
        return in_shared<float4>(shared_base() + PARTS_OFFSET) + slot * SLOT_VECTORS;
    }

    // Returns part of a stored row of the split numbered `split + later`.
    KC_DEVICE Partial fetch(u32 split, int later, int slot, int row_offset, int vector) const {
        const float4* row = static_cast<float4*>(__cluster_map_shared_rank(own_slot(slot) + row_offset, split + later));
        return {row[vector], *reinterpret_cast<const float2*>(row + VECTORS)};
    }
    static constexpr int BATCH = 7;
#else
    KC_DEVICE u32* counter_of(const SplitRequest& shared_request) const { return arrivals + block_index(shared_request.first_split); }

    KC_DEVICE float4* slot_of(u32 split, int slot) const {
        return parts + (2 * block_index(split) + slot) * SLOT_VECTORS;
    }
    KC_DEVICE float4* own_slot(int slot) const { return slot_of(blockIdx.y, slot); }

    KC_DEVICE Partial fetch(u32 split, int later, int slot, int row_offset, int vector) const {
        const float4* row = slot_of(split, slot) + row_offset + i64(later) * (2 * SLOT_VECTORS);
        return {__ldcg(row + vector), __ldcg(reinterpret_cast<const float2*>(row + VECTORS))};
    }
    static constexpr int BATCH = 15;
#endif

    KC_DEVICE void gather(const SplitRequest& shared_request) const {
        const QueryRange queries = QueryRange::of(args, shared_request.request);
#pragma unroll 1
        for (u32 item = threadIdx.x; item < ROWS * HEADS * VECTORS; item += THREADS) {
            const int vector = item % VECTORS, stored_row = item / VECTORS;
            const Row row(args, queries, kv_head_of(stored_row), stored_row / HEADS);
            if (!row.exists) break;
            const auto of_split = [&](int later, bool began_there) {
                return fetch(shared_request.first_split, later, SplitRequest::slot(began_there), stored_row * ROW_VECTORS, vector);
            };
            const Partial merged =
                combine<BATCH>(of_split(0, true), shared_request.splits - 1, [&](int i) { return of_split(i + 1, false); });
            finish(merged, row, vector);
        }
    }

    KC_DEVICE void finish(const Partial& merged, const Row& row, int vector) const {
        const Normaliser normaliser(args, row, merged.statistics.x, merged.statistics.y);
        const float scale = normaliser.scale;
        const i64 index = row.position * (args.kv_heads * args.group) + row.head;
        const float4 v = merged.values;
        reinterpret_cast<uint2*>(out + index * HEAD)[vector] = {pack<Element>(v.x * scale, v.y * scale),
                                                                pack<Element>(v.z * scale, v.w * scale)};
        if (with_lse && vector == 0) lse[index] = normaliser.log_sum();
    }
};
