"""A kernel whose manifest lets callers pass any strides is verified on slices of wider tensors."""

import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import H100, edit, simulated, sizes, small_transpose
from support.properties import examples

from kernelctl.errors import InputError
from kernelctl.measure.results import Fault
from kernelctl.runtime.loading import open_store
from kernelctl.runtime.overlap import overlaps_itself
from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.reader import load_manifest, read_manifest
from kernelctl.spec.padding import with_padding
from kernelctl.spec.problem import Case
from kernelctl.spec.workload import resolve_tasks

TENSORS = {
    "x": {"type": "in f32[m, n]", "strides": ["any", 1]},
    "y": {"type": "out f32[n, m]", "strides": ["any", 1]},
}


def served(kernel, padding, m=64, n=64):
    store = open_store(kernel, ["tables"], None)
    case = with_padding(Case.nominal(store.manifest, {"m": m, "n": n}, H100), padding)
    return next(store.lookup.selections(case, H100, None)).candidate


def tune(kernel, is_wrong, *problems):
    def clock(case, build):
        tile = build.plan.steps[0].block[0]
        return Fault("wrong_value", "y[0]") if is_wrong(case, tile) else tile

    tasks = resolve_tasks([str(kernel)], problems or ["m=64", "n=64"])
    return simulated.tune(tasks, simulated.SimulatedRunner(clock, noise=0), fresh=False)[0]


def test_a_kernel_that_ignores_a_stride_gets_no_entry_and_the_command_repeats_the_failure(any_cli):
    kernel = small_transpose(top={"tensors": TENSORS})
    tune_it = ["tune", kernel, *sizes(m=64, n=48), "--fast", "--tables", "tables"]
    done = any_cli(*tune_it, status=1)
    assert "m=64 n=48 with padded rows of x, y" in done.stderr
    command = next(line for line in done.stderr.splitlines() if "--pad" in line)
    assert "along axis 0" in any_cli(*shlex.split(command)[1:], status=1).stdout
    assert "padded rows" in any_cli("lookup", kernel, *sizes(m=64, n=48), "--tables", "tables", status=2).stderr
    edit(kernel / "kernel.yaml", "    - ROWS <= TILE", "    - stride(x, 0) == n and stride(y, 0) == m")
    assert "is served again" in any_cli(*tune_it).stderr


def test_a_mix_up_of_two_tensors_strides_shows():
    kernel = small_transpose(top={"tensors": TENSORS})
    is_mixed_up = lambda case, tile: case.padding.get("x") != case.padding.get("y")  # noqa: E731
    assert tune(kernel, is_mixed_up).status == "failed"


def test_strides_that_a_rule_ties_together_are_padded_alike():
    kernel = small_transpose(top={"tensors": TENSORS, "require": ["stride(x, 0) - n == stride(y, 0) - m"]})
    assert tune(kernel, lambda case, tile: case.padding).status == "failed"


@pytest.mark.parametrize("problems", [("m=64", "n=64"), ("m=32..128", "n=64")], ids=["problem", "range"])
def test_another_config_takes_over_from_one_that_fails_on_padded_rows(problems):
    kernel = small_transpose(top={"tensors": TENSORS}, params={"TILE": [16, 32], "ROWS": [8], "PAD": [1]})
    for _ in range(2):
        result = tune(kernel, lambda case, tile: case.padding and tile == 16, *problems)
        assert served(kernel, {"x": 4}).config["TILE"] == 32
    assert {entry.candidate.config["TILE"] for entry in result.entries} == {32}


def test_a_problem_of_one_row_does_not_stand_for_the_others():
    kernel = small_transpose(top={"tensors": TENSORS | {"y": "out f32[n, m]"}})
    tune(kernel, lambda case, tile: case.padding and case.problem["m"] > 1, "m=1", "n=64")
    with pytest.raises(InputError, match="padded rows of x"):
        served(kernel, {"x": 4})


