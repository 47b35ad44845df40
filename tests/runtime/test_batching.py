"""Batch axes that a call leaves out, and choices that it reads off strides."""

import shutil

import pytest
from support import TRANSPOSE, edit

from kernelctl.errors import InputError
from kernelctl.runtime import signature
from kernelctl.spec import batching
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import nominal_layouts

CONTRACT = """\
  batch: {type: int, default: 1}
  order: {type: [row, column], from_strides: "'row' if stride(x, 2) == 1 else 'column'"}
tensors:
  x: {type: "in f32[batch, m, n]", strides: [any, any, any], batched: true}
  y: {type: "out f32[batch, n, m]", strides: [any, any, 1], batched: true}
"""


@pytest.fixture
def file(tmp_path):
    path = shutil.copytree(TRANSPOSE, tmp_path / "stacked") / "kernel.yaml"
    edit(path, "tensors:\n  x: in f32[m, n]\n  y: out f32[n, m]\n", CONTRACT)
    return path


def form(*shape, strides=None):
    return shape, strides, "float32", 0


def read_call(manifest, **given):
    forms = batching.with_batch_axes(manifest, given)
    problem = signature.infer_problem(manifest, forms, {})
    return problem, signature.check_tensors(manifest, problem, forms, dict.fromkeys(given, 256))


@pytest.mark.parametrize(("strides", "order"), [(None, "row"), ((9, 1), "row"), ((1, 3), "column")])
def test_strides_show_a_choice(file, strides, order):
    assert read_call(load_manifest(file), x=form(3, 4, strides=strides))[0]["order"] == order


@pytest.mark.parametrize("x", [form(3, 4), form(1, 3, 4)])
def test_an_input_with_no_batch_of_its_own_is_shared(file, x):
    problem, layouts = read_call(load_manifest(file), x=x, y=form(5, 4, 3))
    assert (problem["batch"], layouts["x"].strides) == (5, (0, 4, 1))


def test_an_output_cannot_be_shared(file):
    with pytest.raises(InputError, match=r"y is written, but .* its elements overlap"):
        read_call(load_manifest(file), x=form(5, 3, 4), y=form(4, 3))


@pytest.mark.parametrize(("x", "shape"), [(form(3, 4), (4, 3)), (form(1, 3, 4), (1, 4, 3))])
def test_an_allocated_output_has_the_axis_if_an_input_has(file, x, shape):
    manifest = load_manifest(file)
    layout = nominal_layouts(manifest, read_call(manifest, x=x)[0])["y"]
    assert batching.as_allocated(manifest, "y", layout, {"x": x}).shape == shape


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("else 'column'", "else 'diagonal'", "from_strides.*diagonal"),
        ("stride(x, 2) == 1", "m == 1", "from_strides.*unknown name"),
        ("[any, any, 1]", "[m * n, any, 1]", "batched.*stride of `any`"),
    ],
)
def test_mistakes_are_named(file, old, new, message):
    edit(file, old, new)
    with pytest.raises(InputError, match=message):
        load_manifest(file)


def test_the_keys_may_have_any_letter_case(file):
    for key in ("type: [row", "from_strides", "batched"):
        file.write_text(file.read_text().replace(key, key.title().replace("Row", "row")))
    assert read_call(load_manifest(file), x=form(3, 4, strides=(1, 3)))[0]["order"] == "column"
