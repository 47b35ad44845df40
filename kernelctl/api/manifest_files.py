"""This module finds and rewrites the paths in a manifest."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from kernelctl.compiler.flags import split_flags

PathKind = Literal["source", "include", "hook"]

_HOOK = re.compile(r"(.+\.py):(\w+)")
_USERS_KEYS = ("problem", "scalars", "params", "default", "defines", "let", "headers")  # their keys are any names


def map_paths(value: Any, change: Callable[[str, PathKind], str]) -> Any:
    """Return a manifest, or a part of one, with each path changed. Folders that flags name move to `include`."""
    if isinstance(value, list):
        return [map_paths(each, change) for each in value]
    if not isinstance(value, dict):
        hook = _HOOK.fullmatch(value) if isinstance(value, str) else None
        return f"{change(hook[1], 'hook')}:{hook[2]}" if hook else value
    mapped = {key: each if key in _USERS_KEYS else map_paths(each, change) for key, each in value.items()}
    if isinstance(source := value.get("source"), str) and "[" not in source.partition(" ")[2]:  # and not a tensor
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
