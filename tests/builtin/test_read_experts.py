"""These tests read experts from checkpoints that are written from the formats' definitions, and on a GPU, run them."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from support import rounded, to_device, to_host
from support.checkpoints import matrices_of, matrix_of, random_mxfp4, save, scaled
from support.moe import SmallLayer
from support.quantized import awq, exl2, gptq

from kernelctl import InputError, ops

MODULE = "model.layers.0.mlp.experts"
COUNT, HIDDEN, WIDTH = 11, 256, 128  # with more than ten, the experts' names do not sort as their numbers do
QWEN, MIXTRAL = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


def dense(rng, k, n):
    weight = rng.normal(0, k**-0.5, (n, k)).astype(bfloat16)
    return {"weight": weight}, None, weight.astype("f8").T


def fp8(rng, k, n, blocks=True):
    weight = rng.normal(0, 64, (n, k)).astype(float8_e4m3fn)
    scales = (rng.uniform(1, 2, (-(-n // 128), -(-k // 128)) if blocks else (n, 1)) / 1024).astype("f4")
    config = {"quant_method": "fp8", "weight_block_size": [128, 128] if blocks else None}
    tensors = {"weight": weight, "weight_scale_inv" if blocks else "weight_scale": scales}
    return tensors, config, scaled(weight.astype("f8"), scales).T


def write(make, names=QWEN, count=COUNT, width=WIDTH, of_layer=lambda index, name: {}, settings=None, biased=False):
    """Return a folder of experts that are modules of their own, and their W1, its bias, W2 and its bias."""
    rng, modules, found = np.random.default_rng(0), {}, []
    for index in range(count):
        matrices, biases = [], []
        for name in names:
            k, n = (width, HIDDEN) if name == names[-1] else (HIDDEN, width * (2 if name == "gate_up_proj" else 1))
            tensors, config, matrix = make(rng, **{"k": k, "n": n, **of_layer(index, name)})
            biases.append(rng.normal(size=matrix.shape[1]).astype(bfloat16) * bfloat16(biased))
            modules[f"{MODULE}.{index}.{name}"] = tensors | ({"bias": biases[-1]} if biased else {})
            matrices.append(matrix.T)
        found.append((np.vstack(matrices[:-1]), np.hstack(biases[:-1]), matrices[-1], biases[-1]))
    return save(modules, config and config | (settings or {})), list(zip(*found, strict=True))


def assert_equal(experts, want):
    for got, each in zip(matrices_of(experts, HIDDEN), want, strict=True):
        assert np.array_equal(got, np.array(each, "f8"))


def outputs(w1, b1, w2, b2):
    """Return what each gated expert gives for one input, which does not depend on the order of its width."""
    gate, up = np.split(np.array(w1) @ np.linspace(-1, 1, HIDDEN) + np.array(b1, "f8"), 2, 1)
    return np.einsum("ehi,ei->eh", w2, np.tanh(gate) * up) + np.array(b2, "f8")


KINDS = {
    "bf16": (dense, {}, None),
    "block_fp8": (fp8, {}, None),
    "channel_fp8": (fp8, {"blocks": False}, None),
    "gptq_int4": (gptq, {"sym": True}, ("int4", 128, False)),
    "gptq_int8": (gptq, {"bits": 8, "group_size": 64}, ("int8", 64, True)),
    "gptq_int3": (gptq, {"bits": 3, "group_size": -1, "sym": True}, ("int4", 128, False)),
    "awq": (awq, {"group_size": 32}, ("int4", 32, True)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_weight(kind):
    make, options, packing = KINDS[kind]
    folder, want = write(make, count=3, of_layer=lambda *_: options, biased=True)
    experts = ops.read_experts(folder, MODULE)
    assert experts.dtype == ("f16" if packing else "bf16")
    assert_equal(experts, want)
    assert (experts.packing and (experts.packing.weight_type, *experts.packing[2:4])) == packing


@pytest.mark.parametrize("names", [QWEN, MIXTRAL, ("gate_up_proj", "down_proj"), ("up_proj", "down_proj")])
def test_each_naming_of_separate_experts(names):
    folder, want = write(dense, names, width=24)
    checkpoint = ops.Checkpoint(folder)
    assert (checkpoint.expert_layers, checkpoint.quantized_layers) == ([MODULE], [])
    assert_equal(checkpoint.read_experts(MODULE), want)


@pytest.mark.parametrize("bits", [4, 8])
def test_rounding_at_load_is_per_channel_and_is_that_of_stacked_tensors(bits):
    folder, (w1, _, w2, _) = write(dense, count=2, width=72, biased=True)
    experts = ops.read_experts(folder, MODULE, bits=bits)
    got = matrices_of(experts, HIDDEN)
    for found, matrices in ((got[0], w1), (got[2], w2)):
        assert np.array_equal(
            found, [matrix_of(ops.quantize_weight(each, bits, -1, dtype="bf16")) for each in matrices]
        )
    from_memory = ops.pack_experts(ops.read_experts(folder, MODULE), bits)
    assert all(np.array_equal(getattr(experts, n), getattr(from_memory, n)) for n in ("w1", "w2", "w1_bias", "w2_bias"))
    assert experts.packing == from_memory.packing


def write_gpt_oss(width=96):
    rng, tensors, want = np.random.default_rng(1), {}, []
    for name, n, k in (("gate_up_proj", 2 * width, HIDDEN), ("down_proj", HIDDEN, width)):
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"], matrices = random_mxfp4(rng, 3, n, k)
        tensors[f"{name}_bias"] = rng.normal(size=(3, n)).astype(bfloat16)
        order = np.arange(n).reshape(-1, 2).T.ravel() if name == "gate_up_proj" else np.arange(n)
        want += [matrices[:, order], tensors[f"{name}_bias"][:, order]]
    return save({MODULE: tensors}, {"quant_method": "mxfp4"}), want


def test_gpt_oss():
    folder, want = write_gpt_oss()
    experts = ops.read_experts(folder, MODULE)
    assert_equal(experts, want)
    assert (experts.gate_order, *experts.packing[:3]) == ("interleaved", "mxfp4", 96, 32)


def test_stacked_block_fp8():
    rng, tensors, want = np.random.default_rng(2), {}, []
    for name, k, n in (("gate_up_proj", HIDDEN, 2 * WIDTH), ("down_proj", WIDTH, HIDDEN)):
        layers, configs, matrices = zip(*(fp8(rng, k, n) for _ in range(3)), strict=True)
        tensors |= {name + key[6:]: np.stack([each[key] for each in layers]) for key in layers[0]}
        want += [np.swapaxes(matrices, 1, 2), np.zeros((3, n))]
    assert_equal(ops.read_experts(save({MODULE: tensors}, configs[0]), MODULE), want)


def test_layers_with_settings_of_their_own_are_packed_alike():
    own = {"bits": 8, "group_size": 32, "sym": False}
    folder, want = write(
        gptq,
        count=3,
        of_layer=lambda index, name: own if (index, name) == (1, "down_proj") else {"sym": True},
        settings={"dynamic": {r"+:.*\.1\.down_proj": own}},
    )
    experts = ops.read_experts(folder, MODULE, dtype="f16")
    assert_equal(experts, want)
    assert experts.packing[:4] == ("int8", WIDTH, 32, True)


def test_act_order_of_w2_moves_into_w1():
    folder, want = write(
        gptq,
        count=2,
        of_layer=lambda _, name: {"group_size": 32, "desc_act": name == "down_proj"},
        biased=True,
    )
    got = matrices_of(ops.read_experts(folder, MODULE, dtype="f16"), HIDDEN)
    assert not np.array_equal(got[2], want[2])
    np.testing.assert_allclose(outputs(*got), outputs(*want), rtol=1e-9)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (
            gptq,
            {"names": ("up_proj", "down_proj"), "of_layer": lambda *_: {"desc_act": True}},
            "0.up_proj.qweight .*act-",
        ),
        (gptq, {"of_layer": lambda *_: {"group_size": 16}}, "0.gate_proj.qweight .*no multiple of 32"),
        (lambda rng, k, n: exl2(rng, [(4, k)], n), {}, "0.up_proj cannot be stacked .* row permutations differ"),
        (fp8, {"width": 192}, "0.up_proj cannot be stacked .* N = 192 ends inside a block"),
        (dense, {"names": ("a", "b")}, "have a, b; expected gate_proj, up_proj, down_proj; or w1"),
        (dense, {"of_layer": lambda _, name: {"n": 8} if name == "up_proj" else {}}, "0.up_proj.weight must have the"),
        (dense, {"of_layer": lambda _, name: {"k": 8} if name == "down_proj" else {}}, "N = 256 and K = 128, to match"),
        (
            dense,
            {"of_layer": lambda index, name: {"k" if name == "down_proj" else "n": 8 + 8 * index}},
            r"1.gate_proj.weight has N and K of \(32, 256\)",
        ),
        (
            lambda rng, k, n, make: make(rng, k, n),
            {"of_layer": lambda index, _: {"make": fp8 if index else dense}},
            "1.gate_proj.weight is block FP8, but .*0.gate_proj is not quantised",
        ),
    ],
)
def test_experts_that_cannot_be_run_are_refused_by_name(make, options, message):
    with pytest.raises(InputError, match=message):
        ops.read_experts(write(make, count=2, **options)[0], MODULE)


def test_missing_and_doubtful_tensors_are_refused_by_name():
    w1, w2, layer = np.ones((2, 16, 8), "f2"), np.ones((2, 8, 8), "f2"), {"weight": np.ones((8, 8), "f2")}
    for modules, message in [
        ({f"{MODULE}.{index}.{name}": layer for index in (0, 2) for name in QWEN}, "1.gate_proj.weight is missing"),
        ({MODULE: {"gate_up_proj": w1, "down_proj": w2[:1]}}, "down_proj must have a first axis of 2"),
        ({MODULE: {"gate_up_proj": w1.swapaxes(1, 2), "down_proj": w2}}, "only the model_type"),
        ({MODULE: {"gate_up_proj": w1, "down_proj": w2, "down_proj_shift": w2}}, "down_proj_shift cannot be run"),
        ({MODULE: {"gate_up_proj_packed": w1, "down_proj": w2}}, "gate_up_proj is missing, or"),
        ({MODULE: {"w13": w1, "w2": w2}}, "have w13, w2; expected gate_up_proj, down_proj"),
        ({"model.layers.0.moe.experts.0.w1": layer}, "did you mean 'model.layers.0.moe.experts'"),
        ({"model.layers.0.mlp.up_proj": layer}, "the checkpoint has none"),
    ]:
        with pytest.raises(InputError, match=message):
            ops.read_experts(save(modules), MODULE)
    with pytest.raises(InputError, match="has 1 expert, but the config's num_experts is 2"):
        ops.read_experts(save({f"{MODULE}.0.{name}": layer for name in QWEN}, num_experts=2), MODULE)
    with pytest.raises(InputError, match="has 2 experts, but the config's num_local_experts is 4"):
        stacked = {MODULE: {"gate_up_proj": w1, "down_proj": w2}}
        ops.read_experts(save(stacked, text_config={"num_local_experts": 4}), MODULE)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*using a config")
@pytest.mark.parametrize("kind", [*KINDS, "rounded", "mxfp4"])
def test_the_layer_takes_every_kind(kind):
    make, options, _ = KINDS.get(kind, KINDS["bf16"])
    folder, _ = write_gpt_oss() if kind == "mxfp4" else write(make, count=3, of_layer=lambda *_: options, biased=True)
    experts = ops.read_experts(folder, MODULE, dtype="bf16", bits=4 if kind == "rounded" else None)
    w1, b1, w2, b2 = matrices_of(experts, HIDDEN)
    activation, is_fp8 = "swiglu_oai" if kind == "mxfp4" else "silu", "fp8" in kind
    layer = SmallLayer(
        np.random.default_rng(3), 3, HIDDEN, w2.shape[2], "fp8" if is_fp8 else "dense", activation=activation
    )
    layer.real = {"w1": w1, "w2": w2} if is_fp8 else {"w1": rounded(w1, "bf16"), "w2": rounded(w2, "bf16")}
    layer.tensors = {"w1_bias": (b1, "bf16"), "w2_bias": (b2, "bf16")}
    x, ids, weights = layer.tokens(9, 2)
    routing = to_device(ids, "i32"), to_device(weights, "f32")
    got = to_host(ops.moe(to_device(x, "bf16"), experts.cuda(), *routing, activation=activation))
    assert layer.wrong_tokens(got, *layer.expected(x, ids, weights)) == []
