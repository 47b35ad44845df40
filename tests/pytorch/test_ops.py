"""The built-in operators under torch.compile, in CUDA graphs and with autograd, against their plain calls."""

import pickle
import subprocess
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from support import ROOT
from support.cli import BACKENDS
from support.quantized import LAYER, gptq, write
from support.torch_on_fake import cpu_tensors_as_gpu

import kernelctl
from kernelctl import ops
from kernelctl.runtime import kernel
from kernelctl.runtime.prepared_call import PreparedCall

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:.*using a config tuned for")


@pytest.fixture(params=BACKENDS)
def runner(request, monkeypatch):
    """`calls` gets the kernel, problem and config of each call."""
    torch.compiler.reset()
    on_gpu, calls, launch = request.param == "gpu", [], PreparedCall.launch
    monkeypatch.setattr(
        PreparedCall, "launch", lambda call, *rest: (calls.append(call.label), on_gpu and launch(call, *rest))
    )
    if not on_gpu:
        request.getfixturevalue("fake")
        stand_in_for_a_gpu(monkeypatch)
    backend = "inductor" if on_gpu else "aot_eager"
    return SimpleNamespace(calls=calls, device="cuda" if on_gpu else "cpu", backend=backend)


def stand_in_for_a_gpu(monkeypatch):
    """CPU tensors pass for a GPU's, and each kernel writes noise that depends on all that it is given."""

    def run(self, arguments, *options, run=kernel.Kernel._run):
        result, tensors = run(self, arguments, *options), self._manifest.tensors
        given = {name: value for name, value in sorted(arguments.items()) if value is not None}
        given = {name: getattr(value, "torch_tensor", value) for name, value in given.items()}
        read = [value.tolist() for name, value in given.items() if name in tensors and tensors[name].role != "out"]
        read += [float(value) for name, value in given.items() if name in self._manifest.scalars]
        noise = torch.Generator().manual_seed(zlib.crc32(repr(read).encode()))
        for name in sorted(given.keys() & tensors.keys()):
            if tensors[name].role != "in":
                given[name].copy_(torch.rand(given[name].shape, generator=noise))
        return result

    def from_dlpack(array):
        import fake_kernels

        data = torch.from_numpy(fake_kernels.at(array._address, array._layout.nbytes, "u1"))
        return data.view(getattr(torch, array.dtype)).view(array.shape).clone()

    cpu_tensors_as_gpu(monkeypatch)
    monkeypatch.setattr(kernel.Kernel, "_run", run)
    monkeypatch.setattr(torch, "from_dlpack", from_dlpack)


