"""These tests check the choice by `cost`, on a target that has no table."""

from dataclasses import replace

import pytest
from support import H100, entry, small_transpose
from support.fitting import BY_COST

from kernelctl.runtime.kernel_store import JitStore
from kernelctl.spec.fitted.cost_model import MAX_CONFIGS
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Case
from kernelctl.spec.tables.rejection import Rejection
from kernelctl.spec.tables.table import Table
from kernelctl.spec.target import find_target

A100 = find_target("sm80").card


def choose(lookup, manifest, problem, gpu=A100):
    return next(lookup.selections(Case.nominal(manifest, entry(manifest, problem).problem, gpu), gpu, None))


@pytest.fixture
def kernel():
    return load_manifest(small_transpose(**BY_COST))


def test_a_kernel_with_a_cost_gets_the_cheapest_config_of_those_that_preload_holds(kernel):
    lookup = JitStore(kernel, []).lookup
    found = [choose(lookup, kernel, {"m": m, "n": m}) for m in (50, 500, 9000)]
    assert [(each.source, each.candidate.config["TILE"]) for each in found] == [("estimate", t) for t in (16, 32, 64)]
    assert {each.candidate for each in found} <= set(lookup.configs({}, A100))
    assert found[0].predicted_us == pytest.approx(16 + 50 * 50 / 16**2 / 20, rel=0.01)


def test_the_verified_fallback_serves_what_a_table_of_the_target_does_not(kernel):
    lookup = JitStore(kernel, [Table(kernel.name, H100, (entry(kernel, {"m": 50, "n": 50}),), "")]).lookup
    assert choose(lookup, kernel, {"m": 9000, "n": 9000}, replace(H100, name="h20", sms=78)).source == "default"
    assert choose(lookup, kernel, {"m": 9000, "n": 9000}).source == "estimate"


def test_a_variant_that_was_wrong_on_another_target_is_not_ranked(kernel):
    wrong = Rejection({"m": 3, "n": 3}, entry(kernel, {"m": 3, "n": 3}, TILE=64).candidate, "wrong_value")
    lookup = JitStore(kernel, [replace(Table(kernel.name, H100, (), ""), rejected=(wrong,))]).lookup
    assert choose(lookup, kernel, {"m": 9000, "n": 9000}).source == "default"


@pytest.mark.parametrize("name", ["gemm", "gemm_quant"])
@pytest.mark.parametrize("target", ["sm80", "sm89", "sm90"])
def test_the_built_in_gemms_fit_their_tile_to_m(name, target):
    manifest, gpu = load_manifest(name), find_target(target).card
    lookup = JitStore(manifest, []).lookup
    small, large = (choose(lookup, manifest, {"m": m, "n": 4096, "k": 4096}, gpu).candidate for m in (2, 4096))
    assert small.config["TILE_M"] <= 16 < 64 <= large.config["TILE_M"]
    choices = manifest.choices_of(entry(manifest, dict.fromkeys("mnk", 8)).problem)
    assert len(set(lookup.configs(choices, gpu)) - set(lookup.defaults.configs(choices, gpu))) <= MAX_CONFIGS + len(
        manifest.variants
    )
