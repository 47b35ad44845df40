"""These tests cover the fused expert layer."""

import random

import numpy as np
import pytest
from support import copy_kernel, edit, entry, rounded, to_device, to_host, write_table
from support.disassembly import build
from support.gpu_checks import case_here, check_random_configs, reference_on_device, verdict_on
from support.moe import MOE, SmallLayer

import kernelctl
from kernelctl import ops
from kernelctl.device import host_arrays
from kernelctl.device.streams import Graph, new_stream
from kernelctl.files import KERNELS
from kernelctl.kernels.moe.inputs import active_experts, routing
from kernelctl.runtime.array import DeviceArray
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Case

pytestmark = pytest.mark.filterwarnings("ignore:.*using a config tuned for")
SIZES = {"m": 37, "experts": 5, "top_k": 2, "hidden": 272, "width": 144}
each_form = pytest.mark.parametrize(
    "form",
    [
        {},
        {"dtype": "f16", "gate_order": "up_first", "activation": "gelu", "w1_biased": 1},
        {"gate_order": "none", "activation": "relu2", "weight_on_input": 1, "w1_biased": 1, "width": 136},
        {"gate_order": "interleaved", "activation": "swiglu_oai", "w1_biased": 1},
        {"weight_type": "fp8"},
        {"weight_type": "fp8", "per_channel": 1, "activation": "gelu_tanh", "w1_biased": 1},
        {"weight_type": "int4", "group": 32, "zeros": 1, "gate_order": "up_first", "w1_biased": 1},
        {"weight_type": "int8", "dtype": "f16", "gate_order": "none"},
    ],
    ids=lambda form: "-".join(map(str, form.values())),
)


@pytest.mark.parametrize("weight_type", ["dense", "fp8", "int4"])
def test_one_wrong_expert_or_swapped_weight_fails_the_tolerance(weight_type):
    layer = SmallLayer(np.random.default_rng(0), 16, weight_type=weight_type)
    x, ids, weights = layer.tokens(50, 8)
    weights[9, :2] = 0.4, 0.7
    want, scale = layer.expected(x, ids, weights)
    assert layer.wrong_tokens(rounded(want, "bf16"), want, scale) == []
    other_ids, other_weights = ids.copy(), weights.copy()
    other_ids[7, weights[7].argsort()[4]] = np.setdiff1d(range(16), ids[7])[0]
    other_weights[9, :2] = 0.7, 0.4
    assert layer.wrong_tokens(layer.expected(x, other_ids, weights)[0], want, scale) == [7]
    assert layer.wrong_tokens(layer.expected(x, ids, other_weights)[0], want, scale) == [9]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("routing.cuh", "return u32(expert) <", "if (slot == 11) return (expert + 1) % experts;\nreturn u32(expert) <"),
        ("output.cuh", "routing.weights + own_slot", "routing.weights + (own_slot ^ (own_slot / 2 == 5))"),
    ],
    ids=["wrong expert for one token", "one swapped routing weight"],
)
@pytest.mark.parametrize("weight_type", ["dense", "fp8"])
def test_the_tuner_rejects_one_misrouted_token(weight_type, file, old, new):
    folder = copy_kernel(KERNELS / "moe")
    edit(folder / file, old, new)
    assert verdict_on(load_manifest(folder), SIZES | {"weight_type": weight_type}, "wgmma").cause == "wrong_value"


@pytest.mark.gpu
@each_form
def test_the_reference_matches_float64(form):
    layer = SmallLayer(np.random.default_rng(1), **form)
    x, ids, weights = layer.tokens(200, 2)
    ids[3], ids[4, 0] = -1, 5
    inputs = {name: values for name, (values, _) in layer.tensors.items()}
    inputs |= {"x": x, "topk_ids": ids, "topk_weights": weights}
    values, scale = reference_on_device(MOE, layer.problem | {"m": 200, "top_k": 2}, inputs)
    want, least = layer.expected(x, ids, weights)
    assert np.all(abs(values - want) <= 2e-5 * scale)
    assert np.all(0.999 * least <= scale)
    assert np.median(scale[5:] / least[5:]) < 1.1


