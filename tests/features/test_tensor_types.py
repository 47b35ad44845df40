"""These tests cover bool and complex tensors."""

import numpy as np
import pytest
from support import FEATURES, to_device, to_host
from support.runners import compile_on
from support.views import DLPack, Interface

import kernelctl
from kernelctl.measure.local_runner import LocalRunner
from kernelctl.measure.runner_pool import RunnerPool
from kernelctl.spec.manifest.reader import load_manifest

SQUARES = FEATURES / "squares"
X, MASK = np.array([1 + 2j, -3j, -1 + 1j]), np.array([True, True, False])


@pytest.mark.parametrize(("dtype", "protocol"), [("c64", Interface), ("c128", DLPack)])
def test_a_call_takes_and_allocates_them(any_driver, dtype, protocol):
    x, mask = to_device(X, dtype), to_device(MASK, "bool")
    y, positive = kernelctl.load(SQUARES)(x=protocol(x), mask=protocol(mask))
    assert (y.dtype, positive.dtype) == (x.dtype, "bool")
    assert to_host(y).tolist() == [-3 + 4j, -9, -1 + 1j]
    assert to_host(positive).tolist() == [True, False, False]


@pytest.mark.gpu
def test_cupy_arrays_go_in_and_come_out():
    cupy = pytest.importorskip("cupy")
    y, positive = kernelctl.load(SQUARES)(x=cupy.asarray(X), mask=cupy.asarray(MASK))
    assert (y.get().tolist(), positive.get().tolist()) == ([-3 + 4j, -9, -1 + 1j], [True, False, False])


def test_verification_finds_one_wrong_part_and_one_unwritten_element(any_driver):
    manifest = load_manifest(SQUARES)
    with RunnerPool([LocalRunner()], print) as runners:
        for dtype in ("c64", "c128"):
            built = [compile_on(runners, manifest, {"n": 1001, "dtype": dtype}, FAULT=fault) for fault in range(4)]
            right, conjugated, no_bool, no_number = runners.check(built[0][0], [config for _, config in built])
            assert right is None
            assert conjugated.detail.startswith("1 of 1001 elements is wrong: y[1000]")
            assert no_bool.detail == "1 of 1001 elements was not written, the first at positive[1000]"
            assert no_number.detail == "1 of 1001 elements was not written, the first at y[1000]"
