// Stream-K: the tiles of a last wave that would leave SMs idle are cut along K, and all the workers share out the pieces. A
// worker is a block, or a cluster whose blocks load together. stream_k.yaml works out the cuts.
//
// Every tile is cut at the same places, into `parts` and then a tail. Each part has a worker to itself, so tiles pass through
// K in step, and share their operands in L2 as whole tiles do. The workers that are left over divide the tails evenly.
#pragma once
#include "scheduler.cuh"

namespace kc {

// Some steps of K of one of the tiles that are cut.
struct Piece {
    u32 tile;
    Span steps;
    u32 order;  // among the tile's pieces
};

struct StreamK {
    u32 whole_tiles, cut_tiles;  // those that are cut come last
    u32 parts;
    u32 first_steps, part_steps, tail_steps;  // of a tile's first part, of each other, and of its tail
    u32 helper_steps;                         // of the tails, for each worker that has no part
    float4* sums;                             // a slot for each piece
    u32* arrivals;                            // a counter for each warp of each tile

    KC_DEVICE u32 part_workers() const { return parts * cut_tiles; }
    KC_DEVICE u32 part_start(u32 part) const { return part == 0 ? 0 : first_steps + (part - 1) * part_steps; }
    KC_DEVICE Span all_steps() const { return {0, int(part_start(parts) + tail_steps)}; }
    KC_DEVICE u32 first_helper(u32 tile) const { return tile * tail_steps / helper_steps; }

    KC_DEVICE u32 pieces(u32 tile) const {
        return tail_steps == 0 ? parts : parts + ((tile + 1) * tail_steps - 1) / helper_steps - first_helper(tile) + 1;
    }

    KC_DEVICE u32 slot(u32 tile, u32 order) const {
        return order < parts ? order * cut_tiles + tile : part_workers() + tile + first_helper(tile) + order - parts;
    }
};

// Walks through one worker's pieces: a single part, or a stretch of the tails, laid end to end.
struct PieceIterator {
    u32 taken = 0;  // steps

    KC_DEVICE bool is_over(const StreamK& plan, u32 worker) const {
        if (worker < plan.part_workers()) return taken != 0;
        return taken == plan.helper_steps || position(plan, worker) >= plan.cut_tiles * plan.tail_steps;
    }

    KC_DEVICE Piece take(const StreamK& plan, u32 worker) {
        if (worker < plan.part_workers()) {
            const u32 part = worker / plan.cut_tiles;
            taken = 1;
            return {worker % plan.cut_tiles, {int(plan.part_start(part)), int(plan.part_start(part + 1))}, part};
        }
        const u32 tile = position(plan, worker) / plan.tail_steps, within = position(plan, worker) % plan.tail_steps;
        const u32 begin = plan.part_start(plan.parts) + within, steps = min(plan.tail_steps - within, plan.helper_steps - taken);
        taken += steps;
        return {tile, {int(begin), int(begin + steps)}, plan.parts + worker - plan.part_workers() - plan.first_helper(tile)};
    }

    KC_DEVICE u32 position(const StreamK& plan, u32 worker) const { return (worker - plan.part_workers()) * plan.helper_steps + taken; }
};

}  // namespace kc
