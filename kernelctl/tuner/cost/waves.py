"""This is the wave rule of TensorRT-LLM and FastDeploy, the baseline for the manifests' cost models."""

from collections.abc import Sequence

from numpy import float32

from kernelctl.errors import InputError
from kernelctl.spec.expr.tree import cdiv

WEIGHT_ONLY_K = 128  # every split of a weight-only GEMM is a multiple of this
SLACK = float32(0.1)


def pick_by_waves(
    candidates: Sequence[Sequence[int]],
    occupancies: Sequence[int],
    *,
    m: int,
    n: int,
    k: int,
    experts: int,
    split_k_limit: int,
    workspace_bytes: int,
    sm_count: int,
    weight_only: bool,
) -> tuple[int, int]:
    """Return the candidate's index and the split-K factor that leave the least of the last wave idle.

    Fewer waves are preferred. Candidates are (tile_m, tile_n, tile_k, stages), each with its resident blocks per SM in
    `occupancies`. As in the original, their order matters, the arithmetic is float32, and `experts` has no effect.
    Raises ValueError if the lists differ in length or no candidate is valid.
    """
    if len(candidates) != len(occupancies):
        raise InputError(f"there are {len(candidates)} candidates but {len(occupancies)} occupancies")
    if min(m, n, sm_count) < 1 or any(len(c) != 4 or min(c) < 1 for c in candidates):
        raise InputError("m, n and sm_count must be positive, and each candidate four positive numbers")
    limit = 1 if n >= 256 * sm_count else split_k_limit
    best: tuple[int, int] | None = None
    best_idle, best_waves, best_tile_m, best_stages = float32(1), (1 << 31) - 1, 0, -1
    for index, ((tile_m, tile_n, _, stages), occupancy) in enumerate(zip(candidates, occupancies, strict=True)):
        if occupancy <= 0 or (best and m < best_tile_m < tile_m):
            continue
        tiles, slots = cdiv(m, tile_m) * cdiv(n, tile_n), occupancy * sm_count
        for split in range(1, limit + 1):
            if (weight_only and k % (split * WEIGHT_ONLY_K)) or (split > 1 and 4 * tiles > workspace_bytes):
                continue
            waves = cdiv(tiles * split, slots)
            idle = float32(waves) - float32(tiles * split) / float32(slots)
            fewer_waves = waves < best_waves and idle < best_idle + SLACK
            preferred = stages > best_stages or tile_m > best_tile_m or (best is not None and split < best[1])
            if idle < best_idle or fewer_waves or (idle == best_idle and preferred):
                best, best_idle, best_waves, best_tile_m, best_stages = (index, split), idle, waves, tile_m, stages
    if best is None:
        raise InputError("no candidate is valid for this problem")
    return best
