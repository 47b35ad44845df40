"""This module tells installed libraries from the modules that a user edits."""

import sys
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from kernelctl.version import __version__

SITE_FOLDERS = frozenset({"site-packages", "dist-packages"})


def library_version(name: str, search_path: list[str] | None = None) -> str | None:
    """Return text that identifies the installed release of a top-level module, or None if it is not installed.

    The package of an editable install, or one that is merely on PYTHONPATH, does not count as installed.
    """
    if name in sys.stdlib_module_names:
        return "standard library"
    if name == "kernelctl":
        return f"kernelctl-{__version__}"
    spec = PathFinder.find_spec(name, search_path)
    for location in locations(spec) if spec else ():
        folder = location.parent
        if folder.is_dir() and (releases := _releases(folder, folder.stat().st_mtime_ns).get(name)):
            return " ".join(releases)
        if folder.name in SITE_FOLDERS:  # installed by something that keeps no record, such as Debian
            return f"modified {location.stat().st_mtime_ns}"
    return None


def locations(spec: ModuleSpec) -> list[Path]:
    """Return a package's folders, or a module's file."""
    return [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""]]


@cache
def _releases(folder: Path, modified: int) -> dict[str, list[str]]:
    """Return the releases, such as `numpy-2.1.0`, that installed each top-level module of a folder."""
    releases: dict[str, list[str]] = {}
    for record in sorted(folder.glob("*.dist-info/RECORD")):
        for name in {line.partition("/")[0].partition(".")[0] for line in record.read_text("latin-1").splitlines()}:
            releases.setdefault(name, []).append(record.parent.stem)
    return releases
