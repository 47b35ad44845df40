"""This module makes each problem's inputs and expected outputs from a caller's tensors and reference."""

import hashlib
import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from kernelctl.api import host_tensors
from kernelctl.api.caller_reference import call_function, call_reference
from kernelctl.api.resized_inputs import resize_inputs
from kernelctl.device import host_arrays
from kernelctl.device.host_arrays import Array
from kernelctl.errors import InputError, KernelctlError, unknown
from kernelctl.files import KERNELS, digest
from kernelctl.measure.case_data import NO_ARRAYS, CaseArrays
from kernelctl.measure.worker.inputs import host_inputs
from kernelctl.runtime.interop import is_cupy, is_torch
from kernelctl.runtime.select.entry_group import distance
from kernelctl.spec.manifest.model import Manifest, Problem, describe
from kernelctl.spec.problem import Layout, nominal_layouts
from kernelctl.spec.tensor_info import dtype_name

MAX_KEPT_BYTES = 2 << 30  # of the arrays of recent problems; the others are made again if they are needed


@dataclass(frozen=True)
class Example:
    """An `Example` is a copy of the inputs that a caller gave for one problem."""

    problem: Problem
    inputs: Mapping[str, Array]
    makers: Mapping[str, host_tensors.FromHost] = field(default_factory=dict)  # of tensors like the caller's
    unbatched: Collection[str] = ()  # the tensors that were given without their batch axis

    @staticmethod
    def of(manifest: Manifest, problem: Problem, given: Mapping[str, Any]) -> "Example":
        """Return a copy of the inputs among a call's arguments, after checking their types and shapes."""
        layouts, inputs, unbatched = nominal_layouts(manifest, problem), {}, []
        tensors = {name: value for name, value in given.items() if name in manifest.tensors and value is not None}
        for name, value in tensors.items():
            label = f"{manifest.name}: {name}"
            if name not in layouts:
                raise InputError(f"{label} is not used for {describe(problem)}")
            if manifest.tensors[name].role != "out":
                values = host_tensors.to_host(label, value)
                if manifest.tensors[name].batched and values.shape in (rest := layouts[name].shape[1:], (1, *rest)):
                    unbatched += [name] * (values.shape == rest)
                    values = np.broadcast_to(values, layouts[name].shape)
                inputs[name] = _fitted(label, values, layouts[name], is_exact=is_torch(value))
        for name, layout in layouts.items() if inputs and not manifest.inputs else ():
            tensor = manifest.tensors[name]
            if name not in inputs and tensor.role != "out" and layout.dtype.name[0] in "iu" and not tensor.fill:
                raise InputError(f"{manifest.name}: {name} is missing, and random integers may not be valid for it")
        makers = {name: host_tensors.like(value) for name, value in tensors.items()}
        first = next((name for name, value in tensors.items() if is_torch(value) or is_cupy(value)), None)
        return Example(
            problem, inputs, dict.fromkeys(manifest.tensors, makers[first]) | makers if first else {}, unbatched
        )


