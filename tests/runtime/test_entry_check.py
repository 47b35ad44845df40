"""These tests cover what makes an entry stale, besides a change to its cubin or its launch."""

from pathlib import Path

import pytest
from support import H100, ROW_SUMS, edit, simulated, small_transpose

from kernelctl.compiler.pool import CompilerPool
from kernelctl.runtime.entry_check import check_entries
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.tables.folders import find_tables
from kernelctl.spec.workload import resolve_tasks

TABLE = Path("tables", H100.name, "transpose.yaml")


def tune(kernel, *problem):
    [result] = simulated.tune(resolve_tasks([str(kernel)], problem), simulated.SimulatedRunner(lambda *_: 1), fast=True)
    return result.entry


def stale(kernel):
    manifest = load_manifest(kernel)
    with CompilerPool(1) as pool:
        [check] = check_entries(manifest, find_tables(manifest, [Path("tables")]), pool)
    return check.fault


@pytest.fixture
def twins():
    """Return a kernel whose source has a second kernel with the same arguments."""
    kernel = small_transpose()
    with (kernel / "transpose.cu").open("a") as source:
        source.write('extern "C" __global__ void zero(float* y, const float* x, int m, int n) { *y = 0; }\n')
    return kernel


def test_an_entry_is_stale_once_another_kernel_of_its_cubin_is_launched(twins):
    assert (tune(twins, "m=8", "n=8").symbols, stale(twins)) == (("_Z9transposePfPKfii",), None)
    edit(twins / "kernel.yaml", "entry: transpose", "entry: zero")
    assert stale(twins) == "it launches another kernel of its cubin"


def test_an_entry_that_could_be_for_either_of_two_kernels_is_stale(twins):
    tune(twins, "m=8", "n=8")
    edit(TABLE, "symbols: [_Z9transposePfPKfii], ", "")
    assert stale(twins) == "it does not say which kernel it launched"


def test_kernels_that_differ_in_their_arguments_need_no_symbols():
    assert (tune(ROW_SUMS, "m=8").symbols, stale(ROW_SUMS)) == ((), None)


def test_an_entry_that_was_timed_by_another_method_is_stale_until_it_is_tuned_again(cli):
    kernel = small_transpose()
    cli("tune", kernel, "-p", "m=8", "-p", "n=8", "--fast", "--tables", "tables")
    edit(TABLE, "method: cold-1", "method: cold-0")
    assert "timed by the method cold-0" in stale(kernel)
    cli("tune", kernel, "--stale", "--tables", "tables")
    assert stale(kernel) is None
