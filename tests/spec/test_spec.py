"""These tests cover the listing of candidates, workloads, targets and the text of tables."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
from support import H100, TRANSPOSE, copy_kernel, entry, sizes, write_table

from kernelctl.errors import InputError
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.plan import Plan
from kernelctl.spec.problem import Case
from kernelctl.spec.space import candidate_plans, combinations, plan_or_reason
from kernelctl.spec.tables.table import load_table
from kernelctl.spec.target import find_target, gpu_name, targets
from kernelctl.spec.workload import resolve_tasks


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
        ("- {kernel: gemm, m: 1,024, n: 8, k: 8}", "the comma in 1,024 may be a thousands separator"),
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
    assert list(targets()) == [f"sm{n}" for n in (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)]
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
