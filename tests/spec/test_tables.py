"""These tests cover how tables are found, and what rewriting one keeps."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import H100, TRANSPOSE, edit, entry, write_table

import kernelctl
from kernelctl.errors import InputError
from kernelctl.spec import yaml_text
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.tables.folders import SHIPPED, find_tables, table_folders
from kernelctl.spec.tables.rejection import Rejection
from kernelctl.spec.tables.table import load_table
from kernelctl.spec.tables.writer import TableWriter, merged_entries

KERNEL = load_manifest(TRANSPOSE)


def at(m, **options):
    return entry(KERNEL, {"m": m, "n": 8}, **options)


def rejection(m, **config):
    return Rejection(at(m).problem, at(m, **config).candidate, "wrong_value")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_comments_stay_with_their_rows_and_outlive_them(encoding, newline):
    path = write_table(KERNEL, [at(10), at(30, evidence={"checked": "a # b"}), at("100..200")], rejected=[rejection(1)])
    lines = path.read_text().splitlines()
    ten, thirty, hundreds = (index for index, line in enumerate(lines) if "us: " in line)
    lines[0] = f"# Größe\n{lines[0]}  # on format"
    lines[ten] += "  # on 10"
    block = yaml.safe_dump(yaml.safe_load(lines[thirty]), sort_keys=False).replace("\n", " # in 30\n", 1)
    lines[thirty] = f"# above 30\n{block}"
    lines[hundreds] += " # on the range"
    path.write_text("\n".join([*lines, "# the end"]), encoding, newline=newline)

    write_table(KERNEL, [at(5), at(10, ROWS=4), at(20), at("50..300")])
    new = path.read_text().splitlines()

    def line_of(m):
        return next(index for index, line in enumerate(new) if f"{{m: {m}," in line)

    assert (new[0], new[1], new[-1]) == ("# Größe", "format: 3  # on format", "# the end")
    assert new[line_of(10)].endswith("}  # on 10")
    assert (new[line_of(30) - 1], new[line_of(30)][-10:]) == ("# above 30", "}  # in 30")
    assert sum(line.count("#") for line in new) == 8
    assert "# on the range" in new
    assert [str(each) for each in load_table(KERNEL, path).entries] == [
        f"m={m} n=8" for m in (5, 10, 20, 30, "50..300")
    ]


def test_a_table_is_written_through_a_link_and_beside_another_writers_entries():
    path = write_table(KERNEL, [at(10)])
    path.rename("shared.yaml")
    path.symlink_to("../../shared.yaml")
    writer = TableWriter(KERNEL, path, H100)
    assert writer.merge([at(20)]) == {at(20).key}
    write_table(KERNEL, [at(30)])
    assert (writer.merge([at(20)]), writer.merge([at(40)])) == (None, {at(40).key})
    assert path.is_symlink()
    assert [row["problem"]["m"] for row in yaml.safe_load(Path("shared.yaml").read_text())["entries"]] == [
        10,
        20,
        30,
        40,
    ]


def test_a_table_is_never_written_too_large_to_read(monkeypatch):
    before = write_table(KERNEL, [at(10)]).read_bytes()
    monkeypatch.setattr(yaml_text, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="would be larger than the limit"):
        write_table(KERNEL, [at(m) for m in range(20)])
    assert write_table(KERNEL, [at(10)]).read_bytes() == before


@settings(derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 12), st.booleans()), max_size=8))
def test_each_size_gets_the_latest_range_that_is_not_outranked(ranges):
    new = [
        at(f"{a}..{a + n}", evidence={"tried": i + 1, "partial": partial}) for i, (a, n, partial) in enumerate(ranges)
    ]
    merged = merged_entries(KERNEL, merged_entries(KERNEL, [], new[:3]), new[3:])
    for size in range(1, 45):
        claims = [each for each in new if each.serves("m", size)]
        best = max(claims, key=lambda each: (not each.partial, each.tried), default=None)
        assert [each.tried for each in merged if each.serves("m", size)] == ([best.tried] if best else [])


def test_a_rejection_outlives_a_param_but_not_its_own_value():
    path = write_table(KERNEL, [at(10)], rejected=[rejection(1, ROWS=2), rejection(2, ROWS=4)])
    edit(path, "ROWS: 2,", "ROWS: 2, GONE: 1,")
    edit(path, "ROWS: 4,", "ROWS: 5,")
    assert load_table(KERNEL, path).rejected == (rejection(1, ROWS=2),)


def test_an_epilogue_gets_the_plain_kernels_mark_and_rejections():
    gemm = load_manifest("gemm")
    tuned = entry(gemm, {"m": 4096, "n": 4096, "k": 4096})
    wrong = replace(tuned.candidate, config=tuned.candidate.config | {"STAGES": 4})
    write_table(gemm, [tuned], batch_invariant=True, rejected=[Rejection(tuned.problem, wrong, "crash")])
    lookup = kernelctl.load("gemm", tables=["tables", SHIPPED], text="bias_gelu")._store.lookup
    assert lookup.batch_invariant
    assert lookup.rejections.against(wrong, {**tuned.problem, "epilogue": "bias_gelu"}, "sm90").cause == "crash"


def test_the_projects_tables_are_read_between_the_named_and_the_shipped(monkeypatch):
    for folder in ("mine", "profiles/tables"):
        write_table(KERNEL, [at(10)], folder)
    monkeypatch.setenv("KERNELCTL_TABLES", "mine")
    assert table_folders() == [Path("mine"), Path("profiles/tables"), SHIPPED]
    assert [Path(table.file).parts[0] for table in kernelctl.load(TRANSPOSE)._store.tables] == ["mine", "profiles"]


def test_a_folder_that_is_named_but_missing_is_an_error_everywhere(cli, monkeypatch):
    monkeypatch.setenv("KERNELCTL_TABLES", "tabels")
    with pytest.raises(InputError, match="tabels: no such folder of tables, which KERNELCTL_TABLES names"):
        kernelctl.load(TRANSPOSE)
    problem = [TRANSPOSE, "-p", "m=8", "-p", "n=8"]
    for command in (["lookup", *problem], ["bench", *problem], ["build", TRANSPOSE, "--check"]):
        assert "tabels: no such folder" in cli(*command, status=2).stderr
    assert "tabels: no such folder" in cli("doctor", status=3).stdout
    cli("tune", *problem, "--fast", "--timing", "model")
    assert len(find_tables(KERNEL, table_folders())) == 1


def test_a_dangling_link_or_a_folder_that_cannot_be_read_is_an_error():
    folder = write_table(KERNEL, [at(10)]).parent
    # Root can read anything, until it gives up the two capabilities that let it.
    script = f"""
import ctypes, os, sys
for capability in (1, 2):
    ctypes.CDLL(None).prctl(24, capability, 0, 0, 0)
os.execv(sys.executable, [sys.executable, "-c", "import kernelctl; kernelctl.load('{TRANSPOSE}', tables='tables')"])
"""
    folder.chmod(0)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ)
    folder.chmod(0o755)
    assert f"InputError: {folder}: Permission denied" in done.stderr
    Path("tables/h200-132sm").symlink_to("unmounted")
    with pytest.raises(InputError, match="h200-132sm: No such file"):
        kernelctl.load(TRANSPOSE, tables="tables")
