"""These tests cover the sizes that only the compiler knows: those of C++ types, and how many blocks are resident."""

import numpy as np
import pytest
from support import FEATURES, H100, copy_kernel, entry, to_device, to_host

import kernelctl
from kernelctl.compiler.request import RequestBuilder
from kernelctl.device.context import context_for
from kernelctl.device.driver import api, call
from kernelctl.device.streams import new_stream, synchronize
from kernelctl.runtime.entry_check import launchable
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.plan import IllegalConfig, make_plan

BLOCK_SUMS, CENTER = FEATURES / "block_sums", FEATURES / "center"
N = 1_000_003


def final(folder, n=N, **config):
    manifest = load_manifest(folder)
    chosen = entry(manifest, {"n": n}, **config)
    built = launchable(make_plan(chosen.case(manifest), chosen.candidate), RequestBuilder().build, H100)
    return built if isinstance(built, str) else built[0].steps[0]


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_shared_memory_has_the_size_that_the_compiler_gives_a_type(compiler):
    assert final(copy_kernel(BLOCK_SUMS, compiler=compiler), BLOCK=64).shared == 60000 + 4 * 64 + 16


@pytest.mark.parametrize(
    ("shared", "reason"),
    [
        ("4 * sizeof(Staging<{BLOCK}, float>) + sizeof('f16')", "244098 bytes of shared memory are outside the limit"),
        ("sizeof(Missing)", '"Missing" is undefined'),
    ],
)
def test_a_type_that_is_too_large_or_unknown_rejects_the_config(shared, reason):
    assert reason in final(copy_kernel(BLOCK_SUMS, shared=shared))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"shared": "sizeof(Tile<{BLOK}>)"}, "unknown compile-time value 'BLOK'"),
        ({"shared": "sizeof(int; int)"}, "is neither"),
        ({"shared": "sizeof(int"}, "was never closed"),
        ({"block": "resident_blocks"}, "only `grid`, `args` and `workspaces` can use resident_blocks"),
        ({"require": ["grid_blocks > 1"]}, "only `grid`, `args` and `workspaces` can use resident_blocks"),
        ({"pdl": True}, "cannot also have `pdl`"),
    ],
)
def test_a_misuse_is_explained(keys, message):
    with pytest.raises(kernelctl.InputError, match=message):
        load_manifest(copy_kernel(CENTER, **keys))


def test_a_cooperative_grid_that_is_not_resident_is_never_launched():
    unlimited = copy_kernel(CENTER, grid="cdiv(n, BLOCK)")
    assert final(unlimited, 660 * 256).grid == (660, 1, 1)  # its shared memory allows five blocks on an SM
    assert "661x1x1 blocks is over the 660 that fit at once" in final(unlimited, 660 * 256 + 1)
    with pytest.raises(IllegalConfig, match="over the 1056 that fit at once"):  # this needs no compiler
        final(unlimited)


def test_the_grid_follows_a_cap_and_a_green_context(fake):
    center, x = kernelctl.load(CENTER), to_device(np.ones(N))
    fake.green_streams[77] = 16
    for options in ({}, {"sms": 10}, {"stream": 77}):
        center(x=x, **options)
    assert [launch.grid[0] for launch in fake.launches] == [5 * 132, 5 * 10, 5 * 16]
    assert center.workspace_size(n=N) - center.workspace_size(n=N, sms=10) == 8 * 5 * (132 - 10)


@pytest.mark.parametrize("sms", [None, 8])
def test_a_cooperative_launch_runs_alone_and_in_a_graph(any_driver, sms):
    center, values = kernelctl.load(CENTER), np.arange(N) % 7.0
    x, direct, replayed = to_device(values), to_device(np.zeros(N)), to_device(np.zeros(N))
    with context_for().entered():
        stream = new_stream()
        center(x=x, y=direct, sms=sms, stream=stream)
        synchronize(stream)
        call("cuStreamBeginCapture", stream, api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        center(x=x, y=replayed, sms=sms, stream=stream)
        graph = call("cuGraphInstantiate", call("cuStreamEndCapture", stream), 0)
        assert not to_host(replayed).any()
        for _ in range(2):
            call("cuGraphLaunch", graph, stream)
    for y in (direct, replayed):
        np.testing.assert_allclose(to_host(y), values - values.mean(), atol=1e-6)
