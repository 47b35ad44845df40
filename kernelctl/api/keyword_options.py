"""This module reads the keyword options of `kernelctl.tune`, which the command line's parser has not checked."""

import math
import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from kernelctl.errors import InputError, unknown
from kernelctl.spec.document import DocValue
from kernelctl.tuner.options import TuneOptions


def read_options(given: Mapping[str, Any]) -> TuneOptions:
    """Return the options, each of which may be spelled as on the command line or as a Python value."""
    defaults = {each.name: each.default for each in fields(TuneOptions)}
    for name in given.keys() - defaults.keys():
        advice = "; sizes go in `problem` or `inputs`" if len(name) < 3 else ""
        raise InputError(f"tune: {unknown('option', name, defaults)}{advice}")
    items = {name: DocValue(value, "tune", name) for name, value in given.items() if value is not None}
    return TuneOptions(**{name: _read(name, item, defaults[name]) for name, item in items.items()})


def _read(name: str, item: DocValue, default: object) -> Any:
    listed = [*item.value] if isinstance(item.value, list | tuple | range) else [item.value]
    if isinstance(default, bool):
        return item.flag()
    match name:
        case "tables":
            return Path(item.value if isinstance(item.value, os.PathLike) else item.text())
        case "timing":
            return item.choice(["gpu", "model", "auto"])
        case "variants":
            return tuple(item.holding(each).text() for each in listed)
        case "devices":
            return ",".join(map(str, listed))
        case "budget":
            return str(item.value)
        case "max_kernels" | "sms" | "jobs":
            return item.integer(1)
        case "deadline" | "compile_deadline":
            if not 0 < item.number() < math.inf:
                raise item.expected("a number of seconds above 0")
            return item.number()
    return item.text()
