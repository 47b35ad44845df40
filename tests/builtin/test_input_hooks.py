"""The built-in kernels' input hooks give valid inputs for every problem that their manifests allow."""

import numpy as np
from hypothesis import given, reject
from hypothesis import strategies as st
from support import H100, entry
from support.attention import ATTENTION
from support.properties import examples
from support.quantized import DEQUANTIZE, GEMM_QUANT

from kernelctl.errors import InputError
from kernelctl.kernels.gemm_quant.packing import WIDTHS
from kernelctl.spec.manifest.hooks import call_hook, constants
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Case

GROUPED, QUANTIZE = load_manifest("gemm_grouped"), load_manifest("quantize_fp8")


def legal_case(manifest, values):
    """Return the case, or make Hypothesis draw again if the manifest refuses it."""
    try:
        case = Case.nominal(manifest, entry(manifest, values).problem, H100)
        case.check_contract()
    except InputError:
        reject()
    return case


def inputs_of(case, **more):
    """Return what the hook makes of the case's tensors, after checking their shapes."""
    made = call_hook(case.manifest.inputs, constants({**case.problem, "rng": np.random.default_rng(0), **more}))
    made = {name: values for name, values in made.items() if name in case.layouts}
    assert all(values.shape == case.layouts[name].shape for name, values in made.items())
    return made


ATTENTION_MODES = [{}, {"paged": 0}, {"windowed": 1, "window": 20}, {"draft": "tree", "q_tokens": 33}]
ATTENTION_MODES += [{"rope": "neox"}, {"rope": "gptj", "beam_search": 1, "beams": 2}]


@examples(200)
@given(
    st.sampled_from(ATTENTION_MODES),
    st.fixed_dictionaries(
        {"batch": st.integers(1, 9), "length": st.integers(0, 200), "page_size": st.sampled_from([16, 64])},
        optional={"max_pages": st.integers(1, 20), "pages": st.integers(1, 30)},
    ),
)
def test_attention_stays_in_its_cache_and_appends_to_pages_that_no_other_request_uses(mode, sizes):
    case = legal_case(ATTENTION, {"heads": 2, "kv_heads": 1} | mode | sizes)
    made, problem = inputs_of(case), case.problem
    lengths = made["lengths"]
    assert 0 <= lengths.min() <= lengths.max() <= problem["max_pages"] * problem["page_size"]
    if problem["paged"]:
        used = [
            row[: -(-n // problem["page_size"])].tolist() for row, n in zip(made["page_table"], lengths, strict=True)
        ]
        every = [page for row in used for page in row]
        assert all((0 if problem["rope"] == "none" else -1) <= page < problem["pages"] for page in every)
        if problem["rope"] != "none":
            assert all(every.count(row[-1]) == 1 for row in used if row and row[-1] >= 0)


@examples(200)
@given(
    st.fixed_dictionaries(
        {"layout": st.sampled_from(GROUPED.problem["layout"].choices), "groups": st.integers(1, 9)}
        | {"m": st.integers(0, 300)},
        optional={"rows": st.integers(0, 1200)},
    ),
    st.booleans(),
    st.integers(0, 7),
)
def test_the_groups_lie_within_their_rows(values, benchmark, draw):
    case = legal_case(GROUPED, values | {"n": 8, "k": 16})
    [(name, grouping)], rows = inputs_of(case, benchmark=benchmark, draw=draw).items(), case.problem["rows"]
    if name == "row_groups":
        assert set(grouping) <= set(range(-1, values["groups"]))
        assert all(group in (-1, grouping[row - row % 128]) for row, group in enumerate(grouping))
    else:
        assert 0 <= grouping.min() <= grouping.max() <= rows
        assert name == "counts" or np.all(np.diff(grouping) >= 0)


@examples(60)
@given(
    st.sampled_from([GEMM_QUANT, DEQUANTIZE]),
    st.dictionaries(st.sampled_from(WIDTHS), st.sampled_from([128, 256]), min_size=1),
    st.fixed_dictionaries(
        {"n": st.integers(1, 130), "group": st.sampled_from([32, 64, 128])}
        | dict.fromkeys(["zeros", "permuted"], st.integers(0, 1))
    ),
    st.integers(0, 127),
)
def test_a_random_weight_has_each_column_of_x_once(manifest, widths, values, padding):
    rows = sum(widths.values())
    sizes = {f"rows{bits}": count for bits, count in widths.items()} | {"rows": rows, "k": rows - padding}
    made = inputs_of(legal_case(manifest, values | sizes | ({"m": 1} if manifest is GEMM_QUANT else {})))
    assert "weight" in made
    if values["permuted"]:
        assert sorted(made["order"]) == [-1] * padding + list(range(rows - padding))


@examples(40)
@given(st.sampled_from([1, 128]), st.integers(0, 260), st.integers(0, 40))
def test_the_quantisers_reference_takes_any_size(block_rows, m, eighths):
    case = legal_case(QUANTIZE, {"block_rows": block_rows, "m": m, "k": 8 * eighths})
    made = call_hook(QUANTIZE.reference, constants({"x": np.ones((m, 8 * eighths), "f4"), "block_rows": block_rows}))
    assert {name: each.shape for name, each in made.items()} == {name: case.layouts[name].shape for name in made}
    np.testing.assert_allclose(made["q"], 448, rtol=2**-22)
