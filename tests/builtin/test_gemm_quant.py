"""These tests cover gemm_quant and dequantize: what they compile to, and on a GPU, what they compute."""

import random
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support import entry, rounded, to_device, to_host, write_table
from support.disassembly import disassemble
from support.quantized import (
    DEQUANTIZE,
    GEMM_QUANT,
    LAYER,
    awq,
    exl2,
    gptq,
    operands,
    random_packing,
    write,
)

import kernelctl
from kernelctl import InputError, ops
from kernelctl.compiler.pool import CompilerPool
from kernelctl.compiler.request import RequestBuilder
from kernelctl.device import host_arrays
from kernelctl.device.context import context_for
from kernelctl.measure.worker.gpu_worker import CompiledConfig, GpuWorker
from kernelctl.measure.worker.harness import Harness
from kernelctl.measure.worker.reference import ReferenceOutputs
from kernelctl.runtime.select.defaults import Fallbacks
from kernelctl.runtime.select.rejections import Rejections
from kernelctl.spec.document import DocValue
from kernelctl.spec.plan import IllegalConfig, make_plan, units_of
from kernelctl.spec.problem import Case, read_problem
from kernelctl.spec.space import defaults, legal_for_some_size
from kernelctl.spec.target import find_target


def case_of(manifest, gpu, **values):
    return Case.nominal(manifest, read_problem(manifest, DocValue(values, "test")), gpu)


def assert_close(got, want, k, dtype):
    """Check a result against float64, within the manifest's own bound."""
    tolerance, scope = GEMM_QUANT.tolerance["y"], {"k": k, "dtype": dtype}
    scale = np.sqrt(np.mean(want**2)) if want.size else 0
    assert got.shape == want.shape
    assert np.all(abs(got - want) <= tolerance.relative(scope) * abs(want) + tolerance.of_scale(scope) * scale)


@pytest.mark.parametrize(
    ("variant", "target", "dtype", "config"),
    [
        *[("mma", target, "bf16", {}) for target in ("sm80", "sm89", "sm90", "sm100", "sm120")],
        ("mma", "sm80", "f16", {}),
        ("wgmma", "sm90", "bf16", {}),
        ("wgmma", "sm90", "f16", {"TILE_M": 16, "TILE_N": 64, "TEAMS": 2, "RESIDENT": 2}),
        ("wgmma", "sm90", "bf16", {"TILE_M": 128, "TILE_N": 256, "SLABS": 2}),
    ],
)
def test_it_compiles_cleanly_to_tensor_core_code(variant, target, dtype, config):
    chosen = entry(GEMM_QUANT, {"m": 16, "n": 256, "k": 4096, "dtype": dtype}, variant, **config)
    gather, _, product = (
        RequestBuilder().build(unit) for unit in units_of(GEMM_QUANT, chosen.candidate, chosen.problem, target)
    )
    for cubin in (gather, product):
        assert (cubin.resources.spill_bytes, cubin.resources.stack_bytes, cubin.resources.notes) == (0, 0, ())
    code = disassemble(product)
    assert ("HGMMA" if variant == "wgmma" else "HMMA") in code
    if "USETMAXREG" in code:  # with fewer registers at launch than the kernel counts on, it would wait for ever
        threads = product.resources.max_threads * chosen.candidate.config["RESIDENT"]
        assert product.resources.registers == 65536 // threads // 8 * 8


@pytest.mark.parametrize("target", GEMM_QUANT.variants["mma"].targets)
def test_the_default_takes_the_largest_blocks_and_is_the_only_fallback(target):
    packing = {"n": 1, "k": 1001, "rows8": 1024, "group": 32, "zeros": 1, "permuted": 1}
    for manifest, sizes in ((GEMM_QUANT, {"m": 100_000}), (DEQUANTIZE, {})):
        case = case_of(manifest, find_target(target).card, **sizes, **packing)
        of_vectors = case_of(manifest, case.gpu, **sizes, **packing | {"n": 8})
        plans = (
            make_plan(of_vectors if c.variant.name == "wgmma_staged" else case, c) for c in defaults(manifest, target)
        )
        steps = [len(plan.steps) for plan in plans]
        assert set(steps) == {2 if sizes else 1}
        fallbacks = Fallbacks(manifest, Rejections(manifest, []), batch_invariant=False).needed(case.problem, case.gpu)
        assert list(fallbacks) == defaults(manifest, target)[:1]