def test_an_innermost_stride_that_is_free_is_tried_too():
    kernel = small_transpose(top={"tensors": TENSORS | {"x": {"type": "in f32[m, n]", "strides": ["any", "any"]}}})
    assert tune(kernel, lambda case, tile: case.layouts["x"].strides[1] != 1).status == "failed"


def test_a_rule_that_fixes_one_tensors_stride_leaves_the_others_padded():
    tensors = {"a": TENSORS["x"], "b": TENSORS["x"], **TENSORS}
    kernel = small_transpose(top={"tensors": tensors, "require": ["stride(a, 0) == n"]})
    assert tune(kernel, lambda case, tile: "y" in case.padding).status == "failed"


@pytest.mark.parametrize(
    ("rule", "padding", "m"),
    [
        ("stride(x, 0) != n", {"x": 64}, 64),
        ("align(x) < 16", {"x": 1}, 64),
        ("m > 5000", {}, 6000),
        ("m * n > 2**22", {}, 70000),
    ],
)
def test_a_variant_that_no_tuned_problem_gets_is_verified_too(rule, padding, m):
    kernel = small_transpose(top={"tensors": TENSORS | {"y": "out f32[n, m]"}}, require=[f"not ({rule})"])
    document = yaml.safe_load(Path(kernel, "kernel.yaml").read_text())
    document["variants"]["other"] = {"extends": "tiled", "require": [rule], "block": "8, ROWS"}
    Path(kernel, "kernel.yaml").write_text(yaml.safe_dump(document, sort_keys=False))
    assert tune(kernel, lambda case, threads: threads == 8).status == "measured"
    with pytest.raises(InputError, match=r"other .* failed verification"):
        served(kernel, padding, m)


def test_a_variant_that_can_run_nothing_here_is_named(cli):
    kernel = small_transpose()
    (kernel / "kernel.yaml").write_text(
        (kernel / "kernel.yaml").read_text() + "  other: {extends: tiled, require: [sms > 999]}\n"
    )
    edit(kernel / "kernel.yaml", "ROWS <= TILE", "m % 2 == 0")
    done = cli("tune", kernel, *sizes(m=8, n=8), "--fast", "--tables", "tables")
    assert "the fallback other TILE=32 ROWS=8 PAD=1 was not verified" in done.stderr
    cli("build", kernel, "--tables", "tables", "--check")


def test_pad_is_refused_for_a_contiguous_tensor(cli):
    done = cli("run", small_transpose(), *sizes(m=8, n=8), "--pad", "x=4", status=2)
    assert "x has no stride of `any`" in done.stderr


@examples(60)
@given(st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=4), st.integers(1, 20))
def test_padding_keeps_fixed_strides_and_never_makes_elements_overlap(axes, elements):
    document = yaml.safe_load(Path(small_transpose(), "kernel.yaml").read_text())
    shape = [extent for extent, _ in axes]
    dense = Case.nominal(_with_x(document, {"type": f"in f32{shape}"}), {"m": 1, "n": 1}, H100).layouts["x"].strides
    strides = ["any" if is_free else stride for (_, is_free), stride in zip(axes, dense, strict=True)]
    case = Case.nominal(_with_x(document, {"type": f"in f32{shape}", "strides": strides}), {"m": 1, "n": 1}, H100)
    layout = with_padding(case, {"x": elements}).layouts["x"]
    assert not overlaps_itself(layout)
    assert all(rule in ("any", stride) for rule, stride in zip(strides, layout.strides, strict=True))
    is_spread = elements % 2 == 1 and all(is_free for _, is_free in axes)
    assert (layout.strides != dense) == (is_spread or (len(axes) > 1 and axes[0][1]))


def _with_x(document, x):
    tensors = {"x": x, "y": "out f32[n, m]"}
    return read_manifest(DocValue(document | {"tensors": tensors}, "kernel.yaml"), load_manifest("kernel").folder)
