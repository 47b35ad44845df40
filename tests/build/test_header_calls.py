"""Calls from C++ refuse overlapping buffers, and are right from any thread, stream, graph or green context."""

import ctypes
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import ROW_SUMS, TESTS, entry, small_transpose, to_device, to_host, write_table
from support.cpp import compile_cpp, fake_libcuda

from kernelctl.build.bundled_kernel import compile_all, gather
from kernelctl.build.writer import write_bundle
from kernelctl.compiler.pool import CompilerPool
from kernelctl.device.context import context_for
from kernelctl.device.driver import api, call
from kernelctl.device.streams import PER_THREAD_STREAM, Graph, new_stream, synchronize
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.tables.folders import find_tables

X, Y, OTHER, WORKSPACE = (index << 40 for index in range(1, 5))
GREEN = 1000  # the fake's stream GREEN + N belongs to a green context of N SMs


class Library:
    """A `Library` calls C functions that take 64-bit integers, or tuples of them, and return text."""

    def __init__(self, path):
        self.functions = ctypes.CDLL(str(Path(path).absolute()))

    def __getattr__(self, name):
        function = self.functions[name]
        function.restype = ctypes.c_char_p

        def converted(arg):
            return (ctypes.c_int64 * len(arg))(*arg) if isinstance(arg, tuple) else ctypes.c_int64(arg)

        return lambda *args: function(*map(converted, args)).decode()


def build_library(target, on_fake_driver):
    """Compile row_sums, and a transpose whose grid shows the SMs and clusters that it was planned for."""
    tensors = {
        "x": {"type": "in f32[m, n]", "strides": "any, any"},
        "y": {"type": "out f32[n, m]", "strides": "any, any", "may_alias": ["x"]},
        "other": {"type": "in u8[m, n]", "strides": "any, any"},
    }
    transpose = load_manifest(small_transpose(top={"tensors": tensors}, grid="sms, max(resident_clusters(2), 1)"))
    tiles = {None: 32, 16: 16}
    write_table(
        transpose, [entry(transpose, {"m": 64, "n": 64}, evidence={"sms": k}, TILE=v) for k, v in tiles.items()]
    )
    kernels = [
        gather(each, find_tables(each, [Path("tables")]) if target == "sm90" else [], [target], [], False)
        for each in (transpose, load_manifest(ROW_SUMS))
    ]
    with CompilerPool(1) as pool:
        compile_all(kernels, pool)
    write_bundle(Path("bundle"), kernels, "kernelctl", False)
    driver = ["-Wl,-Bsymbolic", *fake_libcuda()] if on_fake_driver else []
    compile_cpp("-shared", "-fPIC", "-pthread", TESTS / "build/c_wrappers.cpp", *driver, "-o", "calls.so")
    return Path("calls.so").absolute()


@pytest.fixture(scope="module")
def built():
    return []


@pytest.fixture
def cpp(built):
    """Return the header on the fake driver, with no state from other tests."""
    built[:] = built or [build_library("sm90", on_fake_driver=True)]
    return Library(shutil.copy(built[0], "fresh.so"))


def commands(cpp):
    """Return the fake's log of all threads' commands, each as a list of words."""
    return [line.split() for line in cpp.fake_take_log().splitlines()]


def symbol_written(cpp, stream):
    """Call row_sums, and return the address that its weights were copied to."""
    assert cpp.row_sums(8, X, OTHER, Y, WORKSPACE + (stream << 20), stream) == "ok"
    log = {words[0]: words[1:] for words in reversed(commands(cpp))}
    assert log["copy"][0] == log["launch"][0], "the first launch reads the symbol that was written"
    return log["copy"][0]


