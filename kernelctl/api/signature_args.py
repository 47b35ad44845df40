"""This module reads `entry` and `args` off a kernel's source, for a `define` that leaves them out."""

import keyword
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from kernelctl.adopt.cuda.signature import DTYPES, CudaSignature, Declaration
from kernelctl.adopt.cuda.source import CudaSource
from kernelctl.adopt.cuda.tokens import split, text_of
from kernelctl.errors import InputError
from kernelctl.spec.document import DocValue, match

_FLOATS = ("f16", "bf16", "f32", "f64")


def only_entry(launch: Mapping[str, Any]) -> str:
    """Return the source's one kernel. Each of its template parameters must be a param, or have a default."""
    kernel, params = _signature(launch), launch.get("params") or {}
    last = max(
        (index for index, each in enumerate(kernel.template, 1) if each.name in params or not each.default), default=0
    )
    arguments = [f"{{{each.name}}}" if each.name in params else each.default for each in kernel.template[:last]]
    if None in arguments:
        spelled = ", ".join(text or each.name for text, each in zip(arguments, kernel.template, strict=False))
        raise InputError(f"define: give the entry with its template arguments, as in '{kernel.name}<{spelled}>'")
    return f"{kernel.name}<{', '.join(map(str, arguments))}>" if kernel.template else kernel.name


def args_from_signature(launch: Mapping[str, Any], tensors: Collection[str], numbers: Collection[str]) -> str:
    """Return `args`, with each parameter given the tensor or the number of its name. Any other float is a scalar."""
    kernel, (_, _, written) = _signature(launch), str(launch["entry"]).rpartition(">")[0].partition("<")
    given = map(text_of, split(CudaSource.lex(written), angles=True))
    types = {each.name: each.default for each in kernel.template}
    types |= dict(zip(types, given, strict=False)) if written else {}
    buffers = [*tensors, *(launch.get("workspaces") or ()), *(launch.get("tensor_maps") or ())]
    known = [*numbers, *(launch.get("params") or ()), *(launch.get("let") or ())]

    def argument(each: Declaration) -> str:
        dtype = DTYPES.get(types.get(each.type) or each.type)
        if (each.stars or not dtype) and (buffer := match(each.name, buffers)):
            return buffer
        if not each.stars and each.members and all(member.name for member in each.members):
            named = (f"{m.name}{'_' * keyword.iskeyword(m.name)}={argument(m)}" for m in each.members)
            return f"struct({', '.join(named)})"
        if dtype and not each.stars and each.name and ((name := match(each.name, known)) or dtype in _FLOATS):
            return f"{dtype}({name or each.name})"
        kind, names = ("tensors", buffers) if each.stars else ("sizes or params", known)
        raise InputError(
            f"define: the parameter `{each.type}{'*' * each.stars} {each.name}` of {kernel.name} is none of the {kind} "
            f"({', '.join(names)}); use its name, or give `args`, as in 'y, x, i32(n)'"
        )

    return ", ".join(map(argument, kernel.parameters))


def _signature(launch: Mapping[str, Any]) -> CudaSignature:
    """Return the signature of a launch's entry, as the first value of each macro makes it."""
    params = DocValue(launch.get("params"), "define", "params").named()
    entry = launch.get("entry")
    macros = {
        name: item.elements()[0].value
        for name, item in params.items()
        if item.value and entry and isinstance(item.value, list)
    }
    macros = {name: value for name, value in macros.items() if f"{{{name}}}" not in str(entry)}
    defines = {name: item.value for name, item in DocValue(launch.get("defines"), "define", "defines").named().items()}
    options = [
        f"{name}={1 if value is None else value}"
        for name, value in (defines | macros).items()
        if not isinstance(value, dict)
    ]
    source = CudaSource.read(Path(launch["source"]), [Path(each) for each in launch.get("include", ())], options)
    try:
        return source.kernel(entry and str(entry))
    except InputError as error:
        raise InputError(str(error).replace("--entry", "`entry`")) from None
