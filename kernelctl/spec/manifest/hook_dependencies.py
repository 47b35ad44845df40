"""This module finds the modules and libraries that a manifest's reference and input hooks import.

It reads their source, so an import inside a function or a branch counts whether or not it ever runs.
"""

import ast
import importlib.util
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from kernelctl.errors import InputError, naming_file
from kernelctl.spec.manifest.hooks import load_hook, scope_of
from kernelctl.spec.manifest.import_scope import find_own_module
from kernelctl.spec.manifest.libraries import library_version
from kernelctl.spec.manifest.model import Hook, Manifest
from kernelctl.worker import START_DEADLINE, Worker, WorkerDied, WorkerTimeout

_IMPORTS_BY_NAME = {"import_module", "__import__"}
_LOADS_ANY_CODE = {"spec_from_file_location", "SourceFileLoader", "run_path", "run_module", "resolve_name"}


@dataclass
class HookDependencies:
    """A `HookDependencies` lists what one hook imports, directly or through other modules."""

    hook: Hook
    folders: list[str]  # the hook's own, and any that it adds to sys.path
    own_modules: dict[str, Path] = field(default_factory=dict)  # those in its folders, by name
    other_modules: dict[str, Path] = field(default_factory=dict)  # on PYTHONPATH, or of an editable install
    libraries: dict[str, str] = field(default_factory=dict)  # the installed ones, and their versions
    named_files: dict[str, Path] = field(default_factory=dict)  # those near a module that its strings name
    is_complete: bool = True  # False if some import is computed when it runs


def verification_hooks(manifest: Manifest) -> list[Hook]:
    """Return the hooks that make a kernel's inputs and its expected outputs."""
    hooks = [manifest.inputs, manifest.reference, *(tensor.fill for tensor in manifest.tensors.values())]
    return list(dict.fromkeys(hook for hook in hooks if isinstance(hook, Hook)))


def hook_dependencies(hook: Hook) -> HookDependencies:
    """Return what a hook imports. If it changes `sys.path`, its file is run in a child process to see how."""
    scan = _Scan(hook, [str(hook.file.parent.resolve())])
    if scan.path_changers:
        folders, loaded = _import_in_child(hook) or (scan.found.folders, set())
        scan = _Scan(hook, folders)
        scan.found.is_complete &= scan.path_changers <= loaded
    return scan.found


