"""This module keeps the modules of each folder of hooks apart, so that two kernels may both have a `helpers.py`."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from kernelctl.spec.manifest.libraries import SITE_FOLDERS, library_version, locations

_lock = threading.RLock()  # there is one sys.modules for all threads


class SourceLoader(SourceFileLoader):
    """A `SourceLoader` ignores cached bytecode, which would miss an edit that is made within the second."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


def find_own_module(name: str, folders: list[str]) -> ModuleSpec | None:
    """Return the spec of a top-level module in a hook's own folders, unless an installed library has that name."""
    spec = PathFinder.find_spec(name, folders)
    if not spec or (spec.origin is None and not any(any(folder.rglob("*.py")) for folder in locations(spec))):
        return None
    return None if library_version(name) or library_version(name, folders) else spec


class ImportScope:
    """An `ImportScope` owns the modules in a hook's folder, and in any folder that the hook adds to `sys.path`.

    They are in `sys.modules` only while the scope is entered. Other modules of the same names are hidden meanwhile.
    """

    def __init__(self, folder: Path) -> None:
        self.modules: dict[str, ModuleType] = {}  # as they were when the scope was last left
        self._names: set[str] = set()  # the top-level ones among them
        self._prepended: list[str] = []  # to sys.path
        self._appended = [str(folder)]
        self._outer_path: list[str] | None = None  # sys.path as it was on entering; None outside the scope

    @property
    def folders(self) -> list[str]:
        """Return the folders that its modules come from, in the order in which they are searched."""
        return [os.path.abspath(folder) for folder in (*self._prepended, *self._appended)]  # noqa: PTH100

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make imports find the scope's own modules."""
        with _lock:
            if self._outer_path is not None:
                yield
                return
            hidden = _remove_modules(self._names | self._names_taken_by_others())
            sys.modules.update(self.modules)
            self._outer_path = sys.path.copy()
            sys.path[:] = [*self._prepended, *sys.path, *self._appended]
            sys.meta_path.insert(0, self)
            try:
                yield
            finally:
                sys.meta_path.remove(self)
                sys.path[:] = self._split_path()
                self._outer_path = None
                self.modules = _remove_modules(self._names)
                sys.modules.update(hidden)

    def is_shadowed(self) -> bool:
        """Return whether a folder that was added since entering has a module whose name another had already taken."""
        self._split_path()
        return bool(self._names_taken_by_others() - self._names)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """Return the spec of one of the scope's own modules, or None for any other. The import system calls this."""
        if path is None:
            self._split_path()
            if spec := find_own_module(name, self.folders):
                self._names.add(name)
        else:
            spec = PathFinder.find_spec(name, path) if name.partition(".")[0] in self._names else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = SourceLoader(name, spec.loader.path)
        elif spec and spec.origin is None:  # a folder with no __init__.py, which Python would seek on sys.path again
            spec.submodule_search_locations = list(spec.submodule_search_locations or ())
        return spec

    def _split_path(self) -> list[str]:
        """Note which entries of `sys.path` are the scope's, and return the others.

        Entries are told apart by identity, since the scope's folder may be on the outer path too. One that a library
        has added for its own use is not the scope's.
        """
        outer, own, others = set(map(id, self._outer_path or ())), set(map(id, self._appended)), []
        self._prepended, self._appended = [], []
        for entry in sys.path:
            if id(entry) in outer or (id(entry) not in own and SITE_FOLDERS.intersection(Path(entry).parts)):
                others.append(entry)
            else:
                (self._appended if others else self._prepended).append(entry)
        return others

    def _names_taken_by_others(self) -> set[str]:
        """Return the names of the scope's modules under which something else has been imported."""
        folders = self.folders
        files = [file for folder in map(Path, folders) if folder.is_dir() for file in folder.iterdir()]
        names = {file.name.partition(".")[0] for file in files} - {"__main__"}
        return {name for name in names if name in sys.modules and find_own_module(name, folders)}


@cache
def import_scope(folder: Path) -> ImportScope:
    """Return the scope of the hooks in a folder, given by its resolved path."""
    return ImportScope(folder)


def _remove_modules(names: set[str]) -> dict[str, ModuleType]:
    """Take top-level modules and their submodules out of `sys.modules`, and return them."""
    found = [name for name in list(sys.modules) if name.partition(".")[0] in names] if names else []
    return {name: sys.modules.pop(name) for name in found}
