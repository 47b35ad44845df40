"""These tests cover what a runner verifies without timing: outputs, and the bits of rows across batch sizes."""

import re

import numpy as np
import pytest
from support import PLANTED, ROOT, ROW_SUMS, copy_kernel, entry
from support.runners import compile_on

from kernelctl.measure.local_runner import LocalRunner
from kernelctl.measure.runner_pool import RunnerPool
from kernelctl.measure.worker.harness import Harness
from kernelctl.measure.worker.reference import ReferenceOutputs
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Case


@pytest.fixture
def runners(any_driver):
    with RunnerPool([LocalRunner(deadline=3)], print) as pool:
        yield pool


def test_check_gives_each_configs_fault_and_outlives_a_crash_and_a_hang(runners):
    manifest = load_manifest(PLANTED)
    causes = {"after": "write_after", "trap": "crash", "wrong": "wrong_value", "spin": "timeout", "none": None}
    cases, configs = zip(*(compile_on(runners, manifest, {"n": 5000}, FAULT=fault) for fault in causes), strict=True)
    with runners.reserving(cases[0]):
        assert [fault and fault.cause for fault in runners.check(cases[0], configs)] == [*causes.values()]
        assert runners.screen(cases[0], configs[-1], 0).us > 0
        assert runners.check(cases[1], configs[-1:]) == [None]  # on the one GPU, though another case is attended


@pytest.mark.parametrize("fill", ["range(-1, 1)", "permutation"])
def test_rows_are_compared_bit_for_bit_even_if_the_manifests_inputs_are_whole_numbers(runners, fill):
    tensors = load_manifest(ROW_SUMS).document["tensors"]
    tensors |= {"x": tensors["x"] | {"fill": fill}, "weights": {"type": "in f32[n]", "fill": "permutation"}}
    manifest = load_manifest(copy_kernel(ROW_SUMS, top={"tensors": tensors}))
    larger = compile_on(runners, manifest, {"m": 100, "biased": 1}, SPLITS=4)
    alike, unlike = (compile_on(runners, manifest, {"m": 7, "biased": 1}, SPLITS=splits) for splits in (4, 2))
    assert runners.compare_rows(*larger, *alike) is None
    fault = runners.compare_rows(*larger, *unlike)
    assert fault.cause == "not_batch_invariant"
    assert re.match(r"(1 of 7 elements has|[2-7] of 7 elements have) other bits than for row_sums m=7", fault.detail)


def test_a_bf16_gemm_that_adds_in_one_order_passes(runners):
    manifest = load_manifest(ROOT / "kernels/gemm")
    larger, smaller = (compile_on(runners, manifest, {"m": m, "n": 256, "k": 256}, variant="mma") for m in (96, 32))
    assert runners.compare_rows(*larger, *smaller) is None


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_split_k_shows_in_a_bf16_gemm_though_rounding_hides_it_in_most_elements(layout):
    manifest, problem = load_manifest(ROOT / "kernels/gemm"), {"n": 256, "k": 2048, "layout": layout}
    with LocalRunner() as runner:
        larger = compile_on(runner, manifest, problem | {"m": 512}, variant="mma")
        alike, unlike = (compile_on(runner, manifest, problem | {"m": 8}, variant="mma", SPLIT_K=n) for n in (1, 2))
        assert runner.compare_rows(*larger, *alike) is None
        assert runner.compare_rows(*larger, *unlike).cause == "not_batch_invariant"


@pytest.mark.parametrize(("values", "scale"), [
    ([3, -1e9, -3, -65504], 3),
    ([0, -1e9, 0, -1e9], 1e9 / 2**0.5),  # there is nothing else to go by
    ([1000, 9000, -9000, 1000], 41e6**0.5),  # these are only large
    ([3, np.inf, np.nan, -3], 3),
])  # fmt: skip
def test_the_scale_of_any_references_output_leaves_out_masked_values(any_driver, values, scale):
    manifest = load_manifest(copy_kernel(ROW_SUMS, top={"tolerance": {"relative": 0, "of_scale": 1}}))
    harness = Harness()
    case = Case.nominal(manifest, entry(manifest, {"m": 4000}).problem, harness.card.gpu)
    reference = ReferenceOutputs(harness, case)
    reference.compute({}, {"sums": np.tile(values, 1000)})
    assert reference.outputs["sums"].of_scale == pytest.approx(scale)
