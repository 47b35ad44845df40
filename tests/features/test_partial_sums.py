"""These tests cover an output whose size depends on a param."""

import numpy as np
import pytest
from support import FEATURES, copy_kernel, to_device, to_host
from support.runners import compile_on

import kernelctl
from kernelctl.measure.local_runner import LocalRunner
from kernelctl.measure.runner_pool import RunnerPool
from kernelctl.spec.manifest.reader import load_manifest

BLOCK_SUMS = FEATURES / "block_sums"


def test_callers_get_the_largest_size_with_zeros_after_the_configs_rows(any_driver):
    block_sums, x = kernelctl.load(BLOCK_SUMS), to_device(np.ones(300))
    assert to_host(block_sums(x=x)).tolist() == [256, 44, 0, 0, 0]
    assert to_host(block_sums(x=x, sums=to_device(np.full(5, np.nan)))).tolist() == [256, 44, 0, 0, 0]
    with pytest.raises(kernelctl.InputError, match=r"sums must have shape \[the largest cdiv\(n, BLOCK\)\] = \[5\]"):
        block_sums(x=x, sums=to_device(np.zeros(2)))


def test_the_total_is_checked_against_either_kind_of_reference(any_driver):
    trusting = copy_kernel(BLOCK_SUMS, top={"reference": {"trust": {"BLOCK": 256}}})
    with RunnerPool([LocalRunner()], print) as runners:
        for manifest in map(load_manifest, (BLOCK_SUMS, trusting)):
            configs = [{"BLOCK": 256}, {"BLOCK": 64}, {"BLOCK": 256, "SKIPS_LAST": 1}]
            built = [compile_on(runners, manifest, {"n": 1000}, **config) for config in configs]
            wide, narrow, skipping = runners.check(built[0][0], [config for _, config in built])
            assert (wide, narrow) == (None, None)
            assert "sums.sum(0) is nan" in skipping.detail


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ("out f32[2, tiles]", "only the first extent can depend on a param"),
        ("inout f32[tiles]", "is for partial sums"),
        ({"type": "out f32[tiles]", "strides": "any"}, "is for partial sums"),
        ("out f32[min(tiles, sms)]", "unknown name 'sms'"),
    ],
)
def test_other_uses_of_a_param_in_a_shape_are_explained(tensor, message):
    with pytest.raises(kernelctl.InputError, match=message):
        load_manifest(copy_kernel(BLOCK_SUMS, top={"tensors": {"x": "in f32[n]", "sums": tensor}}))


def test_every_variant_needs_the_param():
    variant = load_manifest(BLOCK_SUMS).document["variants"]["only"]
    with pytest.raises(kernelctl.InputError, match="depends on BLOCK, which the variant other does not have"):
        load_manifest(copy_kernel(BLOCK_SUMS, top={"variants": {"only": variant, "other": variant | {"params": {}}}}))