class Inputs:
    """The same ones each time, for the same M."""

    def __init__(self, device, m, seed=0):
        self.device, self.m, self.rng = device, m, np.random.default_rng([m, seed])

    def normal(self, *shape, dtype=torch.bfloat16):
        return torch.tensor(self.rng.normal(size=shape), device=self.device).float().to(dtype)

    def f32(self, *shape):
        return self.normal(*shape, dtype=torch.float32)

    def i32(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def scaled(self, *shape, block_rows=1):
        return self.normal(*shape, dtype=torch.float8_e4m3fn), self.f32(*shape[:-2], -(-shape[-2] // block_rows), 1)

    def weight(self, gated=False):
        tensors, config, _ = gptq(self.rng, desc_act=True)
        folder = write(tensors | {"bias": self.rng.normal(size=64).astype("f2")}, config)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            return ops.read_quantized(folder, LAYER, dtype="bf16", gated=gated).cuda()

    def step(self):
        """Return q, both caches as one layer of a pool, lengths, and a page table."""
        table = self.rng.permutation(2 * self.m).reshape(-1, 2)
        lengths = self.rng.integers(1, 33, self.m)
        pool = self.normal(3, 2, 2 * self.m, 16, 1, 64)
        return self.normal(self.m, 4, 64), pool[1], self.i32(lengths), self.i32(table)


def gemm(a, b):
    return ops.gemm(a[:, 8:], b, sms=100) + 1


def gemm_into_a_slice(a, b, wide):
    ops.gemm(a, b, out=wide[len(a) :, 8:40])
    return wide * 2


def gemm_with_two_outputs(a, b, bias, column):
    text = "pre: f32 = alpha * acc + bias; post = relu(pre) * column + beta"
    return ops.gemm(a, b, epilogue=text, alpha=0.5, bias=bias, beta=3, column=column)


def gemm_onto_its_residual(a, b, residual, workspace):
    before = residual + 1
    return before, ops.gemm(a, b, epilogue="acc + r", r=residual, out=residual), ops.gemm(a, b, workspace=workspace)


def gemm_in_batches(a, b, w, bias):
    shared = ops.gemm(a, w.T), ops.gemm(a[0], b), ops.gemm(a[:1], b)
    return ops.gemm(a, b), shared, ops.gemm(a[0], w.T, epilogue="acc + bias", bias=bias)


def gemm_with_a_gate(a, b, bias):
    return ops.gemm(a, b, epilogue="gated_silu", bias=None), ops.gemm(a[0], b, epilogue="gated_silu", bias=bias)


def gemm_in_fp32(a, b, out):
    ops.gemm(a.mT, b.mT, tf32=True, out=out)
    return ops.gemm(a.mT, b.mT), ops.gemm(a.mT, b.mT, tf32=True)


def fp8(x, b, bias):
    a = ops.quantize_fp8(x)
    return a, ops.gemm_fp8(a, b), ops.gemm_fp8(a, b, epilogue="bias_gelu", bias=bias)


def quantize_into(x, values):
    return ops.quantize_fp8(x, block_rows=128, out=(values, None))


def w8a8(x, w, scale, bias):
    b = ops.quantize_w8a8(w, torch.int8)
    asymmetric, static = ops.quantize_w8a8(x, "int8", symmetric=False), ops.quantize_w8a8(x, "int8", scale=scale)
    plain = ops.gemm_w8a8(asymmetric, b, b_sums=b[0].sum(1, dtype=torch.int32), out_dtype=torch.float16)
    return plain, ops.gemm_w8a8(static, (b[0], b[1].T), bias=bias, epilogue="relu(acc)")


def grouped(a, b, row_groups, offsets, out):
    whole = ops.gemm_grouped_contiguous(a, b, None, row_groups)
    ops.gemm_grouped_offsets(a, b, out, offsets)
    return whole


def grouped_masked(a, b, counts):
    return ops.gemm_grouped_masked(a, b, None, counts, a[0].shape[1])


def narrow_types_with_a_gate(x, weight, a, b):
    return ops.gemm_fp8(a, b, epilogue="gated_silu"), ops.gemm_quant(x, weight, epilogue="gated_silu")


def quantized(x, weight, bias, out):
    ops.gemm_quant(x, weight, bias=bias, out=out)
    return ops.gemm_quant(x, weight), ops.dequantize(weight, out=x.new_empty(weight.shape))


def routing(logits, bias, weights):
    grouped = {"scoring": "sigmoid", "bias": bias, "groups": 4, "top_groups": 2, "renormalize": False, "scale": 2.5}
    return ops.moe_route(logits, 3), ops.moe_route(logits, 2, out=(None, weights[:, :2]), **grouped)


def experts(x, w1, w2, bias, ids, weights, fp8_w1, fp8_w2, expert_map):
    layer = ops.Experts(w1, w2, w1_bias=bias, gate_order="interleaved")
    first = ops.moe(x, layer, ids.long(), weights, activation="swiglu_oai", expert_map=expert_map)
    return first, ops.moe(x, ops.Experts(fp8_w1[0], fp8_w2[0], fp8_w1[1], fp8_w2[1]), ids, weights, out=x)


def attention(q, caches, lengths, table, sinks, lse):
    options = {"window": 20, "sinks": sinks, "soft_cap": 30.0, "k_scale": 0.5, "typical_length": 16}
    plain = ops.attention_decode(q, caches[0], caches[1], lengths, table, return_lse=True, **options)
    return plain, ops.attention_decode(-q, caches[0], caches[1], lengths, table, lse=lse, **options)


def attention_that_appends(q, caches, lengths, table, new, angles):
    before = caches * 2
    rope = {"rope": "neox", "rope_table": angles, "k_new": new[0], "v_new": new[1]}
    out = ops.attention_decode(q, caches[0], caches[1], lengths, table, **rope)
    return before, out, ops.attention_decode(q, caches[0], caches[1], lengths, table)


def attention_on_an_engines_cache(q, caches, lengths, table, pool, scales, starts):
    k, v = pool.transpose(1, 2).split(64, -1)
    csr = {"page_indptr": 2 * starts, "page_indices": table.flatten(), "last_page_lengths": lengths % 16 + 1}
    slots = ops.attention_decode(
        q, caches[0].flatten(0, 1)[:, None], caches[1].flatten(0, 1)[:, None], lengths % 3, table
    )
    ragged = ops.attention_decode(q, k, v, lengths, table, query_starts=starts, q_tokens=2, return_lse=True)
    return slots, ragged, ops.attention_decode(q, k, v, **csr, k_scale=scales[0], v_scale=scales[1:])


CASES = {
    gemm: lambda x: (x.normal(x.m, 72), x.normal(32, 64)),
    gemm_into_a_slice: lambda x: (x.normal(x.m, 64), x.normal(32, 64), x.normal(6 * x.m, 48)[2 * x.m : 4 * x.m]),
    gemm_with_two_outputs: lambda x: (x.normal(x.m, 64), x.normal(32, 64), x.f32(32), x.normal(x.m, 1)),
    gemm_onto_its_residual: lambda x: (x.normal(x.m, 64), x.normal(32, 64), x.normal(x.m, 32), x.f32(64)),
    gemm_in_batches: lambda x: (x.normal(3, x.m, 64), x.normal(3, 32, 64), x.normal(64, 32), x.normal(3, x.m, 32)),
    gemm_with_a_gate: lambda x: (x.normal(3, x.m, 64), x.normal(32, 64), x.normal(32)),
    gemm_in_fp32: lambda x: (x.f32(2, 64, 4 * x.m), x.f32(2, 64, 32), x.f32(2, 4 * x.m, 32)),
    fp8: lambda x: (x.normal(x.m, 128), x.scaled(32, 128, block_rows=128), x.normal(32)),
    quantize_into: lambda x: (x.normal(20 * x.m, 128), x.scaled(20 * x.m, 128)[0]),
    w8a8: lambda x: (x.normal(x.m, 64), x.normal(32, 64), x.f32(), x.normal(32)),
    grouped: lambda x: (x.normal(x.m, 64), x.normal(2, 32, 64), x.i32([1] * x.m), x.i32([1, 3, 4]), x.normal(x.m, 32)),
    grouped_masked: lambda x: (x.scaled(2, x.m, 128), x.scaled(2, 32, 128, block_rows=128), x.i32([x.m, x.m])),
    narrow_types_with_a_gate: lambda x: (
        x.normal(x.m, 256),
        x.weight(gated=True),
        x.scaled(x.m, 128),
        x.scaled(32, 128, block_rows=128),
    ),
    quantized: lambda x: (x.normal(x.m, 256), x.weight(), x.normal(64), x.normal(x.m, 64)),
    routing: lambda x: (x.normal(x.m, 24), x.f32(24), x.f32(x.m, 3)),
    experts: lambda x: (
        *(x.normal(*shape) for shape in ((x.m, 64), (3, 32, 64), (3, 64, 16), (3, 32))),
        *(x.i32(x.rng.integers(4, size=(x.m, 2))), x.f32(x.m, 2)),
        *(x.scaled(3, 32, 64, block_rows=128), x.scaled(3, 64, 16, block_rows=128), x.i32([2, -1, 0, 1])),
    ),
    attention: lambda x: (*x.step(), x.f32(4), x.f32(x.m, 4)),
    attention_that_appends: lambda x: (*x.step(), x.normal(2, x.m, 1, 64), x.f32(32, 64)),
    attention_on_an_engines_cache: lambda x: (
        *x.step(),
        x.normal(2 * x.m, 2, 48, 128),
        x.f32(3),
        x.i32(range(x.m + 1)),
    ),
}
each_case = pytest.mark.parametrize("function", CASES)


def tensors_in(values):
    if isinstance(values, tuple | list):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [values] if isinstance(values, torch.Tensor) else []


def assert_same(got, wanted):
    for mine, theirs in zip(tensors_in(got), tensors_in(wanted), strict=True):
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(mine.float(), theirs.float())


def observed(runner, function, inputs):
    """Return the calls that it makes, and its results along with its inputs as it leaves them."""
    runner.calls.clear()
    result = function(*inputs)
    return sorted(runner.calls), (result, inputs)


@each_case
def test_one_whole_graph_gives_the_plain_calls_results_for_any_m(runner, function):
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=runner.backend)
    for m in (7, 10):
        wanted_calls, wanted = observed(runner, function, CASES[function](Inputs(runner.device, m)))
        with torch.compiler.set_stance("default" if m == 7 else "fail_on_recompile"):
            calls, got = observed(runner, compiled, CASES[function](Inputs(runner.device, m)))
        assert calls == wanted_calls
        assert_same(got, wanted)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inductor_appends_to_the_callers_own_caches(runner, mode, monkeypatch):
    """The writes land in the right place, and not by way of a copy."""

    def function(q, caches, lengths, table, new, angles):
        rope = {"rope": "neox", "rope_table": angles, "k_new": new[0], "v_new": new[1]}
        return [ops.attention_decode(q, caches[0], caches[1], lengths, table, **each) for each in ({}, rope, {})]

    addresses, launch = [], PreparedCall.launch
    monkeypatch.setattr(
        PreparedCall, "launch", lambda *args: (addresses.append(args[1].get("v_append")), launch(*args))
    )
    with mode():
        inputs, twins = (CASES[attention_that_appends](Inputs(runner.device, 7)) for _ in range(2))
        options = {"cpp.vec_isa_ok": False}  # spares Inductor its trial builds of CPU code
        got = torch.compile(function, fullgraph=True, dynamic=True, options=options)(*inputs)
        assert addresses == [None, inputs[1][1].data_ptr(), None]
        assert_same((got, inputs), (function(*twins), twins))


def test_every_operator_is_among_the_cases():
    used = {name for function in CASES for name in function.__code__.co_names}
    weights = {"QuantizedWeight", "DenseWeight", "BlockFp8Weight", "W8A8Weight", "quantize_weight", "pack_experts"}
    assert set(ops.__all__) - used == {*weights, "Checkpoint", "read_quantized", "read_experts", "preload"}


def test_an_exported_program_with_an_epilogue_loads_in_a_process_that_only_registers_the_ops(runner):
    class Layer(torch.nn.Module):
        def forward(self, *inputs):
            return gemm_with_two_outputs(*inputs)

    program = torch.export.export(Layer(), CASES[gemm_with_two_outputs](Inputs(runner.device, 7)))
    torch.export.save(program, "layer.pt2")
    code = "import torch, kernelctl.ops.torch_library; print(torch.export.load('layer.pt2').graph)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "torch.ops.kernelctl.gemm.default" in loaded.stdout, loaded.stderr


@each_case
def test_fake_outputs_have_the_real_ones_shapes_strides_and_types(runner, function):
    inputs = CASES[function](Inputs(runner.device, 7))
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = function(*torch.utils._pytree.tree_map_only(torch.Tensor, mode.from_tensor, inputs))
    assert not runner.calls
    for fake, real in zip(tensors_in(fakes), tensors_in(function(*inputs)), strict=True):
        assert (fake.shape, fake.stride(), fake.dtype) == (real.shape, real.stride(), real.dtype)


@pytest.mark.gpu
@each_case
def test_a_captured_graph_follows_its_inputs(function):
    inputs = CASES[function](Inputs("cuda", 7))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*inputs)
    fresh = CASES[function](Inputs("cuda", 7, seed=1))
    fresh = tuple(old if isinstance(old, ops.QuantizedWeight) else new for old, new in zip(inputs, fresh, strict=True))
    for old, new in zip(tensors_in(inputs), tensors_in(fresh), strict=True):
        old.copy_(new)
    graph.replay()
    assert_same((result, inputs), (function(*fresh), fresh))


@pytest.mark.gpu
@pytest.mark.parametrize("function", [gemm_with_two_outputs, quantized, attention_that_appends])
def test_the_compilers_own_cuda_graphs_replay_it(function, monkeypatch):
    torch.compiler.reset()
    inputs, twins = (CASES[function](Inputs("cuda", 7)) for _ in range(2))
    for tensor in tensors_in(inputs):
        torch._dynamo.mark_static_address(tensor)
    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for step in range(4):
        inputs[0].add_(1)
        twins[0].add_(1)
        wanted = function(*twins)
        with monkeypatch.context() as patch:
            if step >= 2:  # after a warm-up and the capture, Python has no part in it
                patch.delattr(PreparedCall, "launch")
            assert_same((compiled(*inputs), inputs), (wanted, twins))


def test_m_may_depend_on_the_data(runner):
    def selected(x, w, mask):
        return ops.gemm(x[mask], w), ops.gemm(rows := x[mask], w, epilogue="acc * r + bias", r=rows, bias=w[0])

    x = Inputs(runner.device, 7)
    inputs = x.normal(7, 64), x.normal(64, 64), x.f32(7) > 0
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same(torch.compile(selected, fullgraph=True, backend=runner.backend)(*inputs), selected(*inputs))


def test_a_number_that_changes_is_not_frozen(runner):
    def scaled(a, b, alpha):
        return ops.gemm(a, b, epilogue="alpha * acc", alpha=alpha)

    a, b, _ = CASES[gemm_into_a_slice](Inputs(runner.device, 7))
    compiled = torch.compile(scaled, fullgraph=True, backend=runner.backend)
    for alpha in (0.5, 1.5, 2.5):
        assert_same(compiled(a, b, alpha), scaled(a, b, alpha))


def test_export_keeps_the_operator_and_launches_nothing(runner):
    class Layer(torch.nn.Module):
        def forward(self, x, b, bias):
            return fp8(x, b, bias)

    inputs = CASES[fp8](Inputs(runner.device, 7))
    program = torch.export.export(Layer(), inputs)
    assert not runner.calls
    assert_same(program.module()(*inputs), fp8(*inputs))


@pytest.mark.parametrize("compiled", [False, True])
def test_parameters_can_be_used_but_a_gradient_is_an_error(runner, compiled):
    def layer(a, b, bias):
        return ops.gemm(a, b, epilogue="bias_gelu", bias=bias) + bias

    a, b, bias, _ = CASES[gemm_with_two_outputs](Inputs(runner.device, 7))
    function = torch.compile(layer, fullgraph=True, backend=runner.backend) if compiled else layer
    result = function(a, b, torch.nn.Parameter(bias))
    assert_same(result, layer(a, b, bias))
    with pytest.raises(kernelctl.KernelctlError, match="no gradients"):
        result.sum().backward()


@each_case
def test_no_operator_loses_a_gradient_in_silence(runner, function):
    inputs = CASES[function](Inputs(runner.device, 7))
    first = tensors_in(inputs)[function is grouped_masked].requires_grad_()
    with pytest.raises(kernelctl.KernelctlError, match="no gradients"):
        torch.autograd.grad(tensors_in(function(*inputs))[-1].float().sum(), first)


def test_plain_calls_stay_clear_of_the_dispatcher(runner, monkeypatch):
    monkeypatch.delattr("kernelctl.pytorch.custom_op.call")
    a, b = CASES[gemm](Inputs(runner.device, 7))
    gemm(a, b)
    with torch.no_grad():
        gemm(a, torch.nn.Parameter(b))
    assert len(runner.calls) == 2


def test_mistakes_are_named_under_the_compiler_too(runner):
    a, b, _ = CASES[gemm_into_a_slice](Inputs(runner.device, 7))
    with pytest.raises(kernelctl.InputError, match="b must have shape"):
        torch.compile(ops.gemm, fullgraph=True, backend=runner.backend)(a, b[:, 8:])
    with pytest.raises(Exception, match="b must have shape"):
        torch.compile(ops.gemm, fullgraph=True, backend=runner.backend)(a, b[0])
    with pytest.raises(Exception, match="takes no stream="):
        torch.compile(lambda: ops.gemm(a, b, stream=0), fullgraph=True, backend=runner.backend)()
    with pytest.raises(Exception, match="unknown function 'rulu'"):
        torch.compile(lambda: ops.gemm(a, b, epilogue="rulu(acc)"), fullgraph=True, backend=runner.backend)()


def test_the_ops_are_registered_by_the_first_trace_whichever_is_imported_first():
    program = """
import sys, kernelctl
kernelctl.ops.gemm, kernelctl.load("gemm")
assert "torch" not in sys.modules
import torch
def backend(graph, inputs):
    print(*(node.target for node in graph.graph.nodes), flush=True)
    return lambda *_: [None]
torch.compile(lambda a: kernelctl.ops.gemm(a, a), fullgraph=True, backend=backend)(torch.ones(8, 8))
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "kernelctl.gemm" in finished.stdout, finished.stderr


def test_an_operator_can_be_pickled():
    assert pickle.loads(pickle.dumps(ops.gemm)) is ops.gemm


@pytest.mark.gpu
def test_the_llama_example_keeps_the_logits_and_records_its_layers(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setenv("KERNELCTL_RECORD", "llama.yaml")
    subprocess.run([sys.executable, ROOT / "docs/examples/llama/decode.py", "--layers=1", "--batch=2"], check=True)
    rows = yaml.safe_load(Path("llama.yaml").read_text())["problems"]
    layers = {(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (128256, 4096)}
    assert {(row["n"], row["k"]) for row in rows if row.get("m") == 2} == layers
    assert any("kv_heads" in row for row in rows)
