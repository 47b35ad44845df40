"""A manifest's `extends`, shared `let`s, named rules, named structs and fragments are written out before it is read."""

import re
from pathlib import Path

import pytest
import yaml
from support import H100, ROOT, entry
from support.disassembly import build
from support.fuzzing import fuzz, mutate_document
from support.schemas import validator

from kernelctl.compiler.request import RequestBuilder
from kernelctl.errors import InputError
from kernelctl.spec import yaml_text
from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.reader import built_in_kernels, load_manifest, read_manifest
from kernelctl.spec.plan import units_of
from kernelctl.spec.problem import Case
from kernelctl.spec.space import candidate_plans

SOURCE = """
struct View { float* data; long long stride; };
struct Job { View in; int sizes[2]; };
extern "C" __global__ void scale(Job job, View out) { out.data[0] = job.in.data[TILE]; }
"""
FRAGMENT = """
format: 2
let:
  threads: 32 * WARPS
  elements: m * n
  unused: SOMEONE_ELSES + 1
rules:
  fits: {threads <= 128: too many threads}
structs:
  view(t):
    data: t
    stride: i64(stride(t, 0))
"""
SHARING = """
format: 2
name: scale
fragments: common.yaml
problem: {m: int, n: int}
tensors:
  x: {type: "in f32[m, padded]", strides: [any, 1]}
  y: {extends: x, type: "out f32[m, n]"}
require: [small]
work: {bytes: 8 * elements}
reference: unverified
tolerance: {relative: error, of_scale: 0}
let:
  padded: n + 1
  error: 1 / padded
  WARPS: 2
  tiles: cdiv(elements, TILE)
rules:
  small: elements < 2**20
structs:
  job(t, rows):
    in: view(t)
    sizes: [i32(rows * 2), i32(n)]
variants:
  wide:
    extends: narrow
    params: {TILE: [64, 128], WARPS: [4, 8]}
    defines: {WIDE: 1}
    let: {tiles: "cdiv(m, TILE)"}
  narrow:
    source: scale.cu
    entry: scale
    params: {TILE: [16, 32]}
    defines: {WIDE: 0, OTHER: 7}
    require: [fits, TILE <= m]
    grid: tiles
    block: threads
    args: job(x, m + 1), view(y, stride=i64(n))
"""
FLAT = """
format: 1
name: scale
problem: {m: int, n: int}
tensors:
  x: {type: "in f32[m, n + 1]", strides: [any, 1]}
  y: {type: "out f32[m, n]", strides: [any, 1]}
reference: unverified
tolerance: exact
variants:
  narrow: &narrow
    source: scale.cu
    entry: scale
    params: {TILE: [16, 32]}
    defines: {WIDE: 0, OTHER: 7}
    grid: cdiv(m * n, TILE)
    block: 64
    args: struct(struct(x, i64(stride(x, 0))), i32(2 * m + 2), i32(n)), struct(y, i64(n))
  wide:
    <<: *narrow
    params: {TILE: [64], WARPS: [4]}
    defines: {WIDE: 1, OTHER: 7}
    grid: cdiv(m, TILE)
    block: 32 * WARPS
"""
PROBLEM = {"m": 100, "n": 7}


def load(manifest=SHARING, fragment=FRAGMENT, **others):
    Path("k").mkdir(exist_ok=True)
    files = {"kernel.yaml": manifest, "common.yaml": fragment, "scale.cu": SOURCE}
    for name, text in (files | {f"{name}.yaml": text for name, text in others.items()}).items():
        Path("k", name).write_text(text)
    return load_manifest("k")


def plans(manifest):
    found = candidate_plans(Case.nominal(manifest, entry(manifest, PROBLEM).problem, H100))
    return {str(candidate): (plan.hash, plan.steps[0].unit.defines) for candidate, plan in found.items()}


def test_it_means_what_the_flat_manifest_does():
    manifest = load()
    assert len(plans(manifest)) == 3
    assert plans(manifest) == plans(load(FLAT))
    assert list(manifest.variants) == ["wide", "narrow"]
    assert (manifest.bytes(dict(PROBLEM)), manifest.tolerance["y"].relative(dict(PROBLEM))) == (5600, 1 / 8)
    with pytest.raises(InputError, match=r"needs m \* n < 2 \*\* 20"):
        Case.nominal(manifest, {"m": 1024, "n": 1024}, H100).check_contract()


def test_the_stored_form_is_flat_and_needs_no_files():
    manifest = load()
    assert not re.search("extends|fragments|structs|rules|unused", str(manifest.document))
    assert plans(read_manifest(DocValue(manifest.document, "bundle"), None)) == plans(manifest)
    with pytest.raises(InputError, match="bundle: fragments: a stored manifest cannot use fragments"):
        read_manifest(DocValue(yaml.safe_load(SHARING), "bundle"), None)


