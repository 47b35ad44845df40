"""These tests cover gated epilogues with no GPU: their language, calls, tensor maps, cubins and bundles."""

from pathlib import Path

import numpy as np
import pytest
from support import H100, entry, to_device, write_table
from support.cpp import compile_cpp, implementation
from support.disassembly import build
from support.epilogues import GATES, NUMPY
from support.marks import needs_hiprtc
from support.quantized import GEMM_QUANT, random_layer

from kernelctl import InputError, ops
from kernelctl.compiler.request import RequestBuilder
from kernelctl.kernels.epilogue.language import parse
from kernelctl.kernels.epilogue.peers import gate_in_torch
from kernelctl.kernels.epilogue.specialize import PRESETS
from kernelctl.runtime.loading import built_in, open_store
from kernelctl.runtime.prepared_call import PreparedCall
from kernelctl.runtime.select.lookup import Lookup
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.manifest.specialize import for_text
from kernelctl.spec.plan import IllegalConfig, make_plan, units_of
from kernelctl.spec.problem import Case
from kernelctl.spec.space import legal_for_some_size
from kernelctl.spec.tables.folders import find_tables, table_folders

pytestmark = pytest.mark.filterwarnings("ignore:.*using a config tuned for")
GEMM, FP8 = load_manifest("gemm"), load_manifest("gemm_fp8")
HALVES = np.random.default_rng(0).normal(0, 6, (2, 200))


def ones(*shape):
    return to_device(np.ones(shape), "bf16")


def nominal(manifest, problem):
    return Case.nominal(manifest, entry(manifest, problem).problem, H100)


@pytest.fixture
def launched(fake, monkeypatch):
    """Return the list that gets the name of each call's kernel. The fake driver cannot compute a gate."""
    names = []
    monkeypatch.setattr(PreparedCall, "launch", lambda call, *_: names.append(call.label.split()[0]))
    return names


@pytest.mark.parametrize("activation", GATES)
def test_each_preset_is_its_activation_and_keeps_a_nan(activation):
    gate, up = np.hstack([HALVES, [[np.nan, 1], [1, np.nan]]])
    got = eval(PRESETS[f"gated_{activation}"], NUMPY | {"gate": gate, "up": up})
    np.testing.assert_allclose(got, GATES[activation](gate, up))
    assert np.isnan(got[-2:]).all()