class CallerData:
    """A `CallerData` is the `CaseData` of `kernelctl.tune`. Threads may share it.

    A problem's inputs are those that were given for it, or those that the caller's function makes, or else are derived
    from the nearest that were given. The reference runs on copies, in the caller's process.
    """

    def __init__(
        self,
        manifest: Manifest,
        tuned: Sequence[Problem],
        inputs: Sequence[Example] | Callable[..., Any],
        reference: Callable[..., Any] | None,
    ) -> None:
        self._manifest, self._tuned, self._inputs, self._reference = manifest, tuned, inputs, reference
        self.has_reference = reference is not None
        self._kept: OrderedDict[str, CaseArrays] = OrderedDict()
        self._digests: dict[str, str] = {}
        self._lock = threading.RLock()

    def arrays(self, problem: Problem) -> CaseArrays:
        """Return the problem's arrays, or raise InputError if they cannot be made."""
        key = describe(problem)
        with self._lock:
            if key not in self._kept:
                self._kept[key] = self._make(problem)
            self._kept.move_to_end(key)
            while len(self._kept) > 1 and sum(map(_nbytes, self._kept.values())) > MAX_KEPT_BYTES:
                self._kept.popitem(last=False)
            return self._kept[key]

    def digest(self, problem: Problem) -> str:
        """Return a hash of the problem's arrays and the scalars, or of the reason why there are no arrays."""
        key = describe(problem)
        with self._lock:
            if key not in self._digests:
                try:
                    parts = [[(name, _hash(values)) for name, values in each.items()] for each in self.arrays(problem)]
                    self._digests[key] = digest(repr([parts, self._scalars()]))
                except KernelctlError as error:
                    self._digests[key] = digest(str(error))
            return self._digests[key]

    def free_arrays(self) -> None:
        """Drop the arrays that were made. Any that are asked for later are made again."""
        with self._lock:
            self._kept.clear()

    def _scalars(self) -> dict[str, Any]:
        return {name: scalar.test for name, scalar in self._manifest.scalars.items()}

    def _make(self, problem: Problem) -> CaseArrays:
        manifest = self._manifest
        if manifest.folder.parent == KERNELS and problem not in self._tuned:
            return NO_ARRAYS  # a built-in kernel's own inputs and reference hold at every size
        example = self._example(problem)
        if not self._reference:
            return CaseArrays(example.inputs)
        inputs, layouts = host_inputs(manifest, problem, example.inputs), nominal_layouts(manifest, problem)
        unbatched = {name for name in example.unbatched if layouts[name].shape[0] == 1}

        def tensor(name: str) -> Any:
            values = (
                inputs[name]
                if name in inputs
                else host_arrays.rounded(np.zeros(layouts[name].shape), layouts[name].dtype)
            )
            return example.makers.get(name, host_tensors.like(None))(values[0] if name in unbatched else values)

        values = {**dict.fromkeys(manifest.tensors.keys() - layouts.keys()), **problem, **self._scalars()}
        available: dict[str, Callable[[], Any]] = {name: partial(values.get, name) for name in values}
        available |= {name: partial(tensor, name) for name in layouts}
        outputs = [name for name in layouts if manifest.tensors[name].role != "in"]
        expected = call_reference(self._reference, manifest, available, outputs)
        for key, result in expected.items():
            name = key.removesuffix(")").rpartition("(")[2]
            shape = layouts[name].shape[bool(manifest.tensors[name].rows) :]  # of partial sums, their total
            if np.squeeze(result).shape != tuple(extent for extent in shape if extent != 1):
                raise InputError(f"the reference gives {key} the shape {list(result.shape)}, not {list(shape)}")
            expected[key] = result.reshape(shape)
        if all(np.isnan(expected[name]).all() for name in outputs):
            raise InputError("the reference gives only NaN, so it can vouch for nothing; are the inputs initialised?")
        return CaseArrays(inputs, expected)

    def _example(self, problem: Problem) -> Example:
        """Return the caller's inputs for a problem. The manifest is left to make any that it has a rule for."""
        manifest = self._manifest
        if callable(self._inputs):
            return Example.of(manifest, problem, _call_inputs(self._inputs, manifest, problem))

        def remoteness(example: Example) -> tuple[bool, float]:
            sizes = ([each[name] for name in manifest.sizes] for each in (problem, example.problem))
            return example.problem != problem, float(distance(*sizes))

        nearest = min(self._inputs, key=remoteness, default=Example(problem, {}))
        if nearest.problem == problem:
            return nearest
        has_own_inputs = manifest.inputs or (manifest.checked == "reference" and not self._reference)
        given = {name: each for name, each in nearest.inputs.items() if not manifest.tensors[name].fill}
        inputs = {} if has_own_inputs else resize_inputs(manifest, given, nearest.problem, problem)
        return Example(problem, inputs, nearest.makers, nearest.unbatched)


def _call_inputs(function: Callable[..., Any], manifest: Manifest, problem: Problem) -> Mapping[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters)
    asked = {name: value for name, value in problem.items() if takes_all or name in [each.name for each in parameters]}
    made = call_function("the inputs function", function, [], asked)
    if not isinstance(made, Mapping):
        raise InputError(f"the inputs function must return a dict of tensors, not {type(made).__name__}")
    for name in made.keys() - manifest.tensors.keys():
        raise InputError(f"the inputs function returns an {unknown('tensor', name, manifest.tensors)}")
    return made


def _fitted(label: str, values: Array, layout: Layout, is_exact: bool) -> Array:
    """Return a tensor's values if they have its shape and type. NumPy and CuPy may hold bf16 and FP8 as float32."""
    stored = host_arrays.rounded(np.zeros(0), layout.dtype)
    if values.dtype != stored.dtype and (is_exact or values.dtype != host_tensors.widened(stored).dtype):
        raise InputError(f"{label} must be {layout.dtype.name}, not {dtype_name(values.dtype)}")
    if values.shape != layout.shape:
        raise InputError(f"{label} must have shape {list(layout.shape)}, not {list(values.shape)}")
    return values if values.dtype == stored.dtype else host_arrays.rounded(values, layout.dtype)


def _hash(values: Array) -> str:
    return f"{values.dtype} {hashlib.sha256(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data).hexdigest()}"


def _nbytes(arrays: CaseArrays) -> int:
    return sum(values.nbytes for each in arrays for values in each.values())
