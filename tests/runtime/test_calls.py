"""Calling kernels from Python."""

import gc
import inspect
import re
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support import H100, ROOT, ROW_SUMS, TRANSPOSE, edit, entry, small_transpose, to_device, to_host, write_table
from support.views import DLPack, Interface

import kernelctl
from kernelctl import ops
from kernelctl.device import host_arrays
from kernelctl.device.context import context_for, current_id
from kernelctl.device.streams import Graph, new_stream
from kernelctl.runtime.array import DeviceArray
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.manifest.reader import load_manifest

X = np.arange(12.0).reshape(3, 4)


def sums_operands():
    return {"x": to_device(X), "weights": to_device([1, 1, 1, 2]), "sums": to_device(np.zeros(3))}


def workspace_of(launch):
    return int.from_bytes(launch.args[-2], "little")


def test_importing_loads_nothing_heavy_and_does_not_touch_cuda():
    program = "import sys, kernelctl; kernelctl.ops.gemm; kernelctl.load('gemm'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {name.partition(".")[0] for name in loaded} & {"click", "rich", "torch", "cuda"}


def test_the_public_names_are_those_that_the_docs_give():
    """Once released, a name stays for good."""

    def public(owner):
        return {name for name, value in vars(owner).items() if name[0] != "_" and not inspect.ismodule(value)}

    assert public(ops) == set(ops.__all__)
    assert public(kernelctl.Kernel) == {"explain", "preload", "register_custom_op", "workspace_size"}
    assert public(DeviceArray) == {"dtype", "shape"}
    page = (ROOT / "docs/python.md").read_text()
    for name in [*kernelctl.__all__, *ops.__all__, *public(kernelctl.Kernel), *public(DeviceArray)]:
        assert re.search(rf"`(kernelctl\.)?{name}[`(]", page), name


@pytest.mark.parametrize("wrap", [Interface, DLPack, lambda array: Interface(array, strides=None, stream=None)])
def test_either_protocol_will_do_and_a_missing_output_is_allocated(any_driver, wrap):
    assert np.array_equal(to_host(kernelctl.load(TRANSPOSE)(x=wrap(to_device(X)))), X.T)


def test_scalars_optional_tensors_and_strides(any_driver):
    row_sums, operands = kernelctl.load(ROW_SUMS), sums_operands()
    assert to_host(row_sums(**operands)).tolist() == [9, 29, 49]
    assert to_host(row_sums(**operands, alpha=2)).tolist() == [18, 58, 98]
    padded = operands | {"x": to_device(X, strides=(7, 1)), "bias": to_device([1, 2, 3])}
    assert to_host(row_sums(**padded, biased=1)).tolist() == [10, 31, 52]


def test_a_scalar_keeps_the_sign_of_zero_and_must_be_a_number(fake):
    row_sums, operands = kernelctl.load(ROW_SUMS), sums_operands()
    for alpha in (0.0, -0.0):
        row_sums(**operands, alpha=alpha)
        assert fake.launches[-1].args[5] == np.float32(alpha).tobytes()
    with pytest.raises(kernelctl.InputError, match="alpha must be a number, not 'half'"):
        row_sums(**operands, alpha="half")


def test_a_callers_workspace_may_hold_anything(any_driver):
    row_sums = kernelctl.load(ROW_SUMS)
    size = row_sums.workspace_size(m=3, n=4)
    assert to_host(row_sums(**sums_operands(), workspace=to_device(np.full(size, 255), "u8"))).tolist() == [9, 29, 49]
    with pytest.raises(kernelctl.InputError, match=f"at least {size} bytes"):
        row_sums(**sums_operands(), workspace=to_device(np.zeros(size - 1), "u8"))


def test_a_first_call_can_be_captured(any_driver):
    operands = sums_operands() | {"weights": DLPack(to_device([1, 1, 1, 2]))}
    with context_for().entered():
        stream = new_stream()
        graph = Graph(stream, lambda: kernelctl.load(ROW_SUMS)(**operands, stream=stream))
        assert not to_host(operands["sums"]).any()
        for _ in range(2):
            graph.launch(stream)
            assert to_host(operands["sums"]).tolist() == [9, 29, 49]