def test_a_manifest_that_shares_nothing_is_stored_as_it_was_written():
    assert load(FLAT).document == yaml_text.load(Path("k/kernel.yaml"))


def test_the_example_in_the_manual_is_valid():
    section = (ROOT / "docs/manifest.md").read_text().partition("## Sharing parts")[2]
    document = yaml.safe_load(section.partition("```yaml")[2].partition("```")[0])
    validator("manifest").validate(document)
    manifest = read_manifest(DocValue(document, "manual"), None)
    found = candidate_plans(Case.nominal(manifest, {"m": 64, "n": 64}, H100))
    grids = {str(candidate): plan.steps[0].grid[0] for candidate, plan in found.items()}
    assert (grids["scalar WARPS=4"], grids["vector WARPS=4"]) == (32, 8)


def test_fuzz_what_is_shared():
    load()

    def read(document):
        plans(read_manifest(DocValue(document, "kernel.yaml"), Path("k")))

    fuzz(read, [yaml.safe_load(SHARING)], mutate_document, 200)


def test_the_schema_accepts_it():
    validator("manifest").validate(yaml.safe_load(SHARING))


def test_keys_may_be_in_any_case_and_the_format_left_out():
    loud = re.sub(r"\b(extends|let|rules|structs|fragments|args|require|grid|type):", lambda m: m[0].title(), SHARING)
    assert plans(load(loud.replace("format: 2", ""), "\ufeff" + FRAGMENT.replace("\n", "\r\n"))) == plans(load())


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("i32(n)]", "i32(n)]", None),
        ("i32(n)]", "f32(n)]", r"args gives sizes\[1\] as a float"),
        ("    sizes: [i32(rows * 2), i32(n)]\n", "", "the source has members that args lacks"),
    ],
)
def test_the_compiler_checks_each_member(old, new, reason):
    manifest = load(SHARING.replace(old, new))
    chosen = entry(manifest, PROBLEM, "narrow")
    if reason is None:
        assert build(manifest, chosen.candidate, chosen.problem, "sm90").resources.param_sizes == (24, 16)
    else:
        [unit] = units_of(manifest, chosen.candidate, chosen.problem, "sm90")
        assert re.search(reason, RequestBuilder().build(unit).reason)


def test_fragments_nest_and_the_nearest_definition_holds():
    both = SHARING.replace("common.yaml", "[left.yaml, right.yaml]")
    left, right = "fragments: common.yaml", "fragments: common.yaml\nlet: {threads: 16 * WARPS}"
    assert plans(load(both, left=left, right=left)) == plans(load())
    with pytest.raises(InputError, match=r"kernel.yaml: fragments\[1\]: an earlier fragment has a let 'threads' too"):
        load(both, left=left, right=right)
    settled = load(both.replace("  WARPS: 2", "  WARPS: 2\n  threads: 32 * WARPS"), left=left, right=right)
    assert plans(settled) == plans(load())
    assert plans(load(SHARING.replace("common.yaml", "right.yaml"), right=right)) != plans(load())


