"""This module calls hooks: the Python functions that a manifest names, as `file.py:function`."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelctl.errors import InputError, unknown
from kernelctl.files import digest
from kernelctl.spec.manifest.import_scope import ImportScope, SourceLoader, import_scope
from kernelctl.spec.manifest.model import Hook

_modules: dict[Path, ModuleType] = {}  # the module of each hook file that has been run


def call_hook(hook: Hook, available: Mapping[str, Callable[[], Any]]) -> Any:
    """Call a hook with the values that its signature names. Each value is computed only if it is asked for."""
    function, arguments = load_hook(hook), {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name in available:
            arguments[name] = available[name]()
        elif parameter.default is parameter.empty and parameter.kind < parameter.VAR_KEYWORD:
            raise InputError(f"{hook.file}:{hook.function}: {unknown('parameter', name, available)}")
    with _running(hook):
        return function(**arguments)


def asked_for(hook: Hook, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the values that the hook's signature names."""
    return {name: values[name] for name in inspect.signature(load_hook(hook)).parameters if name in values}


def constants(values: Mapping[str, Any]) -> dict[str, Callable[[], Any]]:
    """Return values that are already known in the form that `call_hook` takes."""
    return {name: (lambda value=value: value) for name, value in values.items()}  # type: ignore[misc]


def scope_of(hook: Hook) -> ImportScope:
    """Return the scope in which a hook's imports are resolved. Code that the hook returns must run in it too."""
    return import_scope(hook.file.parent.resolve())


def load_hook(hook: Hook) -> Callable[..., Any]:
    """Return a hook's function. Its file is run the first time."""
    path = hook.file.absolute()
    if path not in _modules:
        scope = scope_of(hook)
        with _running(hook):
            module, is_shadowed = _modules.get(path) or _run_file(path), scope.is_shadowed()
        if is_shadowed:  # it may have got the application's modules, which can be hidden now that its folders are known
            scope.modules = {}
            with _running(hook):
                module = _run_file(path)
        _modules.setdefault(path, module)
    module = _modules[path]
    function: object = getattr(module, hook.function, None)
    if not callable(function):
        raise InputError(f"{hook.file}: {unknown('function', hook.function, [n for n in vars(module) if n[0] != '_'])}")
    return function


@contextmanager
def _running(hook: Hook) -> Iterator[None]:
    """Enter a hook's import scope, and report what the hook raises as an InputError that names the line."""
    with scope_of(hook).entered():
        try:
            yield
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{Path(frame.filename).name}, line {frame.lineno}"
            raise InputError(f"{hook.file}:{hook.function} raised {type(error).__name__}: {error} ({place})") from None


def _run_file(path: Path) -> ModuleType:
    loader = SourceLoader(f"kernelctl_hook_{digest(str(path))[:12]}", str(path))
    spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
