"""This module turns the arguments of `kernelctl.tune` into tasks, whose manifests carry the caller's data."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kernelctl.api.caller_data import CallerData, Example
from kernelctl.api.host_tensors import info_of
from kernelctl.errors import InputError, unknown
from kernelctl.measure.case_data import ManifestWithData
from kernelctl.runtime import signature
from kernelctl.spec import batching
from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.model import Manifest, Problem
from kernelctl.spec.manifest.specialize import specialized
from kernelctl.spec.workload import Task, distinct_tasks, expand
from kernelctl.tuner.options import TuneOptions

Inputs = Mapping[str, Any] | Sequence[Mapping[str, Any]] | Callable[..., Mapping[str, Any]] | None


def tasks_for(
    manifest: Manifest,
    problem: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None,
    inputs: Inputs,
    reference: Callable[..., Any] | None,
    options: TuneOptions,
) -> tuple[list[Manifest], list[Task], int | None]:
    """Return the kernels and the tasks to tune, and the GPU that the caller's tensors are on, if they are on one."""
    rows = _mappings("problem", problem) or [{}]
    calls = [] if callable(inputs) else _mappings("inputs", inputs)
    if inputs is None and reference is None:
        tasks = [] if options.stale else [task for row in rows for task in _expand(manifest, row)]
        return [manifest], distinct_tasks(tasks), None

    pairs = [specialized(manifest, DocValue(row, "problem")) for row in rows]
    if len({own for own, _ in pairs}) > 1:
        raise InputError(f"{manifest.name}: inputs and a reference serve one text at a time")
    manifest, rows = pairs[0][0], [rest.value for _, rest in pairs]
    known = [*manifest.tensors, *manifest.scalars, *manifest.problem]
    for name in {name for call in calls for name in call}.difference(known):
        raise InputError(f"{manifest.name}: {unknown('input', name, known)}")
    manifest = replace(manifest, scalars=_scalars(manifest, [*calls, *rows]))
    rows = [{name: value for name, value in row.items() if name not in manifest.scalars} for row in rows]
    examples = [Example.of(manifest, _problem_of(manifest, call, rows[0]), call) for call in calls]
    for example in examples:
        _warn_if_constant(manifest, example)
    starts: list[Problem] = [example.problem for example in examples] or [{}]
    wanted = [] if options.stale else [{**start, **row} for start in starts for row in rows]
    tasks = distinct_tasks([task for row in wanted for task in _expand(manifest, row)])

    data = CallerData(manifest, [task.problem for task in tasks], inputs if callable(inputs) else examples, reference)
    manifest = ManifestWithData.of(manifest, data, **({} if reference is None else {"reference": None}))
    places = (info_of(name, value)[3] for call in calls for name, value in _tensors(manifest, call).items())
    device = next((place for place in places if place is not None and place >= 0), None)
    return [manifest], [replace(task, manifest=manifest) for task in tasks], device


def _warn_if_constant(manifest: Manifest, example: Example) -> None:
    tensors = [values for values in example.inputs.values() if values.size > 1]
    if tensors and all((values == values.flat[0]).all() for values in tensors):
        message = f"{manifest.name}: every input is constant, which can hide a wrong config; tune on random values"
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def _mappings(what: str, given: object) -> list[dict[str, Any]]:
    listed: Sequence[Any] = [] if given is None else given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(each, Mapping) for each in listed):
        raise InputError(f"tune: {what} must be a dict by name, or a list of such dicts")
    return [dict(each) for each in listed]


def _tensors(manifest: Manifest, call: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in call.items() if name in manifest.tensors and value is not None}


def _is_several(value: object) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def _expand(manifest: Manifest, row: Mapping[str, Any]) -> list[Task]:
    """Return a task for each combination of a row's values, which may be a library's types and numbers."""

    def spelled(name: str, value: Any) -> Any:
        if _is_several(value):
            return [spelled(name, each) for each in value]
        return signature.spelled(manifest, {name: value})[name]

    return expand(manifest, DocValue({name: spelled(name, value) for name, value in row.items()}, "problem"))


def _problem_of(manifest: Manifest, call: Mapping[str, Any], row: Mapping[str, Any]) -> Problem:
    """Return the problem of a call. A value that neither it nor its tensors show is the row's first."""
    infos = {name: info_of(f"{manifest.name}: {name}", value) for name, value in _tensors(manifest, call).items()}
    tensors = [manifest.tensors[name] for name in infos]
    shown = {expr.text for tensor in tensors for expr in (*tensor.shape, tensor.dtype)}
    firsts = {name: next(iter(value), None) if _is_several(value) else value for name, value in row.items()}
    stated = {name: str(value).rpartition("..")[2] for name, value in firsts.items() if name not in shown}
    stated |= {name: value for name, value in call.items() if name in manifest.problem}
    return signature.infer_problem(
        manifest, batching.with_batch_axes(manifest, infos), signature.spelled(manifest, stated)
    )


def _scalars(manifest: Manifest, calls: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the manifest's scalars, each to be checked with the value that the caller gives it."""
    scalars = dict(manifest.scalars)
    for name, scalar in manifest.scalars.items():
        given = [call[name] for call in calls if call.get(name) is not None]
        values = [_scalar_value(manifest, name, each) for each in given]
        if any(each != values[0] for each in values):
            raise InputError(f"{manifest.name}: {name} must have the same value in all the inputs")
        if values:
            scalars[name] = replace(scalar, test=values[0])
    return scalars


def _scalar_value(manifest: Manifest, name: str, value: Any) -> float:
    if manifest.scalars[name].kind != "float":
        return signature.whole_scalar(manifest, name, value)
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{manifest.name}: {name} must be a number, not {value!r}") from None
