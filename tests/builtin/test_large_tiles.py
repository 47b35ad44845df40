"""These tests cover what only the Hopper GEMMs' large tiles do, and random configs seldom reach."""

import pytest
from support.gpu_checks import check_config

from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.manifest.specialize import for_text

pytestmark = pytest.mark.gpu

GEMM, FP8, GROUPED = (load_manifest(name) for name in ("gemm", "gemm_fp8", "gemm_grouped"))
# From one step of K to a few laps of the ring.
SIZES = [{"m": 648, "n": 1192, "k": k} for k in (16, 144, 1680)]
# These leave a last wave that is sliced, in one round or two, or whole.
CAPS = [None, 4, 14, 22, 28]
WIDE = {"TILE_M": 128, "TILE_N": 256, "STAGES": 3, "CLUSTER_M": 2}
DENSE = WIDE | {"CLUSTER_N": 1}


@pytest.mark.parametrize(("choices", "changes"), [
    ({"layout": "contiguous", "groups": 3}, {}),
    ({"layout": "masked", "groups": 35, "m": 40}, {"CLUSTER_M": 1}),
    ({"layout": "masked", "groups": 2}, {"TILE_N": 192, "CLUSTER_M": 1}),
    ({"layout": "offsets", "groups": 3, "dtype": "bf16"}, {}),
    ({"layout": "contiguous", "groups": 2, "dtype": "bf16"}, {}),
], ids=str)  # fmt: skip
def test_a_sliced_last_wave_covers_its_tiles(choices, changes):
    check_config(GROUPED, WIDE | {"SLICED": 1} | changes, [sizes | choices for sizes in SIZES[::2]], CAPS)


@pytest.mark.parametrize(
    "changes", [{}, {"TILE_M": 256, "TILE_N": 112}, {"TILE_N": 160, "CLUSTER_M": 1, "SPLIT_K": 2}], ids=str
)
def test_rows_that_wait_for_the_next_tile_are_all_stored(changes):
    splits = "SPLIT_K" in changes
    check_config(GEMM, DENSE | changes, SIZES[splits:], [None] if splits else [None, 4])


@pytest.mark.parametrize(("text", "changes"), [
    (None, {"TILE_M": 256, "TILE_N": 160}),
    ("silu_mul_add", {"TILE_M": 256, "TILE_N": 144}),
    ("gated_silu", {"TILE_M": 256, "TILE_N": 160}),
    ("bias_gelu", {"variant": "wgmma_swapped", "TILE_M": 160}),
], ids=str)  # fmt: skip
def test_tiles_of_more_than_128_sums_a_thread_are_stored_at_once(text, changes):
    check_config(for_text(GEMM, text) if text else GEMM, DENSE | changes, SIZES, [None, 4])


@pytest.mark.parametrize(("base", "text", "config"), [
    (GEMM, None, {"TILE_M": 160, "TILE_N": 128, "CLUSTER_M": 2}),
    (GEMM, None, {"TILE_M": 112, "TILE_N": 256, "CLUSTER_N": 2}),
    (GEMM, None, {"TILE_M": 208, "TILE_N": 64, "CLUSTER_M": 2, "CLUSTER_N": 2}),
    (GEMM, None, {"TILE_M": 224, "TILE_N": 128, "SPLIT_K": 3}),
    (GEMM, "silu_mul_add", {"TILE_M": 144, "TILE_N": 128, "CLUSTER_N": 2}),
    (FP8, None, {"TILE_M": 112, "TILE_N": 128, "CLUSTER_M": 2}),
    (FP8, None, {"TILE_M": 80, "TILE_N": 256}),
    (FP8, None, {"TILE_M": 144, "TILE_N": 128, "SPLIT_K": 2}),
    (FP8, "silu_mul_add", {"TILE_M": 96, "TILE_N": 64, "CLUSTER_M": 2}),
], ids=lambda value: getattr(value, "name", str(value)))  # fmt: skip
def test_swapped_tiles_stack_along_m(base, text, config):
    manifest, splits = for_text(base, text) if text else base, "SPLIT_K" in config
    config = config | {"variant": "wgmma_swapped", "STAGES": 4}
    sizes = [size | {"m": 651} for size in SIZES[splits:]]
    check_config(manifest, config, sizes, [None] if splits else [None, 4])


@pytest.mark.parametrize(("base", "text", "changes"), [
    (GEMM, "silu_mul_add", {"TILE_N": 128, "PINGPONG": 1, "STAGES": 5}),
    (GEMM, "silu_mul_add", {"STAGES": 4}),  # no room to stage them
    (GEMM, "p: matrix[f16]; q: matrix[f32]; s: row; acc * p + q - s", {}),
    (GEMM, "acc * p + q * r - s", {"TILE_N": 112}),
    (FP8, "silu_mul_add", {}),
], ids=lambda value: getattr(value, "name", str(value)))  # fmt: skip
def test_staged_inputs_meet_their_own_sums(base, text, changes):
    check_config(for_text(base, text), DENSE | changes, SIZES, [None, 4])
