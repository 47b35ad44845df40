"""The default number of compilers respects cgroups."""

import os
from pathlib import Path

import pytest

from kernelctl.compiler import limits

GIB = 1 << 30
V2 = "30 20 0:26 {root} {here}/my\\040mount rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 20 0:27 {root} {here}/my\\040mount/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 20 0:28 {root} {here}/my\\040mount/memory rw - cgroup cgroup rw,memory\n"
)
IN_V1 = "3:cpuset:/other\n2:cpu,cpuacct:/a/b\n1:memory:/c\n0::/\n"


@pytest.mark.parametrize(
    ("mounts", "root", "groups", "files", "jobs"),
    [
        ("", "/", "", {}, 64),
        (V2, "/", "0::/a/b\n", {"a/b/cpu.max": "max 100000", "a/b/memory.max": "max", "c/cpu.max": "1 1"}, 64),
        (V2, "/", "0::/a/b\n", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "250000 100000"}, 3),
        (V2, "/", "0::/\n", {"cpu.max": "5000 100000"}, 1),
        (V2, "/", "0::/a/b\n", {"a/memory.max": 4 * GIB, "a/b/memory.max": 8 * GIB}, 6),
        (V2, "/", "0::/a\n", {"a/memory.high": GIB // 4}, 1),
        (V2, "/pod", "0::/pod/a\n", {"a/cpu.max": "400000 100000"}, 4),
        (V1, "/", IN_V1, {"cpu/a/cpu.cfs_quota_us": 100000, "cpu/a/cpu.cfs_period_us": 50000}, 2),
        (V1, "/", IN_V1, {"cpu/a/b/cpu.cfs_quota_us": -1, "cpu/a/b/cpu.cfs_period_us": 100000}, 64),
        (V1, "/", IN_V1, {"memory/c/memory.limit_in_bytes": 3 * GIB, "memory/memory.limit_in_bytes": 2**63 - 4096}, 4),
        (V1, "/a/b", IN_V1, {"cpu/cpu.cfs_quota_us": 500000, "cpu/cpu.cfs_period_us": 100000}, 5),
    ],
)
def test_the_tightest_limit_of_any_enclosing_cgroup_counts(monkeypatch, mounts, root, groups, files, jobs):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(limits, "_THIS_PROCESS", Path.cwd())
    Path("mountinfo").write_text(mounts.format(root=root, here=Path.cwd()))
    Path("cgroup").write_text(groups)
    for name, value in files.items():
        Path("my mount", name).parent.mkdir(parents=True, exist_ok=True)
        Path("my mount", name).write_text(f"{value}\n")
    assert limits.default_jobs() == jobs