@pytest.mark.gpu
@each_form
def test_a_layer_matches_float64(form):
    layer = SmallLayer(np.random.default_rng(2), **form)
    case_here(MOE, SIZES, "wgmma" if form.get("weight_type") == "fp8" else "mma")
    for m in (1, 333):
        tokens = layer.tokens(m, 3)
        got, (want, scale) = layer.run(*tokens), layer.expected(*tokens)
        assert layer.wrong_tokens(got, want, scale) == []
        assert np.linalg.norm(got - want) < (0.03 if "fp8_w1" in layer.tensors else 0.004) * np.linalg.norm(want)


def random_problem(rng, weight_type):
    step, experts = 16 if weight_type == "fp8" else 8, rng.choice([1, 3, 8, 33, 257])
    problem = {"weight_type": weight_type, "experts": experts, "global_experts": experts * rng.choice([1, 1, 3])}
    problem |= {"m": rng.choice([rng.randint(1, 4), rng.randint(5, 900)]), "top_k": rng.randint(1, 9)}
    problem |= {name: step * rng.randint(1, 700 // step) for name in ("hidden", "width")}
    problem |= {name: rng.choice(MOE.problem[name].choices) for name in ("dtype", "activation", "gate_order")}
    problem |= {name: rng.randint(0, 1) for name in ("w1_biased", "w2_biased", "weight_on_input", "per_channel")}
    return problem | ({"group": rng.choice([32, 64, 128]), "zeros": rng.randint(0, 1)} if "int" in weight_type else {})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "weight_type"),
    [(v, w) for v in MOE.variants for w in MOE.problem["weight_type"].choices if (v, w) != ("mma", "fp8")],
)
def test_random_configs_on_random_layers(variant, weight_type):
    rng = random.Random(variant + weight_type)
    check_random_configs(MOE, variant, [random_problem(rng, weight_type) for _ in range(4)], rng, each=3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("weight_type", "config"),
    [("dense", {}), ("dense", {"SORT": 0, "TILE_M": 8}), ("dense", {"variant": "mma"}), ("fp8", {}), ("int4", {})],
    ids=str,
)
def test_any_ids_give_the_right_bits_and_stay_inside_the_tensors(weight_type, config, monkeypatch):
    layer, m = SmallLayer(np.random.default_rng(3), weight_type=weight_type), 9 if "SORT" in config else 300
    problem = layer.problem | {"m": m, "top_k": 3}
    gpu = case_here(MOE, problem, config.get("variant")).gpu
    monkeypatch.setenv("KERNELCTL_TABLES", str(write_table(MOE, [entry(MOE, problem, gpu=gpu, **config)]).parents[1]))
    x, usual, weights = layer.tokens(m, 3)
    wild = layer.rng.choice([-(2**31), -1, 0, 4, 5, 10**6, 2**31 - 1], usual.shape)
    for ids in (usual, np.full_like(usual, 4), usual % 2 * 3, np.full_like(usual, -1), wild):
        whole = to_device(np.full((m + 2, 288), 7), "bf16")
        layout = to_device(x, "bf16", (288, 1))._layout
        got = layer.run(x, ids, weights, out=DeviceArray(whole._context, layout, 0, whole._address + 2 * 296))
        assert layer.wrong_tokens(got, *layer.expected(x, ids, weights)) == []
        around = to_host(whole)
        around[1:-1, 8:280] = 7
        assert np.all(around == 7)
        assert np.array_equal(got, layer.run(x, ids, weights))
        assert np.array_equal(got[::-1], layer.run(x[::-1], ids[::-1], weights[::-1]))


@pytest.mark.gpu
def test_a_map_with_wide_ids_and_narrow_weights():
    case_here(MOE, SIZES, "mma")
    layer, expert_map = SmallLayer(np.random.default_rng(4)), np.array([-1, 4, 2, 5, 0, -(2**31), 1, 3, 2**31 - 1])
    x, _, weights = layer.tokens(70, 4)
    ids = layer.rng.choice([*range(10), -1, 2**32 + 1], (70, 4))
    local = np.where((ids >= 0) & (ids < 9), expert_map[ids % 9], -1)
    got = layer.run(x, ids, weights, "i64", "bf16", expert_map=to_device(expert_map, "i32"))
    assert layer.wrong_tokens(got, *layer.expected(x, local, weights)) == []


