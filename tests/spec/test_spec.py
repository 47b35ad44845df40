"""Manifests, expressions, workloads, targets and tables, as text."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
from support import H100, ROW_SUMS, TRANSPOSE, copy_kernel, edit, entry, random_expression, sizes, write_table
from support.expressions import parse

from kernelctl.errors import InputError
from kernelctl.spec import yaml_text
from kernelctl.spec.expr.tree import Undefined, cdiv, round_up
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.plan import Plan, make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.space import candidate_plans, combinations, plan_or_reason
from kernelctl.spec.tables.table import load_table
from kernelctl.spec.target import find_target, gpu_name, targets
from kernelctl.spec.workload import resolve_tasks


def test_expressions_mean_what_they_do_in_python():
    rng, defined = random.Random(0), 0
    for _ in range(1500):
        text, scope = random_expression(rng), {name: rng.randint(-9, 30) for name in "xyz"}
        try:
            value = parse(text)(dict(scope))
        except Undefined:
            continue
        defined += 1
        assert value == eval(text, {"cdiv": cdiv, "round_up": round_up}, scope), (text, scope)
    assert defined > 700


def test_knowing_some_variables_never_changes_a_condition():
    rng = random.Random(1)
    for _ in range(500):
        expr, scope = parse(random_expression(rng)), {name: rng.randint(0, 5) for name in "xyz"}
        try:
            value = expr(dict(scope))
        except Undefined:
            continue
        assert bool(expr.node.given({"x": scope["x"], "y": scope["y"]}).evaluate(scope)) == bool(value)


@pytest.mark.parametrize("text", ["x // 0", "x % 0", "2 ** 63", "2 ** 10 ** 10", "1 << -1", "x * 2**62"])
def test_what_has_no_value_is_undefined_at_once(text):
    with pytest.raises(Undefined):
        parse(text)({"x": 2})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os')", "unknown function"),
        ("x.real", "not allowed"),
        ("[x][0]", "not allowed"),
        ("lambda: 1", "not allowed"),
        ("x +", "invalid syntax"),
        ("xx", "unknown name 'xx'; did you mean 'x'?"),
        ("x / 2", "use // or cdiv"),
        ("cdiv(x)", "cdiv takes 2"),
        ("dtype == 'bf61'", "did you mean 'bf16'?"),
        ("dtype + 1", "a name can only be compared"),
        ("sizeof(x)", "sizeof takes an element type"),
        ("x is y", "compare with"),
        ("1" + "+1" * 1000, "limit of 2000 characters"),
        ("-" * 1500 + "1", "limit of 100|cannot be parsed"),
        ("(" * 500 + "1" + ")" * 500, "parentheses"),
        ("9" * 30, "overflows"),
    ],
)
def test_a_bad_expression_names_its_file_key_and_fault(text, message):
    with pytest.raises(InputError, match=f"^file: key: .*({message.replace('?', '.')})"):
        parse(text)


def test_garbled_expressions_only_ever_raise_input_errors():
    rng, refused = random.Random(2), 0
    for _ in range(1500):
        text = list(random_expression(rng, 2))
        for _ in range(rng.randint(1, 3)):
            text[rng.randrange(len(text))] = rng.choice([*"()[]'\",.:=*/\\# \n\0é1x", "dtype", "1.5", "1j"])
        try:
            parse("".join(text), "int", "real")({"x": 1, "y": -2, "z": 0, "dtype": "f16"})
        except (InputError, Undefined):
            refused += 1
    assert 500 < refused < 1500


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
        ("name: transpose", "name: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_manifest_names_its_file_key_and_fault(old, new, message):
    edit(copy_kernel(TRANSPOSE) / "kernel.yaml", old, new)
    with pytest.raises(InputError) as raised:
        load_manifest("kernel")
    assert str(raised.value).startswith("kernel/kernel.yaml: ")
    assert message in str(raised.value)


def test_garbled_manifests_only_ever_raise_input_errors():
    rng, path, refused = random.Random(3), copy_kernel(ROW_SUMS) / "kernel.yaml", 0
    document = yaml_text.load(path)

    def garbled(value):
        if isinstance(value, dict | list) and value and rng.random() < 0.85:
            key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
            copy = value.copy()
            copy[key] = garbled(value[key])
            return copy
        return rng.choice([None, 0, -1, 2.5, True, "", "m", "x y", [], [None], [[1]], {}, {1: 2}, {"type": []}])

    for _ in range(400):
        path.write_text(yaml_text.line(garbled(document)))
        try:
            manifest = load_manifest(path)
            candidate_plans(Case.nominal(manifest, entry(manifest, {"m": 5}).problem, H100))
        except InputError:
            refused += 1
    assert refused > 250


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


def test_the_quick_enumeration_finds_what_judging_every_combination_does():
    gemm = load_manifest("gemm")
    case = Case.nominal(gemm, {"batch": 1, "m": 40, "n": 3000, "k": 4096, "dtype": "f16", "layout": "nt"}, H100)
    every = [
        c
        for variant in gemm.variants.values()
        for c in combinations(variant)
        if isinstance(plan_or_reason(case, c), Plan)
    ]
    assert set(candidate_plans(case)) == set(every)


def test_candidates_lists_every_combination_with_its_reason(cli):
    rows = cli("candidates", TRANSPOSE, *sizes(m=100, n=100), "--target", "h100", "--json").json
    assert len(rows) == 30
    rejected = {(r["config"]["TILE"], r["config"]["ROWS"]): r["reason"] for r in rows if r["status"] == "rejected"}
    assert rejected.keys() == {(16, 32), (64, 32)}
    assert rejected[16, 32] == "needs ROWS <= TILE"
    assert "64x32x1 threads" in rejected[64, 32]


def test_arguments_that_do_not_match_the_source_are_rejected(cli):
    kernel = copy_kernel(TRANSPOSE, args="y, x, i64(m), i32(n)")
    [row] = cli("candidates", kernel, *sizes(m=9, n=9), "--target", "80", "--compile", "--fast", "--json").json
    assert row["reason"] == "transpose takes arguments of [8, 8, 4, 4] bytes, but args gives [8, 8, 8, 4]"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["candidates", "gem"], "unknown kernel 'gem'; did you mean 'gemm'?"),
        (["tune", "quickstar"], "did you mean 'quickstart'?"),
        (["tune", "missing.yaml"], "missing.yaml: No such file"),
        (["tune", TRANSPOSE, "-p", "m=1"], "missing problem key 'n'"),
        (["tune", TRANSPOSE, *sizes(m="1.5", n=1)], "-p: m: expected a whole number"),
        (["tune", TRANSPOSE, "-p", "m"], "expected NAME=VALUE"),
        (["lookup", TRANSPOSE, *sizes(m=1, n=1), "--target", "sm_91"], "unknown target 'sm_91'; did you mean 'sm90'?"),
        (["lookup", TRANSPOSE, *sizes(m=1, n=1), "--tables", "nowhere"], "nowhere: no such folder"),
        (["lookup", "gemm", *sizes(m=1, n=8, k=8, dtype="fp32")], "-p: dtype: unknown value 'fp32'"),
        (["tune", "kernel", *sizes(m=1, n=1)], "no config is left for sm90: 30 x needs TILE > 99"),
    ],
)
def test_bad_usage_gets_one_line_and_exit_2(cli, args, message):
    copy_kernel(TRANSPOSE, require=["TILE > 99"])
    [line] = [line for line in cli(*args, status=2).stderr.splitlines() if line]
    assert message in line


def problems(*args):
    return [tuple(task.problem.values()) for task in resolve_tasks(*args)]


def test_workloads_and_options_multiply_out_alike():
    Path("w.yaml").write_text(
        "- {kernel: gemm, m: [1, 16], n: 8, k: [8, 16]}\n- {Kernel: GEMM, M: 1, n: '8', k: 8, dtype: BF16}"
    )
    assert problems(["w.yaml"]) == [(1, m, 8, k, "bf16", "nt") for m in (1, 16) for k in (8, 16)]
    assert problems(["gemm"], ["m=1, 16", "N=8", "k=8", "k=16"]) == problems(["w.yaml"])
    assert [len(problems([suite])) for suite in ("gemm", "fp8", "grouped")] == [21, 24, 12]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no problems"),
        ("- {m: 1}", r"\[0\]: missing key 'kernel'"),
        ("- {kernel: gemmm, m: 1}", r"\[0\].kernel: unknown kernel 'gemmm'; did you mean 'gemm'"),
        ("- {kernel: gemm, m: -1, n: 8, k: 8}", r"\[0\].m: expected a whole number of at least 0, found -1"),
        ("- {kernel: gemm, m: 1,024, n: 8, k: 8}", "unknown problem key 24"),
        ("format: 2\nproblems: []", "format 2 is newer"),
        (f"- {{kernel: gemm, m: &a {list(range(1000))}, n: *a, k: *a}}", "limit of 10,000 problems"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_workload_is_refused(text, message):
    Path("w.yaml").write_text(text)
    with pytest.raises(InputError, match=f"^w.yaml: .*{message}"):
        resolve_tasks(["w.yaml"])


def test_targets_have_their_usual_spellings():
    assert list(targets()) == ["sm80", "sm89", "sm90", "sm100", "sm120"]
    assert {find_target(name).name for name in ("sm90", "sm_90a", "90", "9.0", "H100", "compute_90", "SM90")} == {
        "sm90"
    }
    assert gpu_name("NVIDIA H100 80GB HBM3", 132) == H100.name != gpu_name("NVIDIA H100 PCIe", 114)


def test_tables_round_trip_sorted_with_one_line_per_entry():
    rng, manifest, entries = random.Random(4), load_manifest(TRANSPOSE), []
    for m in rng.sample(range(1, 10**6), 50):
        hashes = [rng.choice(["1234567890123456", "0000000000e12345", f"{rng.getrandbits(64):016x}"]) for _ in range(2)]
        evidence = {"us": rng.choice([None, 1e-3, 12.5]), "cubins": (hashes[0],), "launch": hashes[1], "method": "no"}
        card = rng.choice([H100, replace(H100, clusters=(132, 66, 40, 32, 22, 16, 16, 16))])
        entries.append(entry(manifest, {"m": m, "n": 3}, gpu=card, evidence=evidence, ROWS=rng.choice([2, 4])))
    path = write_table(manifest, entries)
    assert list(load_table(manifest, path).entries) == sorted(entries, key=lambda each: each.problem["m"])
    assert len(path.read_text().splitlines()) == 6 + len(entries)
