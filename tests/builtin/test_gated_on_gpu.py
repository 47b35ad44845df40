"""These tests cover what the gated epilogues compute on a GPU."""

from dataclasses import replace

import numpy as np
import pytest
from support import rounded, to_device, to_host
from support.epilogues import GATED_EVERY_FORM, GATES, gated
from support.gpu_checks import case_here, check_config, gpu_worker, verdict_on
from support.quantized import GEMM_QUANT, matrix_of_layer, random_layer

from kernelctl import ops
from kernelctl.measure.results import Fault
from kernelctl.measure.worker.timer import FINAL
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.manifest.specialize import for_text

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*using a config tuned for")]
GEMM, FP8 = load_manifest("gemm"), load_manifest("gemm_fp8")
NO_D = "wide: f32 = gate - 2 * up"
ANY, EIGHTS = (328, 333, 342, 3), (328, 8)  # values of I


def tile(variant, m, n, stages, cluster_m=1, cluster_n=1, **more):
    cluster = {"CLUSTER_M": cluster_m} | ({"CLUSTER_N": cluster_n} if cluster_n else {})
    return {"variant": variant, "TILE_M": m, "TILE_N": n, "STAGES": stages, **cluster, **more}


SMALL_MMA = {"variant": "mma", "TILE_M": 16, "TILE_N": 64, "WARP_M": 16, "WARP_N": 32}
CONFIGS = [
    (GEMM, "gated_silu", tile("wgmma", 128, 256, 4, 2), ANY, {"batch": 2}),
    (GEMM, "gated_swiglu_oai_bias", tile("wgmma", 128, 144, 5, 1, 2), ANY, {"dtype": "f16"}),
    (GEMM, "gated_gelu_tanh_bias", tile("wgmma", 128, 128, 4, PINGPONG=1), ANY, {}),
    (GEMM, "gated_silu", tile("wgmma", 64, 32, 8, SPLIT_K=3), ANY, {"m": 40}),
    (GEMM, "gated_relu2", tile("wgmma", 128, 256, 4), EIGHTS, {"layout": "nn", "batch": 2}),
    (GEMM, "gated_silu", tile("wgmma", 128, 256, 4, 2), EIGHTS, {"layout": "tn"}),
    (GEMM, "gated_gelu", tile("wgmma", 64, 112, 6, 2), ANY, {"dtype": "tf32"}),
    (GEMM, GATED_EVERY_FORM, tile("wgmma", 256, 96, 3), EIGHTS, {"batch": 2}),
    (GEMM, "gated_silu", tile("wgmma_swapped", 8, 64, 8, SPLIT_K=4), EIGHTS, {"m": 5}),
    (GEMM, "gated_gelu_tanh_bias", tile("wgmma_swapped", 224, 128, 4, 2), EIGHTS, {"batch": 2}),
    (GEMM, GATED_EVERY_FORM, tile("wgmma_swapped", 48, 256, 4, 1, 2), EIGHTS, {}),
    (GEMM, "gated_gelu", tile("wgmma_swapped", 64, 64, 6), EIGHTS, {"dtype": "tf32"}),
    (GEMM, "gated_silu", tile("wgmma_stream_k", 128, 256, 4, 2), ANY, {"k": 2064}),
    (GEMM, "gated_gelu_tanh_bias", {"variant": "mma", "SPLIT_K": 2}, ANY, {"batch": 2}),
    (GEMM, "gated_relu2", SMALL_MMA | {"TILE_M": 32}, EIGHTS, {"layout": "nn"}),
    (GEMM, GATED_EVERY_FORM, {"variant": "mma", "WARP_M": 32, "WARP_N": 64}, EIGHTS, {}),
    (GEMM, "gated_gelu", {"variant": "ffma"}, ANY, {"dtype": "f32"}),
    (GEMM, "gated_gelu_tanh_bias", {"variant": "gemv", "TILE_N": 8}, ANY, {"dtype": "f32", "m": 7}),
    (GEMM, GATED_EVERY_FORM, {"variant": "gemv"}, (328, 4), {"dtype": "f32", "m": 3, "layout": "nn", "batch": 2}),
    (GEMM, "gated_silu", {"variant": "simt", "TILE_M": 16, "TILE_N": 32}, ANY, {"layout": "tn", "k": 77}),
    (GEMM, GATED_EVERY_FORM, {"variant": "simt", "TILE_M": 64, "TILE_N": 128}, ANY, {"batch": 2}),
    (FP8, "gated_silu", tile("wgmma", 128, 256, 3, 2), (384, 640), {}),
    (FP8, "gated_silu", tile("wgmma", 128, 144, 4), EIGHTS, {}),
    (FP8, "gated_gelu_tanh_bias", tile("wgmma", 64, 192, 4, SPLIT_K=2), (352, 32), {"m": 40}),
    (FP8, "gated_silu", tile("wgmma_swapped", 16, 64, 8, 1, None, SPLIT_K=3), EIGHTS, {"m": 13}),
    (FP8, NO_D, tile("wgmma_swapped", 80, 256, 4, 2, None), EIGHTS, {}),
    (FP8, "gated_silu", tile("wgmma_stream_k", 128, 256, 4, 2, STORE_BUFFERS=1), (384, 640), {"k": 4112}),
    (GEMM_QUANT, "gated_silu", {"variant": "few_rows"}, ANY, {"m": 13, "biased": 1}),
    (GEMM_QUANT, "gated_silu", {"variant": "wgmma_stream_k"}, ANY, {"k": 2064}),
    (GEMM_QUANT, "gated_silu", {"variant": "wgmma_staged"}, EIGHTS, {"k": 2064}),
    (GEMM_QUANT, "gated_silu", {"TILE_M": 8, "TEAMS": 2, "SPLIT_K": 2}, ANY, {"m": 13, "biased": 1}),
    (GEMM_QUANT, GATED_EVERY_FORM, {"TILE_M": 48, "SLABS": 2}, ANY, {}),
    (GEMM_QUANT, "gated_silu", {"variant": "mma", "SPLIT_K": 2}, ANY, {"biased": 1, "permuted": 1, "zeros": 1}),
    (GEMM_QUANT, "gated_swiglu_oai", {"TILE_M": 16}, EIGHTS, {"weight_format": "mxfp4", "k": 576, "biased": 1}),
]


