"""This module calls any Python callable as a kernel's reference."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kernelctl.api.host_tensors import no_gradients, to_host
from kernelctl.device.host_arrays import Array
from kernelctl.errors import InputError, unknown
from kernelctl.measure.worker.rotating_buffers import ProblemTooLarge
from kernelctl.spec.manifest.model import Manifest
from kernelctl.wording import counted


def call_reference(
    function: Callable[..., Any], manifest: Manifest, available: Mapping[str, Callable[[], Any]], outputs: list[str]
) -> dict[str, Array]:
    """Return what a reference gives for each output, on the host. It is passed only the values that it asks for.

    It may return one tensor, a tuple in the manifest's order or a dict. Or it may write to its arguments.
    """
    inputs = [name for name, tensor in manifest.tensors.items() if tensor.role != "out" and name in available]
    in_order, by_name = _parameters(function, inputs, list(available))
    arguments = {name: available[name]() for name in (*in_order, *by_name)}
    with no_gradients():
        results = call_function(
            "the reference",
            function,
            [arguments[name] for name in in_order],
            {name: arguments[name] for name in by_name},
        )
    if results is None and arguments.keys() >= set(outputs):
        results = {name: arguments[name] for name in outputs}
    elif isinstance(results, tuple | list) and len(results) == len(outputs):
        results = dict(zip(outputs, results, strict=True))
    elif len(outputs) == 1 and not isinstance(results, Mapping | tuple | None):
        results = {outputs[0]: results}
    if not isinstance(results, Mapping) or not results.keys() >= set(outputs):
        found = counted(len(results), "value") if isinstance(results, tuple) else type(results).__name__
        raise InputError(f"the reference must return {', '.join(outputs)}, alone or in a tuple or a dict, not {found}")
    wanted = [key for name in outputs for key in (name, f"marks({name})", f"scale({name})") if key in results]
    return {key: np.asarray(to_host(f"the reference's {key}", results[key])) for key in wanted}


def call_function(what: str, function: Callable[..., Any], args: list[Any], keywords: Mapping[str, Any]) -> Any:
    """Call one of the caller's functions. What it raises becomes an InputError that names the line."""
    try:
        return function(*args, **keywords)
    except Exception as error:
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            raise ProblemTooLarge(f"{what} ran out of memory") from error
        frames = traceback.extract_tb(error.__traceback__)[1:]
        place = f" ({Path(frames[0].filename).name}, line {frames[0].lineno})" if frames else ""
        raise InputError(f"{what} raised {type(error).__name__}: {str(error).partition(chr(10))[0]}{place}") from error


def _parameters(function: Callable[..., Any], inputs: list[str], known: list[str]) -> tuple[list[str], list[str]]:
    """Return the names of the values to pass in order, and of those to pass by name.

    A function that names none of the kernel's values, such as `torch.matmul`, gets all the inputs in order.
    """
    try:
        parameters = list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except (ValueError, TypeError):
        return inputs, []
    kinds = {each.kind for each in parameters}
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    required = [each for each in named if each.default is each.empty]
    strangers = [each.name for each in required if each.name not in known]
    by_position = [each.name for each in named if each.kind < each.KEYWORD_ONLY]
    if inspect.Parameter.POSITIONAL_ONLY in kinds or (inspect.Parameter.VAR_POSITIONAL in kinds and not required):
        return inputs, []
    if not strangers:
        rest = inputs if inspect.Parameter.VAR_KEYWORD in kinds else []
        return [], list(dict.fromkeys([*(each.name for each in named if each.name in known), *rest]))
    first = by_position[: len(inputs)]
    in_place = all(name not in known or name == own for name, own in zip(first, inputs, strict=False))
    if len(first) == len(inputs) and in_place and set(strangers) <= set(first):
        return inputs, [each.name for each in named if each.name in known and each.name not in first]
    raise InputError(f"the reference has an {unknown('parameter', strangers[0], known)}")