def test_overlap_is_refused_exactly_when_a_byte_is_shared(cpp):
    rng, outcomes = random.Random(0), []

    def view(size):
        return X + size * rng.randrange(240 // size), *(rng.choice([0, 1, 2, 3, 5, 8, 12, 24, 37]) for _ in range(2))

    def every_byte(view, size, rows, columns):
        starts = (view[0] + size * (i * view[1] + j * view[2]) for i in range(rows) for j in range(columns))
        return [start + byte for start in starts for byte in range(size)]

    for _ in range(4000):
        m, n, x, y, other = rng.randint(1, 4), rng.randint(1, 4), view(4), view(4), view(1)
        x = y if rng.random() < 0.2 else x
        written = every_byte(y, 4, n, m)
        same_view = m == n and (x == y or (m == 1 and x[0] == y[0]))
        if len(set(written)) < len(written):
            expected = "transpose: y is null or misaligned, or has an impossible shape or stride"
        elif not same_view and set(written) & set(every_byte(x, 4, m, n)):
            expected = "the output y overlaps x, which is allowed only if both have the same address"
        elif set(written) & set(every_byte(other, 1, m, n)):
            expected = "the output y overlaps other, and the manifest's `may_alias` does not allow that"
        else:
            expected = "ok"
        assert cpp.transpose(m, n, x, y, other, 7, 0).startswith(expected), (m, n, x, y, other)
        assert len(commands(cpp)) == (expected == "ok")
        outcomes.append(expected)
    assert len(set(outcomes)) == 4 and min(map(outcomes.count, set(outcomes))) > 200


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ((X, 3 << 20, 1), (X + (4 << 20), 3 << 20, 1)),  # column slices
        ((X, 1 << 21, 2), (X + 4, 1 << 21, 2)),  # even and odd columns
        ((X, 1 << 21, 2), (X + 4, 1 << 22, 4)),
        ((X, 1, 1 << 21), (X + (4 << 20), 1 << 21, 1)),  # a transposed half beside the other half
    ],
)
def test_large_interleaved_views_are_accepted(cpp, x, y):
    assert cpp.transpose(1 << 20, 1 << 20, x, y, (1 << 50, 0, 0), 7, 0) == "ok"


def test_a_workspace_inside_a_tensor_is_refused(cpp):
    assert cpp.row_sums(8, X, OTHER, Y, X + 1024, 7) == "the workspace overlaps x"
    assert commands(cpp) == []


def test_each_stream_and_graph_has_its_own_constants_and_a_destroyed_graphs_are_used_again(cpp):
    assert cpp.preload() == "ok"
    loads = cpp.fake_count_loads()
    first = symbol_written(cpp, 7)
    assert cpp.fake_count_loads() == loads
    symbols = [first, symbol_written(cpp, 8)]
    for graph in (1, 2):
        cpp.fake_capture_into(graph)
        symbols.append(symbol_written(cpp, 7))
        assert symbol_written(cpp, 7) == symbols[-1]
    assert len(set(symbols)) == 4
    loads = cpp.fake_count_loads()
    for graph in range(3, 40):
        cpp.fake_destroy_graph(graph - 1)
        cpp.fake_capture_into(graph)
        assert symbol_written(cpp, 7) == symbols[-1]
    cpp.fake_capture_into(0)
    assert (symbol_written(cpp, 7), cpp.fake_count_loads()) == (first, loads)


@pytest.mark.parametrize("stream", [7, PER_THREAD_STREAM])
def test_threads_that_share_a_stream_handle_and_a_workspace_take_turns(cpp, stream):
    cpp.fake_pause_after_commands()
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda _: cpp.row_sums(8, X, OTHER, Y, WORKSPACE, stream), range(60))) == {"ok"}
    log, one_call = commands(cpp), ["set", "set", "copy", "launch", "launch"]
    if stream == PER_THREAD_STREAM:  # these are different streams, so events order the constants and the workspace
        one_call = ["wait", "wait", *one_call, "record", "record"]
        waited, recorded = ({words[1] for words in log if words[0] == kind} for kind in ("wait", "record"))
        assert waited == recorded and len(waited) == 2
    assert [words[0] for words in log] == one_call * 60


