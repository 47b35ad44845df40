"""These tests check the `untuned` suite against its definition, and against the script that draws it."""

import re
import runpy
from collections import Counter

from support import H100, ROOT

from kernelctl.spec.problem import Case
from kernelctl.spec.tables.folders import find_tables, table_folders
from kernelctl.spec.workload import resolve_tasks

SCRIPT = runpy.run_path(str(ROOT / "tests/benchmarks/draw_untuned.py"))
TEXT = (ROOT / "profiles/workloads/untuned.yaml").read_text()


def test_the_suite_is_what_the_script_draws_from_its_seeds():
    commands = re.findall(r"`draw_untuned.py (.+)`", TEXT)
    assert [line for command in commands for line in SCRIPT["draw"](*command.split())] == TEXT.splitlines()


def test_each_kernel_has_forty_problems_within_bounds_and_in_no_table():
    tasks = resolve_tasks(["untuned"])
    kernels = Counter(task.manifest for task in tasks)
    assert {manifest.name: count for manifest, count in kernels.items()} == dict.fromkeys(
        ["gemm", "gemm_fp8", "gemm_quant", "attention_decode"], 40
    )
    tables = {manifest: find_tables(manifest, table_folders()) for manifest in kernels}
    for task in tasks:
        problem = task.problem
        if "heads" in problem:
            bounds = {"batch": (1, 256), "length": (128, 32768), "kv_heads": (1, 16)}
            assert problem["heads"] / problem["kv_heads"] in range(1, 9)
        else:
            bounds = {"m": (1, 8192), "n": (1024, 32768), "k": (1024, 32768)}
            assert problem["n"] % 128 == problem["k"] % 128 == 0
        assert all(least <= problem[name] <= most for name, (least, most) in bounds.items())
        Case.nominal(task.manifest, problem, H100).check_contract()
        entries = [entry for table in tables[task.manifest] for entry in table.entries]
        assert entries
        assert not any(all(entry.serves(name, problem[name]) for name in bounds) for entry in entries)