@pytest.mark.gpu
def test_one_captured_graph_serves_every_routing_in_place():
    case_here(MOE, SIZES, "mma")
    layer = SmallLayer(np.random.default_rng(5))
    x, ids, weights = layer.tokens(90, 2)
    there, experts = (to_device(x, "bf16"), to_device(ids, "i32"), to_device(weights)), layer.experts()
    with there[0]._context.entered():
        stream = new_stream()
        graph = Graph(stream, lambda: ops.moe(there[0], experts, *there[1:], out=there[0], stream=stream))
        for new in (layer.tokens(90, 2), (x, ids * 0, weights), layer.tokens(90, 2)):
            for array, values in zip(there, new, strict=True):
                host_arrays.upload(array._address, array._layout, values)
            graph.launch(stream)
            assert layer.wrong_tokens(to_host(there[0]), *layer.expected(*new)) == []


def test_a_bundle_for_a_target_with_no_table_opens(cli):
    cli("build", "moe", "--target", "sm80", "--out", "bundle")
    sizes = ("-pm=3", "-pexperts=8", "-ptop_k=2", "-phidden=1024", "-pwidth=512")
    found = cli("lookup", "moe", *sizes, "--target", "sm80", "--bundle", "bundle", "--json").json
    assert (found["variant"], found["source"]) == ("mma", "estimate")


def test_no_tokens_launch_nothing(fake):
    layer = SmallLayer(np.random.default_rng(6))
    assert layer.run(*layer.tokens(0, 2)).shape == (0, 272)
    assert not fake.launches


@pytest.mark.parametrize("target", ["sm80", "sm89", "sm120"])
def test_the_portable_variant_compiles_for_16_bit_and_packed_weights(target):
    for weight_type in {"sm80": ("dense", "int4"), "sm89": ("int8",), "sm120": ("mxfp4",)}[target]:
        chosen = entry(MOE, SIZES | {"weight_type": weight_type}, "mma")
        assert build(MOE, chosen.candidate, chosen.problem, target, launch=1).resources.spill_bytes == 0


@pytest.mark.parametrize("weight_type", ["dense", "fp8", "int4", "mxfp4"])
def test_the_reference_compiles(weight_type):
    problem = entry(MOE, SIZES | {"weight_type": weight_type}).problem
    assert build(MOE, Candidate(MOE.reference, {}), problem, "sm90").resources.registers


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w1": (np.ones((5, 144, 272)), "bf16")}, r"w1 must have shape .* = \[5, 288, 272\], not \[5, 144, 272\]"),
        ({"w2": (np.ones((5, 272, 144)), "f16")}, "w2 must be bf16, not f16"),
        ({"w1_scales": (np.ones((5, 3, 3)), "f32")}, "w1 must be e4m3, not bf16"),
        ({"w2_bias": (np.ones((5, 144)), "bf16")}, "w2_bias must have shape"),
    ],
)
def test_wrong_experts_are_refused_with_what_is_expected(fake, change, message):
    layer = SmallLayer(np.random.default_rng(7))
    layer.tensors |= change
    with pytest.raises(kernelctl.InputError, match=message):
        layer.run(*layer.tokens(3, 2))


def test_a_routing_uses_at_least_the_experts_that_the_work_counts():
    rng = random.Random(0)
    for seed in range(200):
        problem = entry(MOE, random_problem(rng, "dense")).problem
        values = [problem[name] for name in ("m", "top_k", "experts", "global_experts", "mapped")]
        (m, top_k, experts, in_all, _), made = values, routing(np.random.default_rng(seed), *values, 0)
        local = made.get("expert_map", np.arange(experts))[made["topk_ids"]]
        active = active_experts(m * top_k, experts, in_all)
        assert len(np.unique(local[local >= 0])) >= active
        weights = 2 * (2 + (problem["gate_order"] != "none")) * problem["hidden"] * problem["width"]
        others = Case.nominal(MOE, problem, entry(MOE, problem).gpu).work()[1] - active * weights
        assert 0 < others <= 4 * m * problem["hidden"]
        assert top_k > in_all or all(len(set(row)) == top_k for row in made["topk_ids"].tolist())
