"""These tests cover per-layer settings, stacking, and configs that disagree with their tensors. None needs torch."""

import copy
import hashlib
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import float8_e4m3fn
from support import TESTS, to_device, to_host
from support.checkpoints import floats, matrix_of, save, scaled
from support.properties import examples
from support.quantized import gptq, stream

from kernelctl import InputError, ops

GROUP = "config_groups.a"


def packed(k=128, n=24, bits=4):
    """Return a layer of compressed-tensors with act-order, as its early releases wrote, its config, and its matrix."""
    rng = np.random.default_rng(0)
    codes, zeros = (rng.integers(1 << bits, size=(n, size)) for size in (k, k // 32))
    scales, groups = rng.uniform(1, 2, zeros.shape).astype("f2"), rng.permutation(np.arange(k, dtype="i4") // 32)
    tensors = {"weight_packed": stream(codes.T, bits).T, "weight_shape": np.array([n, k]), "weight_scale": scales}
    tensors |= {"weight_zero_point": stream(zeros, bits), "weight_g_idx": groups}
    weights = {"num_bits": bits, "strategy": "group", "group_size": 32, "symmetric": False, "actorder": "group"}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": []}
    config["config_groups"] = {"a": {"targets": ["Linear"], "weights": weights}}
    return tensors, config, (codes - zeros[:, groups]) * scales[:, groups].astype("f8")


def fp8(scale=0.5, input_scale=2):
    weight = np.random.default_rng(0).normal(size=(8, 16)).astype(float8_e4m3fn)
    tensors = {"weight": weight, "weight_scale": np.array(scale, "f4"), "input_scale": np.array(input_scale, "f4")}
    return tensors, {"quant_method": "fp8", "activation_scheme": "static"}, weight.astype("f8") * scale


def with_setting(config, path, value):
    *outer, last = path.split(".")
    inner = config = copy.deepcopy(config)
    for name in outer:
        inner = inner[name]
    inner[last] = value
    return config


def test_gptqmodels_settings_for_each_layer():
    checkpoint = ops.Checkpoint(TESTS / "packers/gptqmodel_dynamic")
    weights = {name: checkpoint.read(name, dtype="f16") for name in checkpoint.quantized_layers}
    matrices = {name: matrix_of(weight).T.astype("f2") + 0 for name, weight in weights.items()}
    digests = {name: hashlib.sha256(matrix.tobytes()).hexdigest() for name, matrix in matrices.items()}
    assert digests == json.loads((checkpoint.folder / "digests.json").read_text())
    assert {bits for weight in weights.values() for bits in range(9) if weight.problem.get(f"rows{bits}")} == {
        2,
        3,
        4,
        8,
    }
    assert isinstance(checkpoint.read("model.layers.1.mlp.up_proj"), ops.DenseWeight)


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_compressed_tensors_with_act_order(bits):
    tensors, config, want = packed(bits=bits)
    assert np.array_equal(matrix_of(ops.read_quantized(save({"layer": tensors}, config), "layer")), want)


def test_the_settings_of_a_multimodal_model_may_be_in_its_text_config():
    tensors, config, want = packed()
    folder = save({"layer": tensors}, text_config={"quantization_config": config})
    assert np.array_equal(matrix_of(ops.read_quantized(folder, "layer")), want)


def test_the_type_of_activations_is_the_configs_or_else_the_tensors():
    tensors, config, _ = packed()
    for stated, want in [({}, "f16"), ({"torch_dtype": "bfloat16"}, "bf16"), ({"dtype": "float32"}, "f16")]:
        assert ops.Checkpoint(save({"layer": tensors}, config, **stated)).read("layer").problem["dtype"] == want


@pytest.mark.parametrize(
    "config", [{"model_type": "gpt2"}, {"model_type": "captioner", "decoder": {"model_type": "gpt2"}}]
)
def test_gpt2_stores_its_layers_transposed(config):
    layers = {name: {"weight": np.arange(4, dtype="f4").reshape(2, 2)} for name in ("h.0.attn.c_proj", "lm_head")}
    weight = ops.Checkpoint(save(layers, **config)).read(list(layers))
    assert matrix_of(weight).tolist() == [[0, 2], [1, 3], [0, 1], [2, 3]]


def test_stacked_fp8_keeps_each_layers_scale(fake):
    (a, config, first), (b, _, second) = fp8(), fp8(scale=3)
    checkpoint = ops.Checkpoint(save({"a": a, "b": b | {"bias": np.ones(8, "f2")}, "c": fp8(input_scale=4)[0]}, config))
    weight = checkpoint.read(["a", "b"], dtype="bf16")
    assert np.array_equal(matrix_of(weight), np.vstack([first, second]))
    assert (weight.input_scale.tolist(), floats(weight.bias, "bf16").tolist()) == ([2], [0] * 8 + [1] * 8)
    assert (weight.cuda().data.shape, weight.cuda().scales.shape) == ((16, 16), (16, 1))
    with pytest.raises(InputError, match="c cannot be stacked with a: their input scales differ"):
        checkpoint.read(["a", "c"])
    with pytest.raises(InputError, match="a is a weight for gemm_w8a8, not gemm_quant"):
        ops.read_quantized("checkpoint", "a")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*using a config")
@pytest.mark.parametrize("kind", ["dense", "blocks", "channels"])
def test_unpacked_weights_go_to_their_operators(kind):
    """The tokens are rows of the identity, which quantise exactly, so the result is the matrix."""
    rng, x = np.random.default_rng(0), to_device(np.eye(256), "bf16")
    values, scales = rng.normal(size=(136, 256)).astype(float8_e4m3fn), rng.uniform(1, 9, (136, 1)).astype("f4")
    scales = scales[:4].reshape(2, 2) if kind == "blocks" else scales
    want, config = scaled(values.astype("f4"), scales), {"quant_method": "fp8"}
    tensors = {"weight": want} if kind == "dense" else {"weight": values, "weight_scale": scales}
    config["weight_block_size"] = [128, 128] if kind == "blocks" else None
    w = ops.Checkpoint(save({"layer": tensors}, config)).read("layer").cuda()
    if kind == "dense":
        y = ops.gemm(x, w.data)
    elif kind == "blocks":
        y = ops.gemm_fp8(ops.quantize_fp8(x), (w.data, w.scales))
    else:
        y = ops.gemm_w8a8(ops.quantize_w8a8(x, w.weight_type), (w.data, w.scales), bias=w.bias)
    np.testing.assert_allclose(to_host(y), want.T, rtol=1.001 / 256)


def test_a_gate_and_an_up_stack_in_turn():
    made = {name: gptq(np.random.default_rng(0), n=n, desc_act=True) for name, n in [("g", 32), ("u", 32), ("x", 64)]}
    made["u"][0]["scales"] *= 2
    made["other"] = gptq(np.random.default_rng(1), n=32, desc_act=True)
    folder = save({name: each[0] for name, each in made.items()}, made["g"][1])
    matrix = matrix_of(ops.read_quantized(folder, ["g", "u"], gated=True))
    assert np.array_equal(matrix[0::2], made["g"][2].T)
    assert np.array_equal(matrix[1::2], 2 * made["g"][2].T)
    for layers, message in [
        (["g", "x"], "two of one shape"),
        (["g", "other"], "act-order differ"),
        (["g", "v"], "unknown layer 'v'"),
        ([], r"unknown layer \[\]"),
    ]:
        with pytest.raises(InputError, match=message):
            ops.read_quantized(folder, layers, gated=True)


def test_rounding_at_load_leaves_quantised_layers_alone():
    (tensors, config, want), matrix = packed(), np.random.default_rng(1).normal(size=(8, 64)).astype("f2")
    checkpoint = ops.Checkpoint(save({"a": tensors, "b": {"weight": matrix}}, config))
    assert np.array_equal(matrix_of(checkpoint.read("a", dtype="f16", bits=8)), want)
    assert np.array_equal(checkpoint.read("b", dtype="f16", bits=8).data, ops.quantize_weight(matrix, 8).data)


ROTATION = {"config_groups": {"R4": {"apply": [{"location": "weight_input"}, {"location": "input"}]}}}


@pytest.mark.parametrize(
    ("make", "setting", "changes", "message"),
    [
        (packed, (f"{GROUP}.weights.num_bits", 8), {}, r"weight_packed must have shape \[24, 32\] .*8 bits"),
        (packed, (f"{GROUP}.weights.num_bits", 1), {}, "num_bits is 1"),
        (packed, (f"{GROUP}.weights.group_size", 64), {}, "weight_zero_point must have shape .*groups of 64"),
        (packed, (f"{GROUP}.weights.symmetric", True), {}, "weight_zero_point is not all 0"),
        (packed, (f"{GROUP}.weights.strategy", "block"), {}, "config_groups.a.weights.strategy is 'block'"),
        (packed, (f"{GROUP}.format", "nvfp4-pack-quantized"), {}, "a.format is 'nvfp4-pack-quantized'"),
        (
            packed,
            ("config_groups", {"a": {"targets": ["re:other"]}, "b": {}}),
            {},
            "none of the config's config_groups has it",
        ),
        (packed, (f"{GROUP}.targets", ["re:("]), {}, "is no regular expression"),
        (packed, ("ignore", ["re:lay"]), {}, "the config's ignore has 're:lay'"),
        (packed, ("format", "marlin-24"), {}, "format is 'marlin-24'"),
        (packed, ("transform_config", ROTATION), {}, "transform 'R4' rotates activations"),
        (packed, None, {"weight_g_idx": None}, "weight_g_idx is missing"),
        (packed, None, {"weight_g_idx": np.zeros(128, "i4")}, "weight_g_idx must put 32 rows in each of 4"),
        (packed, None, {"weight_zero_point": None}, "weight_zero_point is missing"),
        (packed, None, {"weight_global_scale": np.ones(1, "f4")}, "weight_global_scale cannot be run beside"),
        (lambda: packed(bits=3), None, {"weight_packed": np.ones((24, 13), "i4")}, r"must have shape \[24, 12\]"),
        (fp8, ("weight_block_size", [64, 64]), {}, r"weight_block_size is \[64, 64\]"),
        (fp8, ("quant_method", "fbgemm_fp8"), {}, "quant_method is 'fbgemm_fp8'"),
        (fp8, None, {"weight": np.ones((8, 16), "f2")}, "weight must be F8_E4M3, not F16"),
        (fp8, None, {"weight_scale": None}, "weight_scale_inv is missing"),
        (fp8, None, {"weight_scale": np.ones((1, 8), "f4")}, "weight_scale must have one element or"),
        (fp8, None, {"input_scale": np.zeros(1, "f4")}, "input_scale must be positive"),
        (lambda: gptq(np.random.default_rng(0)), ("dynamic", {"-:lay": {}}), {}, "says that it is not quantised"),
        (lambda: gptq(np.random.default_rng(0)), ("dynamic", {"lay": {"bits": 5}}), {}, "bits is 5"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(make, setting, changes, message):
    tensors, config, _ = make()
    tensors = {name: value for name, value in (tensors | changes).items() if value is not None}
    checkpoint = ops.Checkpoint(save({"layer": tensors}, with_setting(config, *setting) if setting else config))
    with pytest.raises(InputError, match=f"^checkpoint: layer\\.(?=.*{message})"):
        checkpoint.read("layer")


def test_an_unknown_method_is_not_taken_for_a_model_with_no_quantised_layers():
    checkpoint = ops.Checkpoint(save({"layer": {"W_q": np.ones((8, 8), "u1")}}, {"quant_method": "hqq"}))
    with pytest.raises(InputError, match="quant_method is 'hqq'"):
        _ = checkpoint.quantized_layers


_LEAVES = st.none() | st.booleans() | st.integers(-2, 130) | st.sampled_from(["", "re:[", "Linear", "group", "float"])
_KEYS = st.sampled_from(["a", "apply", "config_groups", "location", "num_bits", "strategy", "targets", "weights"])
_PATHS = ["quant_method", "format", "ignore", "config_groups", "transform_config", GROUP]
_PATHS += [f"{GROUP}.{name}" for name in ("targets", "weights", "input_activations", "format")]
_PATHS += [
    f"{GROUP}.weights.{name}" for name in ("num_bits", "type", "strategy", "group_size", "symmetric", "actorder")
]


@examples(200)
@given(st.sampled_from(_PATHS), st.recursive(_LEAVES, lambda x: st.lists(x) | st.dictionaries(_KEYS, x), max_leaves=4))
def test_any_setting_gives_the_right_matrix_or_a_clear_error(path, value):
    tensors, config, want = packed()
    try:
        weight = ops.read_quantized(save({"layer": tensors}, with_setting(config, path, value)), "layer")
    except InputError as error:
        assert "layer.weight" in str(error)
    else:
        assert np.array_equal(matrix_of(weight), want)