def test_a_green_contexts_share_caps_the_sms_and_the_clusters(cpp):
    def grid(stream, sms=0):
        assert cpp.transpose(64, 64, (X, 64, 1), (Y, 64, 1), (OTHER, 64, 1), stream, sms) == "ok"
        return tuple(map(int, commands(cpp)[0][2:4]))

    assert [grid(7), grid(7, sms=16)] == [(132, 66), (16, 8)]
    assert [grid(GREEN + 16), grid(GREEN + 16, sms=64), grid(GREEN + 16, sms=8)] == [(16, 7), (16, 7), (8, 4)]
    assert [grid(GREEN + 32), grid(7)] == [(32, 15), (132, 66)]
    assert [cpp.transpose_config(stream).split()[0] for stream in (0, GREEN + 16)] == ["TILE=32", "TILE=16"]


@pytest.fixture
def on_gpu():
    """Return the header on the real driver, with the GPU's context current."""
    context = context_for()
    path = build_library(context.card.gpu.target, on_fake_driver=False)
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    with context.entered():
        yield Library(path)


class RowSums:
    """A `RowSums` makes many calls, whose weights all have one value, into separate outputs."""

    ROWS, CALLS = 4096, 200

    def __init__(self, cpp, weight, workspace=None):
        self.cpp, self.weight, self.workspace = cpp, weight, workspace or to_device(np.zeros(1 << 18))
        self.x, self.weights = to_device(np.ones((self.ROWS, 64))), to_device(np.full(64, weight))
        self.sums = to_device(np.zeros((self.CALLS, self.ROWS)))

    def enqueue(self, stream):
        for index in range(self.CALLS):
            addresses = self.x._address, self.weights._address, self.sums._address + 4 * self.ROWS * index
            assert self.cpp.row_sums(self.ROWS, *addresses, self.workspace._address, stream) == "ok"

    def is_right(self):
        call("cuCtxSynchronize")
        return (to_host(self.sums) == 64 * self.weight).all()


@pytest.mark.gpu
@pytest.mark.parametrize("streams", ["own", "shared", "per thread"])
def test_threads_get_their_own_sums_on_a_gpu(on_gpu, streams):
    workspace = None if streams == "own" else to_device(np.zeros(1 << 18))
    users, context = [RowSums(on_gpu, weight, workspace) for weight in (1, 2, 3)], context_for()
    shared = {"own": None, "shared": new_stream(), "per thread": PER_THREAD_STREAM}[streams]
    call("cuCtxSynchronize")

    def work(user):
        with context.entered():
            user.enqueue(stream := shared or new_stream())
            synchronize(stream)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, users))
    assert all(user.is_right() for user in users)


@pytest.mark.gpu
def test_graphs_from_one_stream_run_side_by_side_on_a_gpu(on_gpu):
    stream = new_stream()
    for weights in ((1, 2), (3, 4)):  # the second pair may take the first's modules
        users = [RowSums(on_gpu, weight) for weight in weights]
        graphs = [Graph(stream, lambda user=user: user.enqueue(stream)) for user in users]
        call("cuCtxSynchronize")
        for graph in graphs:
            graph.launch(new_stream())
        assert all(user.is_right() for user in users)
        for graph in graphs:
            graph.destroy()


@pytest.mark.gpu
def test_a_green_contexts_stream_on_a_gpu(on_gpu):
    whole = call("cuDeviceGetDevResource", 0, api().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    share = call("cuDevSmResourceSplitByCount", 1, whole, 0, 16)[0][:1]
    green = call("cuGreenCtxCreate", call("cuDevResourceGenerateDesc", share, 1), 0, 1)
    stream, user = int(call("cuGreenCtxStreamCreate", green, 1, 0)), RowSums(on_gpu, 5)
    call("cuCtxSynchronize")
    user.enqueue(stream)
    synchronize(stream)
    assert user.is_right()
    if context_for().card.gpu.target == "sm90":  # which has the table
        assert [on_gpu.transpose_config(each).split()[0] for each in (0, stream)] == ["TILE=32", "TILE=16"]
