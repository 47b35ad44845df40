"""These tests cover the tiles that reach past a matrix's last row, of which only the real rows are loaded."""

import numpy as np
import pytest
from support import to_device, to_host
from support.gpu_checks import check_config

from kernelctl import ops
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.manifest.specialize import for_text

pytestmark = pytest.mark.gpu

GEMM, GEMM_QUANT = (load_manifest(name) for name in ("gemm", "gemm_quant"))
SQUARE = {"TILE_M": 128, "TILE_N": 128, "STAGES": 4}


@pytest.mark.parametrize(("text", "config"), [
    (None, SQUARE | {"CLUSTER_M": 1, "CLUSTER_N": 1}),
    (None, SQUARE | {"CLUSTER_M": 2, "CLUSTER_N": 2}),
    (None, SQUARE | {"CLUSTER_M": 2, "CLUSTER_N": 1, "PINGPONG": 1}),
    (None, SQUARE | {"variant": "wgmma_stream_k", "CLUSTER_M": 1, "CLUSTER_N": 2}),
    (None, SQUARE | {"variant": "wgmma_swapped", "TILE_M": 144, "CLUSTER_M": 2, "CLUSTER_N": 2}),
    ("gated_silu", SQUARE | {"TILE_N": 208, "CLUSTER_M": 2, "CLUSTER_N": 2}),
], ids=str)  # fmt: skip
def test_a_slice_may_be_whole_partial_or_empty(text, config):
    # Each size ends in a tile's first slice, on its end or in the second, and in either tile of a cluster.
    sizes = [(1, 16), (64, 272), (65, 320), (128, 336), (129, 384), (200, 400), (321, 496), (512, 512)]
    problems = [{"batch": 2, "m": m, "n": n, "k": 592} for m, n in sizes]
    check_config(for_text(GEMM, text) if text else GEMM, config, problems, [None, 4])


@pytest.mark.parametrize("config", [
    {"TILE_M": 48, "TILE_N": 64, "TEAMS": 2},
    {"TILE_M": 80},
    {"variant": "wgmma_staged", "TILE_M": 112},
    {"variant": "wgmma_stream_k", "TILE_M": 160, "TILE_N": 128},
], ids=str)  # fmt: skip
def test_quantised_weights_meet_only_the_real_rows_of_x(config):
    rows = config["TILE_M"]
    problems = [{"m": m, "n": 264, "k": 1024, "permuted": m % 2} for m in (1, rows - 2, rows, rows + 1, 3 * rows - 1)]
    check_config(GEMM_QUANT, config, problems, [None] if "TEAMS" in config else [None, 4])


def test_nans_that_an_earlier_call_left_in_shared_memory_reach_no_output():
    nans = to_device(np.full((2048, 2048), np.nan), "bf16")
    for m, n in [(49, 4104), (130, 1000), (1791, 1416)]:
        a, b = to_device(np.ones((m, 256)), "bf16"), to_device(np.ones((n, 256)), "bf16")
        ops.gemm(nans, nans)
        assert np.all(to_host(ops.gemm(a, b)) == 256)