@pytest.mark.parametrize("activation", GATES)
def test_the_peer_computes_each_activation(activation):
    torch = pytest.importorskip("torch")
    got = gate_in_torch(torch.tensor(HALVES).float().reshape(1, 1, -1), torch.ones(1, HALVES.size), activation)
    np.testing.assert_allclose(got.ravel(), GATES[activation](*(HALVES + 1)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "text",
    ["silu(acc) * gate + up", "silu(acc) * up", "gate: row; silu(gate) * up", "gate = x; up = y; z = gate * up"],
)
def test_gate_and_up_are_ordinary_names_beside_acc_and_once_they_are_declared(text):
    assert not parse(text).is_gated


def test_spellings_of_a_gated_text_share_a_kernel():
    assert for_text(GEMM, "up * silu(gate)").name == "gemm_gated_silu"
    assert for_text(GEMM, "b: stacked; h = silu(gate) * up").name == "gemm_gated_silu_bias"
    swapped = for_text(GEMM, "silu(up) * gate")
    assert swapped.name != "gemm_gated_silu"
    assert for_text(GEMM, swapped.specializes[1]) is swapped


def test_a_call_gives_half_as_many_columns(launched):
    a, b = ones(4, 16), ones(48, 16)
    assert ops.gemm(a, b, epilogue="gated_silu", bias=None).shape == (4, 24)
    assert ops.gemm(a, b, epilogue="gated_silu", bias=ones(48)).shape == (4, 24)
    assert launched == ["gemm_gated_silu", "gemm_gated_silu_bias"]
    assert ops.gemm(a, b, epilogue="s: stacked; gate * up + bias", bias=ones(24), s=ones(48)).shape == (4, 24)
    assert ops.gemm(a, b, epilogue="gate * up", gate=ones(48), up=2).shape == (4, 48)


@pytest.mark.parametrize(
    ("rows", "text", "inputs", "message"),
    [
        (9, "gated_silu", {}, "needs a weight with two equal halves"),
        (16, "gated_silu", {"bias": (8,)}, "»bias« has shape [8]; expected [16], with the gate's half first"),
        (16, "gate * up + x", {"x": (4, 16)}, "[4, 8] for a matrix"),
        (16, "gated_silu", {"out": (4, 16)}, "d must have shape [batch, m, n // 2] = [1, 4, 8]"),
        (16, "gated_silu", {"gate": (4, 8)}, "»gate« has shape [4, 8]"),
        (16, "silu(gate) * up + acc", {}, "no input was given for it"),
        (16, "bias: stacked; gate * up + bias", {"bias": (16,)}, "a text does not use it"),
        (16, "gated_sillu", {}, "did you mean 'gated_silu'?"),
    ],
)
def test_a_bad_call_is_refused(launched, rows, text, inputs, message):
    with pytest.raises(InputError) as raised:
        ops.gemm(ones(4, 16), ones(rows, 16), epilogue=text, **{name: ones(*shape) for name, shape in inputs.items()})
    assert message in str(raised.value)
    assert not launched


def test_only_a_gated_text_on_a_kernel_with_a_gated_form_has_halves():
    with pytest.raises(InputError, match="it is added to `gate` and `up`"):
        parse("bias: stacked; relu(acc)")
    with pytest.raises(InputError, match="and not for gemm_w8a8"):
        for_text(load_manifest("gemm_w8a8"), "gated_silu")


def test_a_quantized_weight_and_its_call_are_both_gated_or_neither(launched):
    layer = random_layer(np.random.default_rng(0), n=10)
    plain, gated = (ops.QuantizedWeight.from_layer(layer, "bf16", gated=each).cuda() for each in (False, True))
    x = ones(2, plain.shape[1])
    for weight, text in ((plain, "gated_silu"), (gated, None), (gated, "relu(acc)")):
        with pytest.raises(InputError, match="gated=True"):
            ops.gemm_quant(x, weight, epilogue=text)
    assert ops.gemm_quant(x, gated, epilogue="gated_silu", bias=ones(10)).shape == (2, 5)
    arguments = {"x": x, "weight": gated.data, "order": gated.order, **gated.problem}
    assert built_in("gemm_quant", "gated_silu")(**arguments).shape == (2, 5)
    with pytest.raises(InputError, match="unknown argument 'gated'"):
        built_in("gemm_quant")(**arguments)
    assert launched == ["gemm_quant_gated_silu"] * 2


@pytest.mark.parametrize("base", [GEMM, FP8, GEMM_QUANT], ids=lambda base: base.name)
def test_untuned_it_gets_the_plain_kernels_config_and_grid(base):
    manifest = for_text(base, "gated_silu")
    plain = Lookup(base, find_tables(base, table_folders()))
    lookups = (base, plain), (manifest, Lookup(manifest, [], plain=plain))
    for m in (1, 48, 300, 4096):
        cases = [(nominal(each, {"m": m, "n": 4096, "k": 7168}), lookup) for each, lookup in lookups]
        theirs, ours = (next(lookup.selections(case, H100, None)) for case, lookup in cases)
        assert (ours.source, str(ours.candidate)) == ("borrowed", str(theirs.candidate))
        assert ours.plan.steps[-1].grid == theirs.plan.steps[-1].grid


@pytest.mark.parametrize("problem", [{"n": 6840}, {"n": 2 * 5461}, {"n": 8192, "layout": "nn"}], ids=str)
def test_an_awkward_weight_still_runs_on_wgmma(problem):
    store = open_store("gemm", [], None, "gated_silu_bias")
    for m in (1, 4096):
        found = next(store.lookup.selections(nominal(store.manifest, problem | {"m": m, "k": 4096}), H100, None))
        assert (found.source, found.candidate.variant.name.removesuffix("_stream_k")) == ("borrowed", "wgmma")


@pytest.mark.parametrize("base", [GEMM, FP8], ids=lambda base: base.name)
def test_every_tile_loads_the_same_rows_of_both_halves_and_needs_no_more_memory(base):
    """The tensor map's box, at the first tile, is read as TMA would read it."""
    manifest, problem = for_text(base, "gated_silu"), {"m": 300, "n": 2 * 384, "k": 256}
    plain_case, case = nominal(base, problem), nominal(manifest, problem)
    shapes = {}
    for candidate in legal_for_some_size(base, plain_case.problem, H100):
        if candidate.variant.name.startswith("wgmma") and candidate.config.get("SPLIT_K", 1) == 1:
            shapes[candidate.variant.name, candidate.config["TILE_N"], candidate.config["CLUSTER_M"]] = candidate
    assert len(shapes) > 20
    for (variant, rows, sharers), candidate in shapes.items():
        [step] = make_plan(case, Candidate(manifest.variants[variant], candidate.config)).steps
        assert step.shared <= make_plan(plain_case, candidate).steps[0].shared
        b_map = step.args[1]
        loaded = np.tensordot(b_map.strides[:-1], np.indices(b_map.box[:-1]), 1).ravel() // problem["k"]
        run = 8 if variant == "wgmma_swapped" else rows // 2
        wanted = [half * 384 + first + i for first in range(0, rows // 2, run) for half in (0, 1) for i in range(run)]
        assert list(loaded) == wanted[: rows // sharers]
        assert np.dot(np.subtract(b_map.shape, 1), b_map.strides) == problem["n"] * problem["k"] - 1


def test_an_fp8_tile_is_refused_where_the_up_halfs_scale_would_change_inside_a_granule():
    manifest = for_text(FP8, "gated_silu")
    case = nominal(manifest, {"m": 300, "n": 2 * 2880, "k": 256})
    assert make_plan(case, entry(manifest, case.problem, TILE_N=128).candidate)
    with pytest.raises(IllegalConfig, match="scales would change"):
        make_plan(case, entry(manifest, case.problem, TILE_N=256, STAGES=3).candidate)


@pytest.mark.parametrize(
    ("base", "text", "variant", "target", "config"),
    [
        (GEMM, "gated_silu_bias", "wgmma", "sm90", {"TILE_M": 128, "TILE_N": 256, "STAGES": 4, "CLUSTER_N": 1}),
        (GEMM, "gated_swiglu_oai_bias", "wgmma_swapped", "sm90", {}),
        (GEMM, "gated_gelu", "mma", "sm80", {}),
        pytest.param(GEMM, "gated_relu2_bias", "simt", "gfx942", {"TILE_M": 16, "TILE_N": 32}, marks=needs_hiprtc),
        (FP8, "gated_silu", "wgmma", "sm90", {"TILE_N": 256, "STAGES": 3}),
        (GEMM_QUANT, "gated_silu", "mma", "sm80", {"TILE_M": 8}),
    ],
    ids=lambda value: getattr(value, "name", value if isinstance(value, str) else ""),
)
def test_it_compiles_with_no_spills_or_notes(base, text, variant, target, config):
    manifest = for_text(base, text)
    chosen = entry(manifest, dict.fromkeys("mnk", 128), variant, **config)
    used = RequestBuilder().build(units_of(manifest, chosen.candidate, chosen.problem, target)[-1]).resources
    assert (used.spill_bytes, used.stack_bytes, used.notes) == (0, 0, ())


@pytest.mark.parametrize("base", [GEMM, FP8, GEMM_QUANT], ids=lambda base: base.name)
def test_the_reference_compiles_and_takes_the_arguments_that_it_is_given(base):
    manifest = for_text(base, "gated_silu_bias")
    cubin = build(
        manifest, Candidate(manifest.reference, {}), entry(manifest, dict.fromkeys("mnk", 128)).problem, "sm90"
    )
    assert len(cubin.resources.param_sizes) == len(manifest.reference.launches[0].args)


def test_it_builds_into_the_bundle_and_the_header(cli, launched, monkeypatch):
    manifest = for_text(GEMM, "gated_silu")
    write_table(manifest, [entry(manifest, {"m": 4, "n": 48, "k": 16}, "wgmma_swapped")])
    assert list(cli("build", "--tables", "tables", "--out", "bundle", "--json").json["kernels"]) == [manifest.name]
    compile_cpp("-c", implementation())
    assert "Status gemm_gated_silu(" in Path("bundle/kernelctl.h").read_text()
    monkeypatch.setenv("KERNELCTL_BUNDLE", "bundle")
    monkeypatch.setattr(RequestBuilder, "build", None)
    for width in (24, 5):
        assert ops.gemm(ones(4, 16), ones(2 * width, 16), epilogue="silu(gate) * up").shape == (4, width)
    assert launched == [manifest.name] * 2
