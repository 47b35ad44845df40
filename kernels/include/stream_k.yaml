# Where stream-K cuts the tiles of a last wave. stream_k.cuh explains the pieces. A variant that uses this defines `tiles`,
# `workers`, `k_steps`, `handover_steps`, and `worker_warps` and `accumulators` for the sums of one tile.
format: 2
let:
  whole_waves: tiles // workers
  cut_tiles: tiles % workers
  # Each further part costs the first one a load of its sums, so a short K has few.
  tile_parts: max(min(workers // max(cut_tiles, 1), 2 + k_steps // 24, k_steps // (2 * handover_steps), 8), 1)
  helpers: workers - tile_parts * cut_tiles
  # The first part is longer than the others by the time that they take to store their sums.
  even_steps: cdiv(k_steps * cut_tiles, workers)
  spare_steps: k_steps - tile_parts * even_steps - handover_steps
  tail_steps: spare_steps if helpers < cut_tiles and handover_steps <= spare_steps < 2**31 // workers else 0
  part_steps: even_steps if tail_steps else max(k_steps - handover_steps, 0) // tile_parts
  first_steps: k_steps - tail_steps - (tile_parts - 1) * part_steps
  helper_steps: cdiv(cut_tiles * tail_steps, max(helpers, 1))
  sum_slots: workers + cut_tiles if tail_steps else tile_parts * cut_tiles
  sums_bytes: sum_slots * worker_warps * 128 * accumulators
  arrivals_bytes: 4 * cut_tiles * worker_warps
  # The time of the busiest worker, in steps.
  stream_steps: whole_waves * k_steps + (first_steps + handover_steps * (tile_parts - (tail_steps == 0)) if cut_tiles else 0)
rules:
  cutting_pays:
    50 * stream_steps < 49 * cdiv(tiles, workers) * k_steps and 6 * tiles >= workers:
      whole tiles would finish as soon, or there are so few that a smaller tile is better
structs:
  stream_k:
    whole_tiles: u32(tiles - cut_tiles)
    cut_tiles: u32(cut_tiles)
    parts: u32(tile_parts)
    first_steps: u32(first_steps)
    part_steps: u32(part_steps)
    tail_steps: u32(tail_steps)
    helper_steps: u32(helper_steps)
    sums: piece_sums
    arrivals: piece_arrivals
