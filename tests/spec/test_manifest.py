"""A manifest reads the same however it was saved, and a faulty one gets an error that names its place."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import H100, ROW_SUMS, TRANSPOSE, copy_kernel, edit, entry
from support.properties import examples

from kernelctl.errors import InputError
from kernelctl.spec import yaml_text
from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.reader import load_manifest, read_manifest
from kernelctl.spec.plan import make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.space import candidate_plans


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tolerance:", "tolerence:", "unknown key 'tolerence'; did you mean 'tolerance'?"),
        ("    block:", "    blocks:", "variants.tiled: unknown key 'blocks'; did you mean 'block'?"),
        ("  n: int", "  n: int\n  n: int", "line 5: duplicate key 'n'"),
        ("name:", "format: 3\nnew_key: 1\nname:", "format 3 is newer than this kernelctl reads"),
        ("ROWS <= TILE", "ROWS <= TILES", "variants.tiled.require[0]: in `ROWS <= TILES`: unknown name"),
        ("transpose.cu", "missing.cu", "variants.tiled.source: no such file"),
        ("reference.py", "missing.py", "reference: no such file"),
        ("[0, 1]", "[]", "variants.tiled.params.PAD: there must be at least one value"),
        ("[0, 1]", "[0, '1; evil()']", "params.PAD[1]: expected a number or a name"),
        ("PAD: 1}", "PAD: 2}", "variants.tiled.default.PAD: unknown value 2"),
        ("in f32", "in f33", "tensors.x: unknown element type 'f33'; did you mean 'f32'?"),
        ("x: in f32[m, n]", "x: {type: 'in f32[m, n]', may_alias: y}", "tensors.x.may_alias: only an output has"),
        ("y: out f32[n, m]", "y: {type: 'out f32[n, m]', may_alias: [xx]}", "may_alias[0]: unknown input 'xx'"),
        ("y: out f32[n, m]", "y: {type: 'out f32[n, m]', may_alias: y}", "tensors.y.may_alias: unknown input 'y'"),
        ("y: out f32[n, m]", "y: {type: 'out f32[n]', may_alias: x}", "x has 2 axes and this output 1"),
        ("name:", "data: [golden.npy]\nname:", "data[0]: no such file"),
        ("name:", "data: .\nname:", "data: no such file"),
        (
            "name:",
            f"data: {TRANSPOSE / 'reference.py'}\nname:",
            "data: expected a path relative to the kernel's folder",
        ),
        ("i32(m)", "m", "needs its C type, as in i32(m)"),
        ("args: y,", "args: yy,", "unknown argument 'yy'"),
        ("entry: transpose", "entry: t<{TILES}>", "did you mean 'TILE'?"),
        ("entry: transpose", "entry: transpose\n    targets: [sm91]", "targets[0]: unknown target 'sm91'"),
        ("      PAD:", "      m:", "the name 'm' is already in use"),
        ("    require:", "    let: {a: b, b: a}\n    require:", "defined in terms of itself"),
        ("cdiv(n, TILE),", "blocks,", "only `cost` can use blocks"),
        (
            "      PAD:",
            "".join(f"      P{i}: [1, 2, 3, 4, 5, 6, 7, 8]\n" for i in range(9)) + "      PAD:",
            "limit of 20,000,000",
        ),
        (
            "    require:",
            "    let: {a0: m, " + ", ".join(f"a{i + 1}: a{i} + a{i}" for i in range(30)) + "}\n    require:",
            "limit of 20,000",
        ),
        (
            "name:",
            "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)) + "name:",
            "aliases expand past",
        ),
        ("name:", "a: &a [*a]\nname:", "contains itself"),
        ("name:", "a: " + "[" * 100 + "\nname:", "nested deeper than the limit"),
        ("name: transpose", "name: !!python/object/apply:os.getcwd []", "is not supported"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_manifest_names_its_file_key_and_fault(old, new, message):
    edit(copy_kernel(TRANSPOSE) / "kernel.yaml", old, new)
    with pytest.raises(InputError) as raised:
        load_manifest("kernel")
    assert str(raised.value).startswith("kernel/kernel.yaml: ")
    assert message in str(raised.value)


def test_may_alias_and_data_are_read():
    tensors = {"x": "in f32[m, n]", "y": {"type": "out f32[n, m]", "may_alias": "X"}}
    manifest = load_manifest(copy_kernel(TRANSPOSE, top={"tensors": tensors, "data": "transpose.cu"}))
    assert (manifest.tensors["y"].may_alias, manifest.data) == (("x",), (Path("kernel/transpose.cu").resolve(),))


def garbled_copies(value):
    """Yield functions that each return a copy of the document with one value, at any depth, replaced."""
    yield lambda junk: junk
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for inner in garbled_copies(value[key]):

            def replaced(junk, key=key, inner=inner):
                copy = value.copy()
                copy[key] = inner(junk)
                return copy

            yield replaced


def test_garbled_manifests_only_ever_raise_input_errors():
    was_refused, document = [], yaml_text.load(ROW_SUMS / "kernel.yaml")
    junk = [None, 0, -1, 2.5, True, "", "m", "x y", [], [None], [[1]], {}, {1: 2}, {"type": []}]

    @examples(400)
    @given(st.sampled_from(list(garbled_copies(document))), st.sampled_from(junk))
    def check(garbled, value):
        try:
            manifest = read_manifest(DocValue(garbled(value), "kernel.yaml"), ROW_SUMS)
            candidate_plans(Case.nominal(manifest, entry(manifest, {"m": 5}).problem, H100))
            was_refused.append(False)
        except InputError:
            was_refused.append(True)

    check()
    assert 250 < sum(was_refused) < len(was_refused)


def plans_of(folder):
    manifest = load_manifest(folder)
    return {str(c): plan.hash for c, plan in candidate_plans(Case.nominal(manifest, {"m": 99, "n": 70}, H100)).items()}


@pytest.mark.parametrize(
    "save",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("tensors", "Tensors").replace("in f32", "IN F32").replace("exact", "Exact").encode(),
        lambda text: text.replace(
            "grid: cdiv(n, TILE), cdiv(m, TILE)", "grid: [cdiv(n, TILE), cdiv(m, TILE)]"
        ).encode(),
        lambda text: text.replace("[16, 32, 64]", "[016, 0x20, 64]").encode(),
    ],
)
def test_a_manifest_as_people_save_it_means_the_same(save):
    path = copy_kernel(TRANSPOSE) / "kernel.yaml"
    path.write_bytes(save(path.read_text()))
    assert plans_of("kernel") == plans_of(TRANSPOSE)


def test_launch_hashes_are_those_that_stored_tables_have():
    assert plans_of(TRANSPOSE)["tiled TILE=32 ROWS=8 PAD=1"] == "67c054d8d7618518"
    manifest = load_manifest(ROW_SUMS)
    stored = entry(manifest, {"m": 100})
    assert make_plan(stored.case(manifest), stored.candidate).hash == "c11fdcf4e513df92"