class _Scan:
    """A `_Scan` follows a hook's imports through the source of every module that is not an installed library."""

    def __init__(self, hook: Hook, folders: list[str]) -> None:
        self.found = HookDependencies(hook, folders)
        self.path_changers: set[str] = set()  # the modules that change sys.path; "" is the hook's file
        self._specs: dict[str, ModuleSpec | None] = {}
        self._own_packages: set[str] = set()
        self._unread = [("", "", hook.file.parent.resolve() / hook.file.name)]
        while self._unread:
            self._read(*self._unread.pop())

    def _read(self, module: str, package: str, file: Path) -> None:
        tree = _parse(file)
        nodes = list(ast.walk(tree))
        functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda)]
        if any(map(_changes_path, nodes)):
            self.path_changers.add(module)
            self.found.is_complete &= not any(_changes_path(node) for each in functions for node in ast.walk(each))
        for node in nodes:
            match node:
                case ast.Import(names):
                    for alias in names:
                        self._find(alias.name)
                case ast.ImportFrom(name, names, level):
                    self._import_from("." * level + (name or ""), package, [alias.name for alias in names])
                case ast.alias(name, str()) if name in _IMPORTS_BY_NAME:
                    self.found.is_complete = False
                case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if name in _IMPORTS_BY_NAME:
                    match node:
                        case ast.Call(_, [ast.Constant(str(imported))], []):
                            self._import_from(imported, package, [])
                        case _:
                            self.found.is_complete = False
                case ast.Call(ast.Name("exec" | "eval")):
                    self.found.is_complete = False
                case ast.Name(name) | ast.Attribute(_, name) | ast.alias(name) if name in _LOADS_ANY_CODE:
                    self.found.is_complete = False
        texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        self.found.named_files |= {f"{module} {name}": file.parent / name for name in _named_files(file.parent, texts)}

    def _import_from(self, name: str, package: str, members: list[str]) -> None:
        """Follow `from name import members`, where each member may be a submodule."""
        try:
            name = importlib.util.resolve_name(name, package)
        except ImportError:
            return
        spec = self._find(name)
        if members == ["*"] and spec and spec.origin:  # which imports the submodules in `__all__`
            nodes = ast.walk(_parse(Path(spec.origin)))
            members = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        for member in filter(str.isidentifier, members):
            self._find(f"{name}.{member}")

    def _find(self, name: str) -> ModuleSpec | None:
        """Record a module and the packages that it is in, and return its spec. Return None for a library's."""
        if name not in self._specs:
            parent, _, last = name.rpartition(".")
            if parent:
                folders = (package := self._find(parent)) and package.submodule_search_locations
                spec = PathFinder.find_spec(last, folders) if folders else None
            else:
                spec = self._find_top_level(name) if name else None
            self._specs[name] = spec
            if spec and spec.submodule_search_locations:  # a namespace package would work these out again later
                spec.submodule_search_locations = list(spec.submodule_search_locations)
            if spec and spec.origin and Path(spec.origin).is_file():
                is_own = name.partition(".")[0] in self._own_packages
                (self.found.own_modules if is_own else self.found.other_modules)[name] = Path(spec.origin)
                self._unread.append((name, name if spec.submodule_search_locations else parent, Path(spec.origin)))
        return self._specs[name]

    def _find_top_level(self, name: str) -> ModuleSpec | None:
        if spec := find_own_module(name, self.found.folders):
            self._own_packages.add(name)
            return spec
        if version := library_version(name) or library_version(name, self.found.folders):
            self.found.libraries[name] = version
            return None
        return next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)


def _parse(file: Path) -> ast.AST:
    """Return a module's syntax tree, or an empty one if it is compiled or does not parse."""
    with suppress(SyntaxError, ValueError, RecursionError), naming_file(file):
        return ast.parse(file.read_bytes() if file.suffix == ".py" else "")
    return ast.parse("")


def _named_files(folder: Path, texts: set[str]) -> list[str]:
    """Return the files that a module's strings name, alone or joined as in `folder / "data" / "table.npy"`."""
    parts = [text for text in texts if text.strip("./") and not text.startswith("/")]
    places, seen = [""], {folder}
    for place in places:
        for inner in (os.path.join(place, part) for part in sorted(parts)):  # noqa: PTH118
            if os.path.isdir(folder / inner) and (folder / inner).resolve() not in seen:  # noqa: PTH112
                seen.add((folder / inner).resolve())
                places.append(inner)
    names = (os.path.join(place, part) for place in places for part in parts)  # noqa: PTH118
    return [name for name in names if os.path.isfile(folder / name)]  # noqa: PTH113


def _changes_path(node: ast.AST) -> bool:
    """Return whether a node mentions something that changes where modules are found."""
    match node:
        case ast.Attribute(ast.Name(owner) | ast.Attribute(_, owner), "path"):
            return owner.strip("_") == "sys"
        case ast.ImportFrom("sys", names):
            return any(alias.name == "path" for alias in names)
        case ast.Import(names):
            return any(alias.name == "site" or (alias.name == "sys" and alias.asname) for alias in names)
    return False


def _import_in_child(hook: Hook) -> tuple[list[str], set[str]] | None:
    """Return the hook's folders once its file has run, and the modules that ran. Return None if the child dies."""
    worker = Worker(_Importer)
    try:
        folders, loaded = worker.call("run", hook, deadline=START_DEADLINE)
        return folders, loaded
    except (WorkerDied, WorkerTimeout):
        return None
    finally:
        worker.stop()


class _Importer:
    @staticmethod
    def run(hook: Hook) -> tuple[list[str], set[str]]:
        with suppress(InputError):  # it may need a package that only a cluster's workers have
            load_hook(hook)
        return scope_of(hook).folders, {"", *scope_of(hook).modules}