@pytest.mark.parametrize(
    ("base", "text", "config", "widths", "values"),
    CONFIGS,
    ids=[
        f"{base.name}-{'-'.join(map(str, [*config.values(), *more.values()]))}" for base, _, config, _, more in CONFIGS
    ],
)
def test_each_kind_of_tile_passes_the_reference_on_ragged_shapes(base, text, config, widths, values):
    problems = [{"m": 296, "n": 2 * width, "k": 528} | values for width in widths]
    check_config(for_text(base, text), config, problems, [None] if "SPLIT_K" in config else [None, 4])


@pytest.mark.parametrize("activation", GATES)
def test_each_activation_matches_numpy(activation):
    rng = np.random.default_rng(0)
    shapes = (2, 35, 64), (2 * 171, 64), (2 * 171,)
    x, weight, bias = (rounded(rng.normal(size=shape), "f16") for shape in shapes)  # sums reach well past 7
    got = ops.gemm(to_device(x, "f16"), to_device(weight, "f16"), epilogue=f"gated_{activation}", bias=to_device(bias))
    product = x @ weight.T + bias
    slack = 2**-11 * abs(np.prod(np.split(product, 2, -1), axis=0)) if activation == "gelu_tanh" else 0  # its tanh
    want = gated(activation, product)
    assert np.all(abs(to_host(got) - want) <= 2**-11 * abs(want) + slack + 1e-3)


def test_fp8_takes_each_halfs_own_scales():
    case_here(FP8, {"m": 8, "n": 16, "k": 16})
    rng = np.random.default_rng(1)
    a, b = (rng.integers(-2, 3, shape) for shape in ((20, 256), (2 * 200, 256)))
    a_scales, b_scales = (2.0 ** rng.integers(-4, 0, shape) for shape in ((20, 2), (4, 2)))
    product = (a * a_scales.repeat(128, 1)) @ (b * b_scales.repeat(128, 0)[: len(b)].repeat(128, 1)).T
    operands = (to_device(a, "e4m3"), to_device(a_scales)), (to_device(b, "e4m3"), to_device(b_scales))
    got = ops.gemm_fp8(*operands, epilogue="gated_silu")
    np.testing.assert_allclose(to_host(got), gated("silu", product), rtol=2**-8 + 2**-16, atol=1e-6)


def test_a_quantized_layer_matches_numpy():
    rng = np.random.default_rng(2)
    for width in (1, 37, 64, 100):
        layer = replace(random_layer(rng, 2 * width), bias=rounded(rng.normal(size=2 * width), "f16"))
        x = rounded(rng.normal(size=(9, len(layer.codes))) / 4, "f16")
        weight = ops.QuantizedWeight.from_layer(layer, "f16", gated=True).cuda()
        got = ops.gemm_quant(to_device(x, "f16"), weight, epilogue="gated_silu")
        want = gated("silu", x @ rounded(matrix_of_layer(layer, "f16"), "f16") + layer.bias)
        np.testing.assert_allclose(to_host(got), want, rtol=2**-11, atol=1e-3)


@pytest.mark.parametrize(("right", "wrong"), [("acc.gate", "acc.up"), ("in[1]", "in[0]")], ids=["sum", "bias"])
def test_the_tuner_rejects_an_epilogue_that_takes_the_wrong_half(right, wrong):
    manifest = for_text(GEMM, "gated_gelu_tanh_bias")
    [(name, header)] = manifest.headers
    assert right in header
    both = f"#ifdef TILE_M\n{header.replace(right, wrong)}\n#else\n{header}\n#endif\n"
    problem = {"m": 16, "n": 256, "k": 4096}
    assert verdict_on(replace(manifest, headers=((name, both),)), problem, "mma").cause == "wrong_value"
    assert verdict_on(manifest, problem, "mma") is None


def test_the_peer_passes_its_reference():
    pytest.importorskip("torch")
    manifest = for_text(GEMM, "gated_swiglu_oai_bias")
    gpu_worker().load(case_here(manifest, {"m": 64, "n": 6840, "k": 256}, "mma"))
    result = gpu_worker().enter(manifest.peers["cublas_then_inductor"], FINAL)
    assert not isinstance(result, Fault), result
