"""These tests cover fused epilogues: the language, what it compiles to, and on a GPU what it computes."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import H100, entry, rounded, sizes, to_device, to_host, write_table
from support.cpp import compile_cpp, implementation
from support.disassembly import build, disassemble
from support.epilogues import EVERY_FORM, NO_D, NUMPY
from support.gpu_checks import case_here, check_random_configs, ragged_sizes, verdict_on
from support.marks import needs_hiprtc
from support.properties import examples

import kernelctl
from kernelctl import ops
from kernelctl.kernels.epilogue.language import FUNCTIONS, parse
from kernelctl.kernels.epilogue.specialize import standard_form
from kernelctl.runtime.bundle import INDEX
from kernelctl.runtime.loading import open_store
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.manifest.specialize import for_text

pytestmark = pytest.mark.filterwarnings("ignore:.*using a config tuned for")
GEMM, FP8 = load_manifest("gemm"), load_manifest("gemm_fp8")


def random_term(rng, depth, function=None):
    """Return an expression that float64 can judge: it is bounded, and jumps only where inputs alone decide."""
    if depth == 0:
        return rng.choice(["acc", "acc", "p", "s", "u", "w", "0.5"])
    a, b, c = (random_term(rng, depth - 1) for _ in range(3))
    safe = {"log": f"1 + abs({a})", "sqrt": f"1 + abs({a})", "exp": f"tanh({a})", "pow": f"1 + sigmoid({a}), tanh({b})"}
    safe |= {"floor": "p * 2", "where": f"p {rng.choice(['<', '<=', '>', '>=', '==', '!='])} s, {a}, {b}"}
    function = function or rng.choice([*FUNCTIONS, *"+-*/" * 3])
    if function in FUNCTIONS:
        return f"{function}({safe.get(function) or ', '.join([a, b, c][: FUNCTIONS[function]])})"
    return f"({a} / (2 + abs({b})))" if function == "/" else f"(-{a} {function} {b})"


def random_terms(seed):
    """Return eight expressions, which over three seeds use every function."""
    rng = random.Random(seed)
    return [
        f"{random_term(rng, 2, function)} + 0 * (p + s + u + w)"
        for function in ([*FUNCTIONS, *"+-*/"] * 2)[8 * seed :][:8]
    ]


def combined(parts):
    """Return a strategy that applies any function or operator to the parts, within its domain."""
    forms = [
        f"{name}({', '.join(['{0}', '{1}', '{2}'][:arity])})" for name, arity in FUNCTIONS.items() if name not in SAFE
    ]
    forms += [f"{name}({arguments})" for name, arguments in SAFE.items()]
    forms += [f"where(p {sign} s, {{0}}, {{1}})" for sign in ("<", "<=", ">", ">=", "==", "!=")]
    forms += ["(-{0} + {1})", "(-{0} - {1})", "(-{0} * {1})", "({0} / (2 + abs({1})))"] * 3
    return st.builds(str.format, st.sampled_from(forms), parts, parts, parts)


SAFE = {"log": "1 + abs({0})", "sqrt": "1 + abs({0})", "exp": "tanh({0})", "pow": "1 + sigmoid({0}), tanh({1})"}
TERMS = combined(st.recursive(st.sampled_from(["acc", "p", "s", "u", "w", "0.5"]), combined, max_leaves=9))


def as_outputs(terms):
    return "; ".join(f"o{index}: f32 = {term}" for index, term in enumerate(terms))


def test_spellings_of_one_expression_share_a_kernel():
    alike = [
        "silu_mul_add",
        " SiLU_mul_add",
        "r + g*silu( acc )",
        "\r\ng: matrix\r\nresult = (silu(acc) * g) + other;\r\n",
    ]
    assert {for_text(GEMM, text).name for text in alike} == {"gemm_silu_mul_add"}
    assert for_text(GEMM, "where(acc > 2, x, -1)") is for_text(GEMM, "where(2.0 < acc, other, -1e0)")
    different = [
        "acc - x",
        "x - acc",
        "x: row; acc - x",
        "x: matrix[f32]; acc - x",
        "y: f32 = acc - x",
        "(acc + x) + y",
        "acc + (x + y)",
    ]
    assert len({for_text(GEMM, text).name for text in different}) == len(different)


@examples(200)
@given(TERMS)
def test_the_canonical_text_is_a_fixed_point_with_the_same_value(text):
    values = np.random.default_rng(0)
    epilogue = parse(text)
    key = standard_form(text)[1]
    assert standard_form(key)[1] == key
    scope = {name: values.normal(size=5) for name in ["acc", *epilogue.inputs]}
    renamed = {f"x{index}": scope[name] for index, name in enumerate(epilogue.inputs)} | {"acc": scope["acc"]}
    np.testing.assert_allclose(
        eval(epilogue.canonical.partition("y0 = ")[2], NUMPY | renamed), eval(text, NUMPY | scope)
    )


@pytest.mark.parametrize(
    ("text", "inputs", "message"),
    [
        ("sillu(acc) + 1", {}, "unknown function 'sillu'; did you mean 'silu'?: »sillu«(acc) + 1"),
        ("acc * gait", {"gate": (4, 8)}, "did you mean 'gate'?: acc * »gait«"),
        ("bias_gelu", {}, "no input was given for it"),
        ("acc", {"gate": (4, 8)}, "the input 'gate' is not used"),
        (
            "acc + x",
            {"x": (4,)},
            "»x« has shape [4], which does not broadcast; expected [4, 1] for a column, [8] for a row",
        ),
        ("min(acc)", {}, "min takes 2 arguments: »min(acc)«"),
        ("acc + 'é\"); evil('", {}, "this is not allowed: acc + »'é"),
        ("import os", {}, "»import os«"),
        ("acc +* 2", {}, "acc +»* 2«"),
        ("y: f64 = acc", {}, "unknown type 'f64'"),
        ("acc" + " + acc" * 50, {}, "limit of 40"),
        ("a0 = acc; " + "; ".join(f"a{i + 1} = a{i} * a{i}" for i in range(60)), {}, "limit of 400 operations"),
        ("-" * 7000 + "acc", {}, "limit of 40"),
        ("acc" * 3000, {}, "limit of 8000 characters"),
        (None, {"bias": (8,)}, "expected the text of an epilogue, for the inputs bias"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_epilogue_is_refused_with_the_offending_part_marked(fake, text, inputs, message):
    a, b = to_device(np.ones((4, 8)), "bf16"), to_device(np.ones((8, 8)), "bf16")
    with pytest.raises(kernelctl.InputError) as raised:
        ops.gemm(a, b, epilogue=text, **{name: to_device(np.ones(shape), "bf16") for name, shape in inputs.items()})
    assert message in str(raised.value)
    assert not fake.launches


def test_none_of_the_users_names_reach_the_device_code():
    [(_, header)] = for_text(GEMM, "threadIdx = acc * blockIdx + __syncthreads").headers
    assert "Idx" not in header
    assert "sync" not in header


def cubin_of(base, text, variant, target="sm90", **config):
    manifest = for_text(base, text)
    problem = dict.fromkeys("mnk", 128) | ({"dtype": "f32"} if variant in ("ffma", "gemv") else {})
    chosen = entry(manifest, problem, variant, **config)
    return build(manifest, chosen.candidate, chosen.problem, target)


@pytest.mark.parametrize(
    ("base", "variant"), [(m, name) for m in (GEMM, FP8) for name in m.variants], ids=lambda v: getattr(v, "name", v)
)
def test_every_form_compiles_on_every_variant(base, variant):
    assert cubin_of(base, EVERY_FORM, variant).resources.notes == ()


@pytest.mark.parametrize("seed", range(3))
def test_random_expressions_compile_and_so_do_their_references(seed):
    manifest = for_text(GEMM, "s: row; u: column; w: scalar; " + as_outputs(random_terms(seed)))
    problem = entry(manifest, dict.fromkeys("mnk", 8)).problem
    for candidate in (
        entry(manifest, problem, "simt", TILE_M=16, TILE_N=32).candidate,
        Candidate(manifest.reference, {}),
    ):
        assert build(manifest, candidate, problem, "sm80").resources.registers > 0


@pytest.mark.parametrize(("stages", "load"), [(4, " LDG."), (3, " LDGSTS.")], ids=["registers", "staged"])
def test_the_largest_tile_loads_wide_and_does_not_spill(stages, load):
    cubin = cubin_of(GEMM, "silu_mul_add", "wgmma", TILE_M=128, TILE_N=256, STAGES=stages, CLUSTER_N=1)
    assert (cubin.resources.spill_bytes, cubin.resources.notes) == (0, ())
    loads = [line for line in disassemble(cubin).splitlines() if load in line]
    assert len(loads) == 32
    assert all(".128" in line for line in loads)


@pytest.mark.parametrize("text", ["bias_gelu", "s: row[f32]; t: row; acc * s + t", "u: column; acc * u"])
def test_the_largest_tile_does_not_spill_with_vectors_for_inputs(text):
    assert cubin_of(GEMM, text, "wgmma", TILE_M=128, TILE_N=256, STAGES=4, CLUSTER_N=1).resources.spill_bytes == 0


@needs_hiprtc
def test_the_simt_variant_compiles_with_an_epilogue_for_amd():
    text = "s: row; u: column; w: scalar; " + as_outputs(random_terms(1))
    for each in (EVERY_FORM, text):
        assert cubin_of(GEMM, each, "simt", "gfx942", TILE_M=16, TILE_N=32).resources.registers > 0


def test_an_untuned_expression_borrows_the_plain_gemms_config():
    problem = {"m": 16, "n": 4096, "k": 4096}
    write_table(GEMM, [entry(GEMM, problem, "wgmma_swapped", SPLIT_K=2)])
    store = open_store("gemm", ["tables"], None, "relu(acc) + x")
    found = store.explain(entry(store.manifest, problem).problem, H100, None)
    assert (found["source"], found["variant"], found["config"]["SPLIT_K"]) == ("borrowed", "wgmma_swapped", 2)


@pytest.mark.parametrize(
    ("text", "source"), [("bias_gelu", "predicted"), ("silu_mul_add", "predicted"), ("relu(acc)", "borrowed")]
)
def test_a_shipped_epilogue_has_a_selector_and_any_other_borrows_the_plain_gemms(text, source):
    store = open_store("gemm", [], None, text)
    found = store.explain(entry(store.manifest, {"m": 300, "n": 3072, "k": 768}).problem, H100, None)
    assert found["source"] == source and found["predicted_us"] > 0


def test_an_epilogues_neighbour_comes_after_the_plain_gemms_exact_entry_and_before_its_neighbours():
    special, layer = for_text(GEMM, "bias_gelu"), {"n": 64, "k": 64}
    write_table(GEMM, [entry(GEMM, {"m": m, **layer}, "mma") for m in (8, 512, 8000)])
    write_table(special, [entry(special, {"m": m, **layer}, "simt") for m in (16, 4096)])
    store = open_store("gemm", ["tables"], None, "bias_gelu")
    found = [store.explain(entry(special, {"m": m, **layer}).problem, H100, None) for m in (100, 512)]
    assert [(each["source"], each["variant"]) for each in found] == [("neighbour", "simt"), ("borrowed", "mma")]


def test_building_the_gemm_by_name_takes_in_a_workloads_epilogue(cli):
    write_table(GEMM, [entry(GEMM, {"m": 8, "n": 8, "k": 8}, "simt", TILE_M=16)])
    Path("layers.yaml").write_text("- {kernel: gemm, m: 8, n: 8, k: 8, epilogue: bias_gelu}")
    built = cli("build", "gemm", "--workload", "layers.yaml", "--tables", "tables", "--out", "bundle", "--json").json
    assert built["kernels"] == ["gemm", "gemm_bias_gelu"]
    found = cli("lookup", "gemm_bias_gelu", *sizes(m=8, n=8, k=8), "--bundle", "bundle", "--json").json
    assert (found["source"], found["variant"], found["config"]["TILE_M"]) == ("borrowed", "simt", 16)


def test_an_epilogue_in_a_table_builds_into_the_bundle_and_the_header(cli, fake, monkeypatch):
    problem = sizes(m=8, n=8, k=8, epilogue="max(acc, floor_value)")
    cli("tune", "gemm", *problem, "--variant", "simt", "--timing", "model", "--target", "sm90", "--tables", "tables")
    [name] = cli("build", "--tables", "tables", "--check", "--out", "bundle", "--json").json["kernels"]
    assert name == for_text(GEMM, "max(x, acc)").name
    assert cli("lookup", "gemm", *problem, "--tables", "tables", "--json").json["source"] == "estimate"
    compile_cpp("-c", implementation())
    assert f"Status {name}(" in Path("bundle/kernelctl.h").read_text()
    monkeypatch.setenv("KERNELCTL_BUNDLE", "bundle")
    monkeypatch.setattr("kernelctl.compiler.request.RequestBuilder.build", None)
    ones = to_device(np.ones((8, 8)), "bf16")
    ops.gemm(ones, ones, epilogue="max(low, acc)", low=ones)
    assert fake.launches[-1].name == "gemm_simt"
    stored = json.loads(Path("bundle", INDEX).read_text())["kernels"][name]["manifest"]
    assert stored["specializes"] == {"kernel": "gemm", "text": "x0: matrix; y0 = max(acc, x0)"}


@pytest.mark.gpu
@pytest.mark.parametrize("text", [EVERY_FORM, NO_D], ids=["every form", "no d"])
@pytest.mark.parametrize(
    ("base", "variant"), [(m, name) for m in (GEMM, FP8) for name in m.variants], ids=lambda v: getattr(v, "name", v)
)
def test_random_configs_on_random_ragged_shapes(base, variant, text):
    rng = random.Random(base.name + variant + text)
    problems = [ragged_sizes(rng, 1 if variant == "simt" else 8, 16) for _ in range(2)]
    if base is GEMM:
        problems[1] |= (
            {"batch": 3, "layout": "nn"} if text == EVERY_FORM else {"dtype": "f32" if variant == "simt" else "tf32"}
        )
    problems = [each | {"dtype": "f32"} for each in problems] if variant == "ffma" else problems
    if variant == "gemv":  # which takes any N where K is B's dense axis
        problems = [each | {"dtype": "f32", "m": rng.randint(1, 40)} for each in problems]
        problems[0]["n"] += 1
    check_random_configs(for_text(base, text), variant, problems, rng, each=2)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3))
def test_random_expressions_match_numpy_and_lie_within_their_references(seed):
    rng, terms = np.random.default_rng(seed), random_terms(seed)
    a, b = (rounded(rng.normal(size=shape) / 2, "bf16") for shape in ((37, 24), (41, 24)))
    values = {
        name: rounded(rng.normal(size=shape), "bf16") for name, shape in (("p", (37, 41)), ("s", (41,)), ("u", (37, 1)))
    }
    inputs = {name: to_device(each, "bf16") for name, each in values.items()}
    outputs = ops.gemm(to_device(a, "bf16"), to_device(b, "bf16"), epilogue=as_outputs(terms), w=0.25, **inputs)
    for term, output in zip(terms, outputs, strict=True):
        want = eval(term, NUMPY | values | {"acc": a @ b.T, "w": 0.25})
        np.testing.assert_allclose(to_host(output), want, rtol=1e-4, atol=1e-4, err_msg=term)
    manifest = for_text(GEMM, "s: row; u: column; w: scalar; " + as_outputs(terms))
    assert verdict_on(manifest, {"m": 37, "n": 41, "k": 24}, "simt") is None


@pytest.mark.gpu
@pytest.mark.parametrize("text", ["bias_gelu", "silu_mul_add"])
@pytest.mark.parametrize("base", [GEMM, FP8], ids=lambda base: base.name)
def test_inputs_that_are_read_ahead_meet_their_own_sums(base, text):
    rng = random.Random(base.name + text)
    check_random_configs(for_text(base, text), "wgmma", [ragged_sizes(rng, 8, 16) for _ in range(2)], rng, each=3)


@pytest.mark.gpu
def test_an_input_is_for_each_member_of_a_batch_or_for_all():
    rng = np.random.default_rng(6)
    shapes = {"a": (3, 70, 64), "b": (3, 72, 64), "p": (3, 70, 72), "q": (70, 72), "s": (72,), "u": (3, 70, 1)}
    values = {name: rounded(rng.normal(size=shape), "f16") for name, shape in shapes.items()}
    text = "acc * p + q - s * u"
    got = ops.gemm(epilogue=text, **{name: to_device(each, "f16") for name, each in values.items()})
    want = eval(text, values | {"acc": values["a"] @ values["b"].swapaxes(1, 2)})
    np.testing.assert_allclose(to_host(got), want, rtol=2**-10, atol=1e-3)


@pytest.mark.gpu
def test_the_wide_loads_put_each_element_in_its_place():
    case_here(GEMM, {"m": 8, "n": 8, "k": 8})
    rng = np.random.default_rng(5)
    a, b, gate, residual = (
        rounded(rng.normal(size=shape), "f16") for shape in ((150, 64), (200, 64), (150, 200), (150, 200))
    )
    out = to_device(residual, "f16")
    ops.gemm(
        to_device(a, "f16"),
        to_device(b, "f16"),
        out=out,
        epilogue="silu_mul_add",
        gate=to_device(gate, "f16"),
        residual=out,
    )
    np.testing.assert_allclose(to_host(out), NUMPY["silu"](a @ b.T) * gate + residual, rtol=2**-10, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("old", "new"),
    [("compute(V acc,", "compute(V given,"), ("op::add_(acc, in[0])", "acc")],
    ids=["2% scale", "no bias"],
)
def test_the_tuner_rejects_a_slightly_wrong_epilogue(old, new):
    right = for_text(GEMM, "bias_gelu")
    [(name, header)] = right.headers
    wrong = header.replace(old, new).replace(
        "V* out) {", "V* out) {\nconst V acc = op::mul_(given, V(1.02f));" if "given" in new else "V* out) {"
    )
    assert wrong != header
    both = f"#ifdef TILE_M\n{wrong}\n#else\n{header}\n#endif\n"
    problem = {"m": 16, "n": 256, "k": 4096}
    assert verdict_on(replace(right, headers=((name, both),)), problem, "mma").cause == "wrong_value"
    assert verdict_on(right, problem, "mma") is None
