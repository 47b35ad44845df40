"""These tests cover choosing a config without a GPU, by the wave rule and by the manifests' cost models."""

import json

import pytest
from support import TESTS, sizes, small_transpose

from kernelctl import pick_by_waves

TILES = [(32, 128, 64, 2), (64, 128, 64, 2), (128, 128, 64, 2)]
EXAMPLE = {"m": 64, "n": 4096, "k": 4096, "experts": 1, "split_k_limit": 2, "workspace_bytes": 1 << 20, "sm_count": 132}


def test_the_wave_rule_on_a_worked_example():
    assert pick_by_waves(TILES, [4, 3, 2], **EXAMPLE, weight_only=False) == (2, 2)
    assert pick_by_waves(TILES, [4, 3, 2], **EXAMPLE | {"workspace_bytes": 0}, weight_only=False) == (2, 1)
    for occupancies, message in (([4, 3], "3 candidates but 2"), ([0, 0, 0], "no candidate is valid")):
        with pytest.raises(ValueError, match=message):
            pick_by_waves(TILES, occupancies, **EXAMPLE, weight_only=False)


def test_the_wave_rule_on_the_originals_vectors():
    data = json.loads((TESTS / "tuner/wave_vectors.json").read_text())
    for vector in data["vectors"]:
        lists = (data["candidate_lists"][vector["candidates"]], vector["occupancies"])
        values = {key: vector[key] for key in [*EXAMPLE, "weight_only"]}
        if "error" in vector["expected"]:
            with pytest.raises(ValueError, match="candidate"):
                pick_by_waves(*lists, **values)
        else:
            assert pick_by_waves(*lists, **values) == (vector["expected"]["index"], vector["expected"]["split_k"])


def estimated(cli, *args):
    return cli("tune", *args, "--timing", "model", "--target", "sm90", "--tables", "tables", "--json").json["rows"]


def test_the_basic_estimate_fills_the_gpu_and_a_cost_model_overrides_it(cli):
    assert estimated(cli, small_transpose(), *sizes(m=256, n=256))[0]["config"]["TILE"] == 16
    modelled = small_transpose(cost="blocks / occupancy + PAD / bandwidth + 1 / tensor_rate")
    assert estimated(cli, modelled, *sizes(m=256, n=256))[0]["config"] == {"TILE": 32, "ROWS": 8, "PAD": 0}


@pytest.mark.parametrize(
    "problem", [["gemm"], ["gemm_fp8"], ["gemm_grouped", *sizes(groups=4, layout="masked")]], ids=lambda words: words[0]
)
def test_the_gemms_cost_models_evaluate_and_favour_wgmma(cli, problem):
    [row] = estimated(cli, *problem, *sizes(m=4096, n=4096, k=4096), "--fast")
    assert (row["status"], row["variant"]) == ("estimated", "wgmma")