def test_bad_calls_are_refused(fake):
    on_host = ops.read_quantized(write(*gptq(np.random.default_rng(0))[:2]), LAYER)
    weight, x = on_host.cuda(), to_device(np.zeros((2, 256)), "f16")
    for call, message in [
        (lambda: ops.gemm_quant(x, on_host), r"use weight.cuda\(\)"),
        (lambda: ops.dequantize(x), "must come from read_quantized"),
        (lambda: ops.gemm_quant(to_device(np.zeros((2, 256)), "bf16"), weight), "x must be f16, not bf16"),
        (lambda: ops.gemm_quant(to_device(np.zeros((2, 128)), "f16"), weight), r"x must have shape .*\[2, 256\]"),
        (lambda: ops.gemm_quant(x, weight, bias=to_device(np.zeros(63), "f16")), "bias must have shape"),
        (weight.cuda, "on a GPU already"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert ops.gemm_quant(x, weight).shape == (2, 64)
    assert ops.dequantize(weight).shape == (64, 256)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_the_reference_matches_float64(dtype):
    harness, rng = Harness(), np.random.default_rng(1)
    for m in rng.integers(1, 100, 12).tolist():
        x, weight, _, want = operands(rng, m, dtype)
        arrays = {"x": to_device(x, dtype), "weight": weight.data, "order": weight.order, "bias": weight.bias}
        case = case_of(GEMM_QUANT, harness.card.gpu, m=m, biased=int(weight.bias is not None), **weight.problem)
        reference_outputs = ReferenceOutputs(harness, case)
        reference_outputs.compute(
            {"y": 0} | {name: array._address for name, array in arrays.items() if array is not None}
        )
        expected = reference_outputs.outputs["y"]
        np.testing.assert_allclose(host_arrays.download(expected.values, expected.layout), want, atol=5e-4)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*using a config tuned for")
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_any_layer_matches_float64(dtype):
    rng = np.random.default_rng(2)
    for m in [0, 1, 1, 700, *rng.integers(1, 150, 26)]:
        x, weight, matrix, want = operands(rng, m, dtype)
        assert np.array_equal(to_host(ops.dequantize(weight)), matrix.T)
        pad = int(rng.choice([0, 3, 8]))
        out = to_device(np.zeros(want.shape), dtype, (want.shape[1] + pad, 1))
        assert ops.gemm_quant(to_device(x, dtype, (x.shape[1] + pad, 1)), weight, out=out) is out
        assert_close(to_host(out), want, x.shape[1], dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("make", [lambda rng: gptq(rng, bits=3, desc_act=True), awq, exl2], ids=["gptq", "awq", "exl2"])
def test_from_a_checkpoint_to_a_torch_graph(make):
    torch = pytest.importorskip("torch")
    tensors, config, matrix = make(np.random.default_rng(3))
    weight = ops.read_quantized(write(tensors, config), LAYER, dtype=torch.float16).cuda()
    x, bias = (torch.randn(shape, dtype=torch.float16, device="cuda") for shape in [(5, len(matrix)), (64,)])
    ops.gemm_quant(x, weight, bias=bias)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ops.gemm_quant(x, weight, bias=bias)
    x.normal_()
    graph.replay()
    want = x.double().cpu().numpy() @ rounded(matrix, "f16") + bias.double().cpu().numpy()
    assert_close(y.double().cpu().numpy(), want, len(matrix), "f16")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("variant", GEMM_QUANT.variants)
def test_random_configs_on_random_packings(variant, dtype):
    """The configs go through the tuner's own check. A cap on SMs gives each block several tiles."""
    rng, gpu, gpu_worker = random.Random(variant + dtype), context_for().card.gpu, GpuWorker()
    if gpu.target not in GEMM_QUANT.variants[variant].targets:
        pytest.skip(f"not for {gpu.target}")
    trials = []
    for sms in [None, None, None, None, 3, 13]:
        sizes = {"m": rng.choice([rng.randint(1, 40), rng.randint(41, 400)]), "biased": rng.randint(0, 1)}
        case = case_of(GEMM_QUANT, gpu.capped(sms), dtype=dtype, **sizes, **random_packing(rng, variant))
        candidates = [c for c in legal_for_some_size(GEMM_QUANT, case.problem, gpu) if c.variant.name == variant]
        plans = {}
        for candidate in rng.sample(candidates, len(candidates)):
            if len(plans) < 5:
                with suppress(IllegalConfig):
                    plans[candidate] = make_plan(case, candidate)
        trials.append((case, plans))
    with CompilerPool() as pool:
        for plan in (plan for _, plans in trials for plan in plans.values()):
            pool.start(plan)
        for case, plans in trials:
            gpu_worker.load(case)
            faults = {str(c): gpu_worker.check(CompiledConfig(plan, pool.cubins(plan))) for c, plan in plans.items()}
            assert plans
            assert faults == dict.fromkeys(faults), str(case)


@pytest.mark.gpu
def test_dequantize_passes_the_tuners_check():
    rng, gpu, gpu_worker = random.Random(4), context_for().card.gpu, GpuWorker()
    with CompilerPool(1) as pool:
        for dtype in ("bf16", "f16") * 4:
            case = case_of(DEQUANTIZE, gpu, dtype=dtype, **random_packing(rng))
            plan = make_plan(case, defaults(DEQUANTIZE, gpu.target)[0])
            gpu_worker.load(case)
            assert gpu_worker.check(CompiledConfig(plan, pool.cubins(plan))) is None


@pytest.mark.gpu
@pytest.mark.parametrize(("variant", "config"), [("wgmma", {"TILE_M": 16, "TEAMS": 2}), ("mma", {})])
def test_shared_k_gives_the_same_bits_every_time(variant, config):
    gpu, rng = context_for().card.gpu, np.random.default_rng(5)
    if gpu.target not in GEMM_QUANT.variants[variant].targets:
        pytest.skip(f"not for {gpu.target}")
    tensors, settings, matrix = gptq(rng, 4096, 512, desc_act=True)
    weight = ops.read_quantized(write(tensors, settings), LAYER).cuda()
    write_table(GEMM_QUANT, [entry(GEMM_QUANT, {"m": 16, **weight.problem}, variant, gpu, SPLIT_K=4, **config)])
    kernel = kernelctl.load("gemm_quant", tables=Path("tables"))
    assert kernel.explain(m=16, **weight.problem)["config"]["SPLIT_K"] == 4
    x = rounded(rng.normal(size=(16, 4096)), "f16")
    arguments = {"x": to_device(x, "f16"), "weight": weight.data, "order": weight.order, **weight.problem}
    results = [to_host(kernel(**arguments)) for _ in range(20)]
    assert_close(results[0], x @ rounded(matrix, "f16"), 4096, "f16")
    assert all(np.array_equal(result, results[0]) for result in results)
