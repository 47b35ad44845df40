"""These tests cover MXFP4 in gemm_quant and dequantize: its packing, its code, and on a GPU, its results."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import entry, rounded, to_device, to_host
from support.checkpoints import matrix_of, random_mxfp4
from support.disassembly import disassemble
from support.properties import examples
from support.quantized import DEQUANTIZE, GEMM_QUANT

import kernelctl
from kernelctl import InputError, ops
from kernelctl.compiler.pool import CompilerPool
from kernelctl.compiler.request import RequestBuilder
from kernelctl.device.context import context_for
from kernelctl.measure.worker.gpu_worker import CompiledConfig, GpuWorker
from kernelctl.spec.document import DocValue
from kernelctl.spec.plan import make_plan, units_of
from kernelctl.spec.problem import Case, read_problem
from kernelctl.spec.space import defaults
from kernelctl.spec.target import find_target

from_mxfp4 = ops.QuantizedWeight.from_mxfp4


def case_of(manifest, gpu, **values):
    return Case.nominal(manifest, read_problem(manifest, DocValue(values, "test")), gpu)


@examples(25)
@given(st.integers(1, 150), st.integers(1, 13))
def test_any_shape_packs_to_what_a_lane_decodes_and_meets_the_manifest(n, groups):
    blocks, scales, matrix = random_mxfp4(np.random.default_rng(n), n, 32 * groups, exponents=(0, 139))
    weight = from_mxfp4(blocks, scales)
    assert np.array_equal(matrix_of(weight), matrix)
    assert np.array_equal(from_mxfp4(blocks.reshape(n, -1), scales, dtype="f16").data, weight.data)
    case = case_of(GEMM_QUANT, find_target("sm90").card, m=1, **weight.problem)
    case.check_contract()
    assert case.layouts["weight"].shape == weight.data.shape


def test_bad_blocks_and_scales_are_refused():
    blocks, scales, _ = random_mxfp4(np.random.default_rng(0), 9, 64)
    for arguments, message in [
        ((blocks, scales | 255), "scales has an exponent of 255"),
        ((blocks, scales.astype("f4")), "must be uint8, not float32"),
        ((blocks[:, :1], scales), r"scales must be \[N, K / 32\]"),
        ((blocks[:0], scales[:0]), r"scales must be \[N, K / 32\]"),
    ]:
        with pytest.raises(InputError, match=message):
            from_mxfp4(*arguments)
    with pytest.raises(InputError, match="has 9 outputs"):
        from_mxfp4(blocks, scales, gated=True)
    with pytest.raises(InputError, match="MXFP4 has the layout of 4-bit rows in order"):
        case_of(GEMM_QUANT, find_target("sm90").card, m=1, n=8, k=128, weight_format="mxfp4", zeros=1).check_contract()


def test_it_borrows_the_config_of_integers(fake):
    kernel, sizes = kernelctl.load("gemm_quant"), {"m": 16, "n": 4096, "k": 4096}
    borrowed = kernel.explain(**sizes, weight_format="mxfp4")
    assert (borrowed["source"], borrowed["config"]) == ("borrowed", kernel.explain(**sizes, group=64)["config"])


@pytest.mark.parametrize(("variant", "target", "dtype"), [("wgmma", "sm90", "bf16"), ("mma", "sm80", "f16")])
def test_it_compiles_cleanly_with_one_multiplication_for_a_pair_of_bf16(variant, target, dtype):
    chosen = entry(GEMM_QUANT, {"m": 16, "n": 256, "k": 4096, "dtype": dtype, "weight_format": "mxfp4"}, variant)
    cubin = RequestBuilder().build(list(units_of(GEMM_QUANT, chosen.candidate, chosen.problem, target))[-1])
    assert (cubin.resources.spill_bytes, cubin.resources.stack_bytes, cubin.resources.notes) == (0, 0, ())
    if dtype == "bf16":  # a block's 32 pairs, and the first half of them again before the loop
        assert len(re.findall(r"(HMUL2|HFMA2\S*)\.BF16", disassemble(cubin))) == 48


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "least"), [("bf16", 20), ("f16", 0)])
def test_every_code_and_exponent_decodes_exactly(dtype, least):
    blocks, scales, matrix = random_mxfp4(np.random.default_rng(1), 203, 2880, exponents=(least, 139))
    got = to_host(ops.dequantize(from_mxfp4(blocks, scales, dtype=dtype).cuda()))
    assert np.array_equal(got, rounded(matrix, dtype))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*using a config")
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_products_match_float64(dtype):
    rng, tolerance = np.random.default_rng(2), GEMM_QUANT.tolerance["y"]
    for m, n, k in [(1, 2880, 2880), (19, 70, 96), (300, 520, 416)]:
        blocks, scales, matrix = random_mxfp4(rng, n, k, exponents=(120, 130))
        x, bias = rounded(rng.normal(size=(m, k)), dtype), rounded(rng.normal(0, 50, n), dtype)
        weight = from_mxfp4(blocks, scales, dtype=dtype).cuda()
        got = to_host(ops.gemm_quant(to_device(x, dtype), weight, bias=to_device(bias, dtype)))
        want, scope = x @ matrix.T + bias, {"k": k, "dtype": dtype}
        assert np.all(abs(got - want) <= tolerance.relative(scope) * abs(want) + tolerance.of_scale(scope) * want.std())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_every_variant_and_dequantize_pass_the_tuners_check(dtype):
    gpu, gpu_worker = context_for().card.gpu, GpuWorker()
    sizes = {"n": 333, "k": 1056, "dtype": dtype, "weight_format": "mxfp4"}
    product = case_of(GEMM_QUANT, gpu, m=21, biased=1, **sizes)
    configs = [("mma", {"SPLIT_K": 3}), ("wgmma", {"TILE_M": 32, "TEAMS": 2, "SPLIT_K": 2}), ("wgmma_stream_k", {})]
    configs += [("few_rows", {"TILE_N": columns}) for columns in (16, 32, 64)]
    trials = [
        (product, entry(GEMM_QUANT, product.problem, variant, gpu, **config).candidate)
        for variant, config in configs
        if gpu.target in GEMM_QUANT.variants[variant].targets
    ]
    with CompilerPool(1) as pool:
        for case, candidate in [*trials, (case_of(DEQUANTIZE, gpu, **sizes), defaults(DEQUANTIZE, gpu.target)[0])]:
            gpu_worker.load(case)
            plan = make_plan(case, candidate)
            assert gpu_worker.check(CompiledConfig(plan, pool.cubins(plan))) is None, str(candidate)
