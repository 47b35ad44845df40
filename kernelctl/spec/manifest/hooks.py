"""Calling the Python functions that a manifest names."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelctl.errors import InputError, unknown
from kernelctl.files import digest
from kernelctl.spec.manifest.model import Hook


def call_hook(hook: Hook, available: Mapping[str, Callable[[], Any]]) -> Any:
    """Pass the values that the function's signature names. Each is computed only if it is asked for."""
    where = f"{hook.file}:{hook.function}"
    function, arguments = _function(hook), {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name in available:
            arguments[name] = available[name]()
        elif parameter.default is parameter.empty and parameter.kind < parameter.VAR_KEYWORD:
            raise InputError(f"{where}: {unknown('parameter', name, available)}")
    return _guarded(where, lambda: function(**arguments))


def asked_for(hook: Hook, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the values that the function would be passed."""
    return {name: values[name] for name in inspect.signature(_function(hook)).parameters if name in values}


def constants(values: Mapping[str, Any]) -> dict[str, Callable[[], Any]]:
    return {name: (lambda value=value: value) for name, value in values.items()}  # type: ignore[misc]


def _function(hook: Hook) -> Callable[..., Any]:
    module = _guarded(f"{hook.file}:{hook.function}", _module, hook.file)
    function: object = getattr(module, hook.function, None)
    if not callable(function):
        raise InputError(f"{hook.file}: {unknown('function', hook.function, [n for n in vars(module) if n[0] != '_'])}")
    return function


def _guarded(where: str, function: Callable[..., Any], *args: object) -> Any:
    try:
        return function(*args)
    except InputError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}, line {frame.lineno}"
        raise InputError(f"{where} raised {type(error).__name__}: {error} ({place})") from None


@cache
def _module(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"kernelctl_hook_{digest(str(path))[:12]}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the modules beside it
    # Not through the loader, whose bytecode cache would miss an edit made within the second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