def test_each_stream_and_each_graph_has_its_own_workspace_and_none_in_use_is_freed(fake):
    row_sums, operands, used = kernelctl.load(ROW_SUMS), sums_operands(), []

    def call(stream):
        row_sums(**operands, stream=stream)
        used.append(workspace_of(fake.launches[-1]))

    with context_for().entered():
        for stream in (5, 5, 6):
            call(stream)
        for _ in range(2):
            Graph(5, lambda: call(5))
        row_sums(
            x=to_device(np.ones((50_000, 4))), weights=operands["weights"], sums=to_device(np.ones(50_000)), stream=5
        )
    assert used[0] == used[1]
    assert len({*used, workspace_of(fake.launches[-1])}) == 5
    assert set(used) <= fake.allocations.keys()


def test_a_warm_call_only_launches(fake):
    a, b, d = (Interface(to_device(np.ones((8, 8)), "f16"), stream=None) for _ in range(3))
    with context_for().entered():
        ops.gemm(a, b, out=d)
        fake.calls.clear()
        ops.gemm(a, b, out=d)
        assert set(fake.calls) - {"cuInit", "cuDriverGetVersion", "cuPointerGetAttribute", "cuCtxGetCurrent"} == {
            "cuCtxGetId",
            "cuLaunchKernelEx",
        }
    assert fake.launches[-1].pdl


def test_dependent_launch_can_be_turned_off(fake, monkeypatch):
    monkeypatch.setenv("KERNELCTL_PDL", "0")
    ops.gemm(*(to_device(np.ones((8, 8)), "bf16") for _ in range(2)))
    assert not fake.launches[-1].pdl


def test_the_current_context_is_followed_and_a_thread_with_none_fails_to_read_its_id_at_most_once(fake):
    for _ in range(2):
        for device in (0, 1):
            with context_for(device).entered():
                assert current_id() == current_id() == context_for(device).id
        fake.stack.clear()
        fake.calls.clear()
        assert [current_id() for _ in range(3)] == [None] * 3
        assert fake.calls.count("cuCtxGetId") <= 1


def test_the_launch_is_on_the_tensors_device_and_stream_and_the_context_is_put_back(fake):
    transpose = kernelctl.load(TRANSPOSE)
    with context_for(0).entered():
        for device in (1, 0):
            transpose(x=Interface(to_device(X, device=device), stream=77))
            assert (fake.launches[-1].context, fake.launches[-1].stream) == (fake.primaries[device], 77)
            assert fake.stack == [fake.primaries[0]]
        with pytest.raises(kernelctl.InputError, match="different GPUs: x on 0, y on 1"):
            transpose(x=to_device(X), y=to_device(X.T, device=1))
    fake.stack.append(4242)  # a context that the caller made
    transpose(x=to_device(X), y=Interface(to_device(X.T), stream=9))
    assert fake.launches[-1].context == 4242
    assert "cuStreamWaitEvent" in fake.calls


def test_threads_share_one_kernel(any_driver):
    row_sums = kernelctl.load(ROW_SUMS)

    def work(rows):
        operands = {"x": to_device(np.full((rows, 4), rows)), "weights": to_device(np.ones(4))}
        return all(to_host(row_sums(**operands)).tolist() == [4 * rows] * rows for _ in range(10))

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(work, range(1, 19)))


def test_after_preload_no_call_compiles_or_loads(fake, monkeypatch):
    manifest = load_manifest(small_transpose(require=["n % TILE == 0"]))
    write_table(manifest, [entry(manifest, {"m": 64, "n": 64}, PAD=0)])
    transpose = kernelctl.load("kernel", tables="tables")
    transpose.preload()
    fake.calls.clear()
    monkeypatch.setattr("kernelctl.compiler.request.RequestBuilder.build", None)
    for shape in ((64, 64), (1, 32), (1, 48)):
        transpose(x=to_device(np.ones(shape)))
    assert len({launch.module.image for launch in fake.launches}) == 3
    assert "cuModuleLoadData" not in fake.calls


def test_the_cap_on_sms_limits_a_persistent_grid(fake):
    a = to_device(np.ones((2048, 8)), "bf16")
    ops.gemm(a, a, sms=12)
    assert fake.launches[-1].grid == (12, 1, 1)


def test_empty_outputs_launch_nothing(fake):
    assert ops.gemm(to_device(np.ones((0, 8)), "bf16"), to_device(np.ones((16, 8)), "bf16")).shape == (0, 16)
    assert not fake.launches