DOUBLING_LETS = "".join(f"  a{i}: a{i + 1} + a{i + 1}\n" for i in range(24)) + "  a24: m\n"
DOUBLING_STRUCTS = "".join(f"  s{i}: {{a: s{i + 1}(), b: s{i + 1}()}}\n" for i in range(14)) + "  s14: {a: x}\n"
# Nothing grows here, since no parameter is used, but the work multiplies by 8 at each level.
DISCARDING_STRUCTS = (
    "".join(f"  d{i}(p): {{a: {f'd{i + 1}(' * 8}x{')' * 8}}}\n" for i in range(12)) + "  d12(p): {a: x}\n"
)
CHAIN = "".join(f"  v{i}: {{extends: v{i + 1}}}\n" for i in range(500)) + "  v500: {extends: narrow}\n"
COPIES = "".join(f"  v{i}: {{extends: big}}\n" for i in range(500)) + f"  big: {{flags: {['-O3'] * 1000}}}\n"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format: 2\nname": "format: 1\nname"}, "kernel.yaml: fragments: this key needs `format: 2`"),
        ({"format: 2\nlet": "format: 3\nlet"}, "common.yaml: format 3 is newer"),
        ({"fragments:": "fragment:"}, "kernel.yaml: unknown key 'fragment'; did you mean 'fragments'?"),
        ({"common.yaml": "comon.yaml"}, "kernel.yaml: fragments: no such file"),
        ({"format: 2\nlet": "fragments: common.yaml\nlet"}, "common.yaml: fragments: the fragment common.yaml uses it"),
        ({"format: 2\nlet": "variants: {}\nlet"}, "common.yaml: unknown fragment key 'variants'"),
        ({"extends: narrow": "extend: narrow"}, "variants.wide: unknown key 'extend'; did you mean 'extends'?"),
        ({"extends: narrow": "extends: narow"}, "variants.wide.extends: unknown variant 'narow'; did you mean"),
        ({"extends: x": "extends: y"}, "tensors.y.extends: y extends itself: y -> y"),
        ({"source:": "extends: wide\n    source:"}, "variants.narrow.extends: wide extends itself: wide -> narrow ->"),
        ({"tolerance:": "peer_reference: {extends: reference}\ntolerance:"}, "reference has no keys to inherit"),
        ({"TILE <= m]": "TILE <= mm]"}, "variants.narrow.require[1]: in `TILE <= mm`: unknown name 'mm'"),
        ({"[fits,": "[fit,"}, "variants.narrow.require[0]: unknown rule 'fit'; did you mean 'fits'?"),
        ({"  WARPS: 2": "  WARPS: 2\n  fits: 1"}, "require[0]: 'fits' names both a rule and a value"),
        ({"threads <= 128": "thread <= 128"}, "common.yaml: rules.fits: in `thread <= 128`: unknown name 'thread'"),
        ({"  WARPS: 2\n": ""}, "common.yaml: let.threads: in `32 * WARPS`: unknown name 'WARPS'"),
        ({"  WARPS: 2\n": ""}, "(as used by variants.narrow)"),
        ({"SOMEONE_ELSES + 1": "1 +"}, "common.yaml: let.unused: in `1 +`: invalid syntax"),
        ({"  WARPS: 2": "  WARPS: 2\n  m: 3"}, "kernel.yaml: let.m: the name 'm' is already in use"),
        ({"  WARPS: 2": "  WARPS: threads"}, "is defined in terms of itself"),
        ({"padded: n + 1": "padded: error"}, "kernel.yaml: let.padded: padded is defined in terms of itself"),
        (
            {"padded: n + 1": "padded: TILE"},
            "let.padded: used outside a variant, it cannot have an unknown name 'TILE'",
        ),
        ({"job(x, m + 1)": "jobs(x, m)"}, "variants.narrow.args: unknown argument type 'jobs'; did you mean 'job'?"),
        ({"job(x, m + 1)": "job(x)"}, "variants.narrow.args: job(t, rows) takes 2 arguments, and is given 1"),
        ({"stride=i64(n)": "strides=i64(n)"}, "args: unknown member of view 'strides'; did you mean 'stride'?"),
        ({"stride=i64(n)": "stride=n"}, "variants.narrow.args: a scalar argument needs its C type"),
        ({"i64(stride(t, 0))": "i64(pitch)"}, "common.yaml: structs.view(t).stride: in `i64(pitch)`: unknown name"),
        ({"data: t": "data: job(t, 1)"}, "common.yaml: structs.view(t).data: the struct job contains itself"),
        ({"job(t, rows)": "job(t, t)"}, "structs.job(t, t): a parameter is listed twice"),
        ({"job(t, rows)": "i32(t, rows)"}, "the name 'i32' is already in use"),
        ({"  WARPS: 2\n": f"  WARPS: 2\n{DOUBLING_LETS}", "8 * elements": "a0"}, "limit of 2000 characters"),
        ({"  WARPS: 2\n": f"  WARPS: a0\n{DOUBLING_LETS}"}, "the limit of"),
        ({"  job(t,": f"{DOUBLING_STRUCTS}  job(t,", "job(x, m + 1)": "s0()"}, "limit of 2000 characters"),
        ({"  job(t,": f"{DISCARDING_STRUCTS}  job(t,", "job(x, m + 1)": "d0(x)"}, "grows past the limit"),
        ({"variants:\n": f"variants:\n{CHAIN}"}, "`extends` is nested deeper than the limit"),
        ({"variants:\n": f"variants:\n{COPIES}"}, "grows past the limit"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_an_error_names_the_place_that_was_written(changes, message):
    texts = [SHARING, FRAGMENT]
    for old, new in changes.items():
        assert any(old in text for text in texts)
        texts = [text.replace(old, new) for text in texts]
    with pytest.raises(InputError, match=re.escape(message)):
        load(*texts)


def test_the_built_in_manifests_have_no_anchors_and_name_their_structs_members():
    for path in ROOT.glob("kernels/**/*.yaml"):
        assert not any(isinstance(token, yaml.AnchorToken) for token in yaml.scan(path.read_text(), yaml.CSafeLoader))
    structs = [
        arg
        for name in built_in_kernels()
        for variant in load_manifest(name).variants.values()
        for launch in variant.launches
        for arg in launch.args
        if hasattr(arg, "names")
    ]
    assert structs
    assert all(struct.names for struct in structs)
