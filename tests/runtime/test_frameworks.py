"""Calls with torch, CuPy and JAX arrays. All need a GPU, and each its library."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ROW_SUMS, TRANSPOSE

import kernelctl
from kernelctl import ops
from kernelctl.runtime.loading import built_in

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*using a config tuned for")]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def small_integers(torch, *shape):
    """Products of these are exact."""
    return torch.randint(-1, 2, shape, device="cuda").bfloat16()


def test_torch_tensors_and_the_current_stream(torch):
    a, b = small_integers(torch, 100, 128), small_integers(torch, 72, 128)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        ops.gemm(a, b)
        torch.cuda._sleep(20_000_000)
        a.neg_()
        d = ops.gemm(a, b)
        assert d.dtype == torch.bfloat16
        assert torch.equal(d, a @ b.T)
        assert torch.equal(ops.gemm(a[1:, 8:], b[:, 8:]), a[1:, 8:] @ b[:, 8:].T)
        assert torch.equal(ops.gemm(a[:, 1:], b[:, 1:]), a[:, 1:] @ b[:, 1:].T)
    with pytest.raises(ValueError, match="a is not on a GPU"):
        ops.gemm(a.cpu(), b)
    with pytest.raises(ValueError, match=r"d must have strides \[any, any, 1\]"):
        ops.gemm(a, b, out=d.T.contiguous().T)


def test_a_batch_that_shares_b_runs_as_one_product_where_its_rows_allow(torch, monkeypatch):
    x, w, gate = (
        small_integers(torch, 48, 128).view(6, 8, 128),
        small_integers(torch, 128, 72),
        small_integers(torch, 48, 72),
    )
    gemm, shapes = built_in("gemm"), []
    run = gemm._run
    monkeypatch.setattr(gemm, "_run", lambda given, *rest: shapes.append(tuple(given["a"].shape)) or run(given, *rest))
    for a in (x, x[:, :5], x.transpose(0, 1)):
        out = torch.empty_like(a @ w, memory_format=torch.contiguous_format)
        assert torch.equal(ops.gemm(a, w.T), a @ w)
        assert ops.gemm(a, w.T, out=out) is out
        assert torch.equal(out, a @ w)
    assert shapes[::2] == [(48, 128), (6, 5, 128), (8, 6, 128)]
    for inputs in ({"g": gate.view(6, 8, 72)}, {"g": gate[:8]}, {"g": gate[0]}, {"g": gate[:6, None]}):
        assert torch.equal(ops.gemm(x, w.T, epilogue="max(acc, g)", **inputs), torch.maximum(x @ w, inputs["g"]))


def test_a_chain_in_which_each_gemm_reads_the_last_ones_output(torch):
    """Dependent launch lets them overlap, so this fails if one starts reading too early."""
    first = small_integers(torch, 4096, 4096)
    identity = torch.eye(4096, device="cuda").bfloat16()
    buffers = [first.clone(), torch.zeros_like(first), torch.zeros_like(first)]
    for step in range(20):
        ops.gemm(identity, buffers[step % 3], out=buffers[(step + 1) % 3])
    assert torch.equal(buffers[20 % 3], first)


def test_capture_in_a_graph_even_on_the_first_call(torch):
    row_sums = kernelctl.load(ROW_SUMS)
    x, weights = torch.randn(50, 64, device="cuda"), torch.randn(64, device="cuda")
    a, b = small_integers(torch, 24, 88), small_integers(torch, 40, 88)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sums, d = row_sums(x=x, weights=weights, alpha=2), ops.gemm(a, b)
    for _ in range(2):
        x.normal_()
        a.neg_()
        graph.replay()
        torch.testing.assert_close(sums, 2 * x @ weights, atol=1e-4, rtol=1e-4)
        assert torch.equal(d, a @ b.T)


def test_threads_with_streams_of_their_own(torch):
    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            a, b = small_integers(torch, 8 + seed, 64), small_integers(torch, 64, 64)
            return all(torch.equal(ops.gemm(a, b), a @ b.T) for _ in range(30))

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(work, range(12)))


def test_cupy_arrays_and_the_current_stream():
    cupy = pytest.importorskip("cupy")
    values = np.arange(35, dtype="f4").reshape(5, 7)
    with cupy.cuda.Stream(non_blocking=True):
        y = kernelctl.load(TRANSPOSE)(x=cupy.asarray(values))
        assert isinstance(y, cupy.ndarray)
        assert np.array_equal(y.get(), values.T)


@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_a_batch_with_one_b_and_a_bias_of_one_row_from_other_libraries(library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    xp, rng = pytest.importorskip(library), np.random.default_rng(0)
    x, w, bias = (rng.integers(-2, 3, shape).astype("f4") for shape in ((3, 5, 16), (8, 16), (1, 8)))
    tensors = [xp.asarray(each) for each in (x, w, bias)]
    got = [ops.gemm(*tensors[:2]), ops.gemm(*tensors[:2], epilogue="acc + bias", bias=tensors[2])]
    assert [xp.from_dlpack(each).tolist() for each in got] == [(x @ w.T).tolist(), (x @ w.T + bias).tolist()]


def test_anything_with_dlpack(torch):
    class OnlyDLPack:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    a, b = small_integers(torch, 9, 16), small_integers(torch, 8, 16)
    assert torch.equal(torch.from_dlpack(ops.gemm(OnlyDLPack(a), OnlyDLPack(b))), a @ b.T)