def test_a_borrowed_table_warns_once(fake):
    manifest = load_manifest(TRANSPOSE)
    write_table(manifest, [entry(manifest, {"m": 3, "n": 4}, gpu=replace(H100, name="h200-132sm"))])
    transpose = kernelctl.load(TRANSPOSE, tables="tables")
    with warnings.catch_warnings(record=True, action="always") as caught:
        transpose(x=to_device(X))
        transpose(x=to_device(np.ones((4, 4))))
    assert [f"on h200-132sm, not on {H100.name}" in str(each.message) for each in caught] == [True]


def test_a_config_that_no_longer_builds_is_passed_over_with_a_warning(fake):
    manifest = load_manifest(small_transpose())
    write_table(manifest, [entry(manifest, {"m": 3, "n": 4}, TILE=16)])
    edit("kernel/transpose.cu", "// Each block", 'static_assert(TILE > 16, "too small");\n//')
    with pytest.warns(RuntimeWarning, match="passing over tiled TILE=16.*too small"):
        assert np.array_equal(to_host(kernelctl.load("kernel", tables="tables")(x=to_device(X))), X.T)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"x": to_device(X, "f16")}, "x must be f32, not f16"),
        (lambda: {"x": to_device(X[0])}, r"x must have shape \[m, n\], not \[4\]"),
        (lambda: {"x": to_device(X), "y": to_device(X)}, r"y must have shape \[n, m\] = \[4, 3\], not \[3, 4\]"),
        (lambda: {"x": to_device(X, strides=(1, 3))}, r"x must be contiguous, but has strides \[1, 3\]"),
        (lambda: {"x": Interface(x := to_device(X), data=(x._address + 2, False))}, "aligned to 4 bytes"),
        (lambda: {"y": to_device(X)}, "x is missing"),
        (lambda: {"x": to_device(X), "yy": 1}, "unknown argument 'yy'; did you mean 'y'"),
        (lambda: {"x": X}, "x is not on a GPU"),
        (lambda: {"x": [1]}, "expected a GPU tensor"),
        (lambda: {"x": to_device(X), "sms": 0}, "sms must be at least 1"),
        (lambda: {"x": to_device(X), "stream": "main"}, "expected a CUDA stream"),
    ],
)
def test_a_bad_call_is_refused_before_any_launch(fake, arguments, message):
    with pytest.raises(ValueError, match=message):
        kernelctl.load(TRANSPOSE)(**arguments())
    assert not fake.launches


def test_a_driver_error_names_the_call_the_code_the_kernel_and_the_config(fake):
    fake.settings.fail = ["cuLaunchKernelEx", "LAUNCH_OUT_OF_RESOURCES"]
    with pytest.raises(kernelctl.DriverError) as raised:
        kernelctl.load(TRANSPOSE)(x=to_device(X))
    assert str(raised.value) == (
        "cuLaunchKernelEx failed with CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES "
        "(transpose m=3 n=4, tiled TILE=32 ROWS=8 PAD=1)"
    )


def test_an_allocated_output_lives_as_long_as_a_dlpack_capsule_of_it(fake):
    array = DeviceArray(context_for(), to_device(X)._layout, 0)
    address, capsule = array._address, array.__dlpack__()
    del array
    gc.collect()
    assert address in fake.allocations
    del capsule
    assert address not in fake.allocations


@pytest.mark.parametrize("name", ["bf16", "e4m3", "e5m2"])
def test_narrow_floats_round_trip_and_round_to_nearest_even(name):
    dtype = DTYPES[name]
    codes = np.arange(256**dtype.size // 2).astype(dtype.storage)
    codes = codes[np.isfinite(host_arrays.decode(codes, dtype))]
    values = host_arrays.decode(codes, dtype).astype("f8")
    assert np.array_equal(host_arrays.decode(host_arrays.encode(-values, dtype), dtype), -values)
    assert np.array_equal(host_arrays.encode((values[:-1] + values[1:]) / 2, dtype), codes[:-1] + codes[:-1] % 2)
    assert np.array_equal(host_arrays.encode(0.4 * values[:-1] + 0.6 * values[1:], dtype), codes[1:])
    assert values[-1] == {"e4m3": 448, "e5m2": 57344}.get(name, values[-1])
