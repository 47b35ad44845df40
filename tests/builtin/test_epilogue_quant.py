"""These tests cover epilogues on the quantised GEMM."""

import random
from dataclasses import replace

import numpy as np
import pytest
from support import H100, entry, rounded, to_device, to_host, write_table
from support.epilogues import EVERY_FORM, NO_D, NUMPY
from support.gpu_checks import case_here, check_random_configs, gpu_worker, verdict_on
from support.quantized import GEMM_QUANT, operands, random_layer, random_packing

from kernelctl import InputError, ops
from kernelctl.compiler.pool import CompilerPool
from kernelctl.compiler.request import RequestBuilder
from kernelctl.measure.worker.gpu_worker import CompiledConfig
from kernelctl.runtime.kernel import Kernel
from kernelctl.runtime.loading import open_store
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.manifest.specialize import for_text
from kernelctl.spec.plan import make_plan, units_of

pytestmark = pytest.mark.filterwarnings("ignore:.*using a config tuned for")
PROBLEM = {"m": 16, "n": 256, "k": 4096}


@pytest.mark.parametrize(
    ("text", "variant", "target", "config"),
    [(EVERY_FORM, "mma", "sm80", {"TILE_M": 8}), ("silu_mul_add", "wgmma", "sm90", {"TILE_M": 192})],
    ids=["mma", "wgmma"],
)
def test_it_compiles_cleanly_and_takes_the_arguments_that_it_is_given(text, variant, target, config):
    manifest = for_text(GEMM_QUANT, text)
    chosen = entry(manifest, PROBLEM, variant, **config)
    for candidate in (chosen.candidate, Candidate(manifest.reference, {})):
        units = units_of(manifest, candidate, chosen.problem, target)
        built = [RequestBuilder().build(unit).resources for unit in units]
        assert [len(each.param_sizes) for each in built] == [len(each.args) for each in candidate.variant.launches]
        assert candidate.variant is manifest.reference or (built[-1].spill_bytes, built[-1].notes) == (0, ())


def test_an_untuned_expression_borrows_the_plain_config():
    write_table(GEMM_QUANT, [entry(GEMM_QUANT, PROBLEM, "mma", SPLIT_K=3)])
    store = open_store("gemm_quant", ["tables"], None, "relu(acc) + gate")
    found = store.explain(entry(store.manifest, PROBLEM).problem, H100, None)
    assert (found["source"], found["variant"], found["config"]["SPLIT_K"]) == ("borrowed", "mma", 3)


def test_the_bias_counts_once(fake, monkeypatch):
    layer = replace(random_layer(np.random.default_rng(0), n=8), bias=np.ones(8))
    weight, other = ops.QuantizedWeight.from_layer(layer, "f16").cuda(), to_device(np.ones(8), "f16")
    x = to_device(np.ones((2, weight.shape[1])), "f16")
    monkeypatch.setattr(Kernel, "_run", lambda _, arguments, *options: arguments)

    def biases(text, **inputs):
        arguments = ops.gemm_quant(x, weight, epilogue=text, **inputs)
        return arguments["bias"], arguments.get("epilogue_bias")

    assert biases("gelu_tanh(acc)") == (weight.bias, None)
    assert biases("gelu_tanh(acc)", bias=other) == (other, None)
    assert biases("bias_gelu") == (None, weight.bias)
    assert biases("bias_gelu", bias=other) == (None, other)
    assert biases("gelu_tanh(acc + shift)", shift=other) == (weight.bias, other)
    with pytest.raises(InputError, match=r"»gate« has shape \[3, 8\].*\[2, 8\] for a matrix"):
        biases("acc * gate", gate=to_device(np.ones((3, 8)), "f16"))
    with pytest.raises(InputError, match="expected the text of an epilogue, for the inputs gate"):
        biases(None, gate=other)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_any_layer_matches_numpy(dtype):
    rng = np.random.default_rng(6)
    for m in [0, 1, 700, *rng.integers(2, 150, 9)]:
        x, weight, _, acc = operands(rng, m, dtype, n=int(rng.integers(2, 200)))
        shapes = {"gate": acc.shape, "residual": acc.shape, "row": acc.shape[1:], "column": (m, 1)}
        values = {name: rounded(rng.normal(size=shape), dtype) for name, shape in shapes.items()}
        inputs = {name: to_device(each, dtype) for name, each in values.items()}
        text = "y = silu(acc) * gate + residual; wide: f32 = scale * acc + row * column"
        y, wide = ops.gemm_quant(
            to_device(x, dtype), weight, epilogue=text, out=(inputs["residual"], None), scale=0.5, **inputs
        )
        want = NUMPY["silu"](acc) * values["gate"] + values["residual"]
        np.testing.assert_allclose(to_host(y), want, rtol=2**-8 if dtype == "bf16" else 2**-11, atol=1e-3)
        np.testing.assert_allclose(to_host(wide), 0.5 * acc + values["row"] * values["column"], atol=5e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("text", [EVERY_FORM, NO_D], ids=["every form", "no y"])
@pytest.mark.parametrize("variant", GEMM_QUANT.variants)
def test_random_configs_on_random_packings(variant, text):
    rng = random.Random(variant + text)
    problems = [{"m": m, "biased": m % 2, **random_packing(rng, variant)} for m in (13, 310)]
    check_random_configs(for_text(GEMM_QUANT, text), variant, problems, rng, each=2)


@pytest.mark.gpu
@pytest.mark.parametrize(("variant", "config"), [("wgmma", {"TILE_M": 16, "TEAMS": 2}), ("mma", {})])
def test_it_runs_once_after_the_partial_sums_meet(variant, config):
    manifest, problem = for_text(GEMM_QUANT, "bias_gelu"), PROBLEM | {"biased": 1}
    case = case_here(manifest, problem, variant)
    plan = make_plan(case, entry(manifest, problem, variant, SPLIT_K=4, **config).candidate)
    gpu_worker().load(case)
    with CompilerPool(1) as pool:
        assert gpu_worker().check(CompiledConfig(plan, pool.cubins(plan))) is None


@pytest.mark.gpu
def test_the_tuner_rejects_an_epilogue_that_drops_its_bias():
    right = for_text(GEMM_QUANT, "bias_gelu")
    [(name, header)] = right.headers
    both = f"#ifdef TILE_M\n{header.replace('op::add_(acc, in[0])', 'acc')}\n#else\n{header}\n#endif\n"
    assert verdict_on(replace(right, headers=((name, both),)), PROBLEM, "mma").cause == "wrong_value"
