"""This module says how many compilers may run at once, and for how long each may run."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from kernelctl.errors import InputError

DEADLINE_VARIABLE = "KERNELCTL_COMPILE_DEADLINE"
DEFAULT_DEADLINE = 600.0  # seconds
MAX_DEADLINE = 365 * 24 * 3600
BYTES_PER_JOB = 512 << 20  # what one compiler process is expected to need
RESERVED_BYTES = 1 << 30  # left for the main process and the one that measures

_THIS_PROCESS = Path("/proc/self")


def default_deadline() -> float:
    """Return how many seconds one compilation may take, where the caller sets no limit."""
    text = os.environ.get(DEADLINE_VARIABLE) or DEFAULT_DEADLINE
    with suppress(ValueError):
        if 0 < float(text) <= MAX_DEADLINE:
            return float(text)
    raise InputError(f"{DEADLINE_VARIABLE}={text}: expected a number of seconds above 0, and at most a year")


def default_jobs() -> int:
    """Return how many compilers fit this process's cores, and the CPU quotas and memory limits of its cgroups."""
    limits = [len(os.sched_getaffinity(0))]
    for folder in _cgroup_folders():
        for quota in (_numbers(folder, "cpu.max"), _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")):
            if len(quota) == 2:
                limits.append(math.ceil(quota[0] / quota[1]))
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += [(size - RESERVED_BYTES) // BYTES_PER_JOB for size in _numbers(folder, name)]
    return max(min(limits), 1)


def _numbers(folder: Path, *names: str) -> list[int]:
    """Return the positive numbers in a cgroup's files. Version 2 writes `max` for no limit, and version 1 writes -1."""
    words = [word for name in names for word in _read(folder / name).split()]
    return [int(word) for word in words if word.isdecimal() and int(word)]


def _cgroup_folders() -> Iterator[Path]:
    """Yield the folders of this process's cgroups and of their ancestors, whose limits apply as well."""
    # A line of version 2 names no controller. A line of version 1 lists those that its mount has as options.
    groups = re.findall(r"^\d+:([^:\n]*):(.*)$", _read(_THIS_PROCESS / "cgroup"), re.MULTILINE)
    mounts = re.findall(
        r"^\d+ \d+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", _read(_THIS_PROCESS / "mountinfo"), re.MULTILINE
    )
    for root, mount_point, kind, options in mounts:
        for controllers, group in groups:
            if controllers.split(",")[0] in (options.split(",") if kind == "cgroup" else [""]):
                # A container may see only a subtree, which is mounted as if it were the whole.
                path, top = PurePosixPath(group), _unescape(root)
                inside = path.relative_to(top) if path.is_relative_to(top) else PurePosixPath()
                yield from (Path(_unescape(mount_point), each) for each in (inside, *inside.parents))


def _unescape(field: str) -> str:
    """Return a path from mountinfo, which writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)


def _read(path: Path) -> str:
    """Return a file's text, which is empty if the file cannot be read."""
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
