"""These tests check the routing's reference against transformers' routers, and the kernel against the reference."""

from importlib import import_module

import numpy as np
import pytest
from support import rounded, to_device, to_host
from support.gpu_checks import verdict_on

from kernelctl import ops
from kernelctl.errors import InputError
from kernelctl.kernels.moe_route.reference import route
from kernelctl.spec.manifest.reader import load_manifest

INF, NAN = np.inf, np.nan
PLAIN = {"scoring": "softmax", "groups": 1, "top_groups": 1, "renormalize": True, "scale": 1.0}
V3 = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}
V2 = {"groups": 8, "top_groups": 3, "renormalize": False, "scale": 16.0}


def expected(logits, top_k, **options):
    return route(np.asarray(logits), top_k=top_k, **PLAIN | options)


@pytest.mark.parametrize(
    ("model", "router", "fields", "options"),
    [
        ("mixtral", "MixtralTopKRouter", {}, {}),
        ("qwen3_moe", "Qwen3MoeTopKRouter", {"norm_topk_prob": False}, {"renormalize": False}),
        ("gpt_oss", "GptOssTopKRouter", {}, {}),
        ("deepseek_v3", "DeepseekV3TopkRouter", {}, V3),
        ("deepseek_v4", "DeepseekV4TopKRouter", {}, {"scoring": "sqrtsoftplus", "scale": 1.5}),
        (
            "deepseek_v2",
            "DeepseekV2TopkRouter",
            {"topk_method": "group_limited_greedy", "n_group": 8, "topk_group": 3, "routed_scaling_factor": 16.0},
            V2,
        ),
    ],
)
def test_the_reference_routes_as_transformers_does(model, router, fields, options):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(model, hidden_size=128, num_experts_per_tok=4, **fields)
    layer = getattr(import_module(f"transformers.models.{model}.modeling_{model}"), router)(config)
    torch.manual_seed(0)
    bias = getattr(layer, "e_score_correction_bias", None)
    with torch.no_grad():
        layer.weight.normal_(0, 0.1)
        bias = None if bias is None else bias.normal_(0, 0.05).numpy()
        logits, weights, ids = (each.numpy() for each in layer(torch.randn(50, 128)))

    ours = expected(logits, 4, bias=bias, **options)
    dense = np.zeros((2, *logits.shape))
    np.put_along_axis(dense[0], ids, weights, 1)
    np.put_along_axis(dense[1], ours["ids"], ours["weights"], 1)
    np.testing.assert_allclose(*dense, rtol=1e-5)


def test_the_reference_breaks_ties_by_index_and_counts_nan_as_minus_infinity():
    result = expected([[1, 5, 5, 5], [NAN, -INF, 3, NAN], [NAN] * 4, [0, INF, 9, INF], [-0.0, 0, -1, -1]], 2)
    assert result["ids"].tolist() == [[1, 2], [2, 0], [0, 1], [1, 3], [0, 1]]
    assert result["weights"].tolist() == [[0.5, 0.5], [1, 0], [0, 0], [0.5, 0.5], [0.5, 0.5]]


def test_the_reference_leaves_open_only_what_rounding_decides():
    logits = [[0, 0, -9], [1e-7, 0, -9], [1e-3, 0, -9]]
    assert expected(logits, 1, scoring="sigmoid", bias=np.ones(3))["marks(ids)"].tolist() == [[0], [1], [0]]
    assert not expected(logits, 1, scoring="sigmoid")["marks(ids)"].any()


@pytest.mark.parametrize(
    ("experts", "top_k", "options", "message"),
    [
        (8, 9, {}, "top_k must be from 1 to 32, and at most"),
        (8, 0, {}, "top_k must be from 1"),
        (8, 3, {"groups": 4, "top_groups": 1}, "at most the number of experts that can be chosen"),
        (257, 8, {"groups": 8, "top_groups": 4}, "divide the number of experts"),
        (64, 8, {"groups": 8}, "give top_groups too"),
        (64, 8, {"groups": 2, "top_groups": 3}, "top_groups must be from 1 to groups"),
        (1025, 8, {}, "there can be 1024 experts"),
        (8, 2, {"scoring": "sigmod"}, "sigmoid"),
        (8, 2, {"out": 1}, "a pair of"),
    ],
)
def test_bad_arguments_are_refused(fake, experts, top_k, options, message):
    with pytest.raises(InputError, match=message):
        ops.moe_route(to_device(np.zeros((3, experts))), top_k, **options)


def test_no_tokens_give_empty_outputs(any_driver):
    ids, weights = ops.moe_route(to_device(np.zeros((0, 64)), "bf16"), 6)
    assert (ids.shape, ids.dtype, weights.shape, weights.dtype) == ((0, 6), "int32", (0, 6), "float32")


def awkward_logits(rng, experts):
    """Return random rows, then rows with many ties, with huge values, and with values that are no numbers."""
    logits = rng.normal(0, 2, (67, experts))
    logits[40:50] = rng.integers(-1, 2, (10, experts))
    logits[50:53] *= 15
    for row, value in enumerate([NAN, -INF, INF] * 3, 53):
        logits[row, rng.random(experts) < (0.1, 0.5, 0.98)[(row - 53) // 3]] = value
    logits[62:] = np.array([NAN, -INF, INF, 0, -0.0])[:, None]
    return logits


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "scoring", "bias_type"),
    [
        ("bf16", "softmax", None),
        ("f32", "softmax", "f32"),
        ("f32", "sigmoid", "f32"),
        ("bf16", "sigmoid", "bf16"),
        ("f16", "sigmoid", None),
        ("f16", "sqrtsoftplus", "f16"),
    ],
)
def test_the_kernel_agrees_with_the_reference(dtype, scoring, bias_type):
    rng = np.random.default_rng(0)
    shapes = [(experts, min(experts, 8), 1, 1) for experts in (1, 8, 60, 128, 257, 384, 512)]
    shapes += [(1024, 32, 1, 1), (256, 8, 8, 4), (160, 6, 8, 3), (21, 7, 3, 1), (1024, 22, 32, 5), (96, 4, 12, 12)]
    for index, (experts, top_k, groups, top_groups) in enumerate(shapes * 2):
        options = {"scoring": scoring, "groups": groups, "top_groups": top_groups, "scale": 2.5}
        options["renormalize"] = index < len(shapes)
        logits = rounded(awkward_logits(rng, experts), dtype)
        bias = rounded(rng.normal(0, 0.05, experts), bias_type) if bias_type else None
        strides = [None, (experts + 3, 1), (1, 70)][index % 3]
        given = to_device(logits, dtype, strides)
        ids, weights = map(
            to_host, ops.moe_route(given, top_k, bias=bias_type and to_device(bias, bias_type), **options)
        )

        wanted = expected(logits, top_k, bias=bias, **options)
        decided = wanted["marks(ids)"][:, 0] == 0
        assert decided.mean() > 0.8
        assert all(len(set(row) & set(range(experts))) == top_k for row in ids.tolist())
        np.testing.assert_array_equal(ids[decided], wanted["ids"][decided], str(options))
        np.testing.assert_allclose(weights[decided], wanted["weights"][decided], 1e-5, 1e-30, err_msg=str(options))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "problem",
    [
        {"tokens": 4099, "experts": 128, "top_k": 8},
        {"tokens": 4099, "experts": 256, "top_k": 8, "groups": 8, "top_groups": 4, "scoring": "sigmoid", "biased": 1},
    ],
)
def test_the_default_config_passes_the_tuners_check(problem):
    assert verdict_on(load_manifest("moe_route"), problem, "warp") is None
