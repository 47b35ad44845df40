// Merges a warp's 16 rows of one request across splits, and writes the outputs.
//
// With this many rows, one block would take longer to gather all the splits of a long request than to attend. So they
// merge in a tree: of every FAN_IN parts, the last warp to arrive merges them, in their order, and carries the result up.
#pragma once
#include "attend.cuh"
#include "workspace_reduce.cuh"

struct RowMerger {
    static constexpr int FAN_IN = 4, CONSUMER_WARPS = ROWS / 16;
    static constexpr int VECTORS = HEAD / 8;  // of a lane, whose statistics follow them

    const Arguments& args;
    Element* out;
    float* lse;
    float4* parts;  // two slots for each warp of each block
    u32* arrivals;  // one counter for each warp of each block, for the merge in which its part comes second

    // A whole warp calls this when it is done with a request. A request within one block's range has one split.
    KC_DEVICE void merge(RowAttention& attention, const SplitRequest& shared_request) const {
        const QueryRange queries = QueryRange::of(args, shared_request.request);
        if (!Row(args, queries, 0, own_row(0) & -16).exists) return;
        attention.total_sums();
        u32 part = blockIdx.y - shared_request.first_split;
#pragma unroll 1
        for (u32 width = 1; width < shared_request.splits; width *= FAN_IN) {
            const u32 first = part - part % (width * FAN_IN), count = min(ceil_div(shared_request.splits - first, width), FAN_IN);
            if (count > 1) {
                store(attention, slot_of(shared_request, part));
                if (!arrives_last(arrivals + warp_index(shared_request.first_split + first + width), count)) return;
                gather(attention, count, [&](int i) { return slot_of(shared_request, first + i * width); });
            }
            part = first;
        }
        finish(attention, queries);
    }

private:
    static KC_DEVICE u32 warp_index(u32 split) {
        return ((blockIdx.z * gridDim.x + blockIdx.x) * gridDim.y + split) * CONSUMER_WARPS + own_row(0) / 16;
    }

    KC_DEVICE float4* slot_of(const SplitRequest& shared_request, u32 part) const {
        return parts + (2 * warp_index(shared_request.first_split + part) + SplitRequest::slot(part == 0)) * ((VECTORS + 1) * WARP) + lane_id();
    }

    // Returns whether this warp is the last of `count` to arrive. If so, it sees all that the others stored, and the
    // counter is zero again.
    static KC_DEVICE bool arrives_last(u32* counter, u32 count) {
        __syncwarp();
        const bool is_last = lane_id() == 0 && arrive(counter, count) == count - 1;
        __syncwarp();
        return __any_sync(~0u, is_last);
    }

    static KC_DEVICE void store(const RowAttention& own, float4* slot) {
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) {
            const float* v = own.output + 4 * i;
            __stcg(slot + i * WARP, float4{v[0], v[1], v[2], v[3]});
        }
        __stcg(slot + VECTORS * WARP, float4{own.maxima.x, own.maxima.y, own.sums.x, own.sums.y});
    }

    template <class Slot>
    static KC_DEVICE void gather(RowAttention& total, int count, Slot slot) {
        using Pairs = F32x2<>;
        const auto fetch = [&](int part, int vector, float4 otherwise) { return part < count ? __ldcg(slot(part) + vector * WARP) : otherwise; };
        float4 statistics[FAN_IN];
        float2 weights[FAN_IN];
        total = {};
#pragma unroll
        for (int part = 0; part < FAN_IN; ++part) {
            statistics[part] = fetch(part, VECTORS, {LOWEST, LOWEST, 0, 0});
            total.maxima = {fmaxf(total.maxima.x, statistics[part].x), fmaxf(total.maxima.y, statistics[part].y)};
        }
#pragma unroll
        for (int part = 0; part < FAN_IN; ++part) {
            weights[part] = {exp2_fast(statistics[part].x - total.maxima.x), exp2_fast(statistics[part].y - total.maxima.y)};
            total.sums = Pairs::fma({statistics[part].z, statistics[part].w}, weights[part], total.sums);
        }
#pragma unroll
        for (int i = 0; i < VECTORS * FAN_IN; ++i) {
            const float4 v = fetch(i % FAN_IN, i / FAN_IN, {});
            const float2 weight = weights[i % FAN_IN];
            float* sum = total.output + i / FAN_IN * 4;
            sum[0] = fmaf(v.x, weight.x, sum[0]), sum[1] = fmaf(v.y, weight.x, sum[1]);
            sum[2] = fmaf(v.z, weight.y, sum[2]), sum[3] = fmaf(v.w, weight.y, sum[3]);
        }
    }

    KC_DEVICE void finish(RowAttention& attention, const QueryRange& queries) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const Row row(args, queries, kv_head_of(0), own_row(half));
            if (!row.exists) break;
            const Normaliser normaliser(args, row, of_half(attention.maxima, half), of_half(attention.sums, half));
            const i64 index = row.position * (args.kv_heads * args.group) + row.head;
            u32* pairs = reinterpret_cast<u32*>(out + index * HEAD) + lane_id() % 4;
#pragma unroll
            for (int i = 0; i < HEAD / 8; ++i) {
                const float* v = attention.output + 4 * i + 2 * half;
                pairs[4 * i] = pack<Element>(v[0] * normaliser.scale, v[1] * normaliser.scale);
            }
            if (with_lse && lane_id() % 4 == 0) lse[index] = normaliser.log_sum();
        }
    }
};
