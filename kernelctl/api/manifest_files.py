"""This module finds and rewrites the paths in a manifest."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from kernelctl.compiler.flags import split_flags

PathKind = Literal["source", "include", "hook"]

_HOOK = re.compile(r"(.+\.py):(\w+)")
# These hold no paths, and their own keys may be any names.
_NO_PATHS = {"problem", "scalars", "tolerance", "headers", "params", "default", "fast", "trust", "defines", "let"}
_NO_PATHS |= {"constants", "workspaces", "tensor_maps"}
_BY_NAME = {"tensors", "variants", "peers"}


def map_paths(value: Any, change: Callable[[str, PathKind], str]) -> Any:
    """Return a manifest, or a part of one, with each path changed. Folders that flags name move to `include`."""
    if isinstance(value, list):
        return [map_paths(each, change) for each in value]
    if not isinstance(value, dict):
        hook = _HOOK.fullmatch(value) if isinstance(value, str) else None
        return f"{change(hook[1], 'hook')}:{hook[2]}" if hook else value
    mapped = dict(value)
    for key, each in value.items():
        if key in _BY_NAME and isinstance(each, dict):
            mapped[key] = {name: map_paths(item, change) for name, item in each.items()}
        elif key not in _NO_PATHS:
            mapped[key] = map_paths(each, change)
    if isinstance(source := value.get("source"), str):
        mapped["source"] = change(source, "source")
    flags = split_flags(_texts(value.get("flags")))
    if flags.folders or flags.pre_includes:
        headers = [change(name, "source") if Path(name).is_file() else name for name in flags.pre_includes]
        mapped["flags"] = [*flags.options, *(f"--pre-include={name}" for name in headers)]
    if folders := [*_texts(value.get("include")), *flags.folders]:
        mapped["include"] = [change(folder, "include") for folder in folders]
    return mapped


def _texts(value: Any) -> list[str]:
    return [str(each) for each in (value if isinstance(value, list) else [value] if value else [])]
