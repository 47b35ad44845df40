"""This module runs the manifest's reference once for a case, and keeps the expected outputs on the GPU."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from kernelctl.compiler.request import RequestBuilder
from kernelctl.device import host_arrays, memory
from kernelctl.device.commands import copy_bytes, enqueue, set_bytes
from kernelctl.errors import InputError
from kernelctl.measure.worker.harness import Harness
from kernelctl.measure.worker.rotating_buffers import GUARD_BYTES
from kernelctl.runtime.entry_check import Builder, launchable
from kernelctl.runtime.executable import Executable
from kernelctl.spec.abi import leaves
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.manifest.hooks import call_hook, constants
from kernelctl.spec.manifest.model import Candidate, Hook, Variant
from kernelctl.spec.plan import IllegalConfig, Pointer, make_plan
from kernelctl.spec.problem import Case, Layout

CHECKED, UNSPECIFIED, UNCHANGED = range(3)  # the marks of elements, as in harness.cu
LEAST_MASK, MASK_GAP = 2.0**13, 64  # a masked value is at least this large, and this many times any ordinary one


@dataclass
class ReferenceOutput:
    """A `ReferenceOutput` is what one output should be. Its values, marks and scales have the output's strides."""

    layout: Layout
    values: int
    marks: int = 0  # null where all elements are checked
    scale: int = 0  # null where the root mean square serves them all
    relative: float = 0.0
    of_scale: float = 0.0  # already times the root mean square, if that is the scale


def expected_layout(case: Case, name: str) -> Layout:
    """Return the layout in which an output's expected values are kept.

    Where rounding is tolerated they are kept unrounded, in f32, unless the output is f64 or complex. A trusted
    config writes the output's own type. Of partial sums, only their total over the first axis is kept.
    """
    layout, is_trusted = case.layouts[name], isinstance(case.manifest.reference, Candidate)
    if case.manifest.tensors[name].rows:
        layout, is_trusted = replace(layout, shape=layout.shape[1:], strides=layout.strides[1:]), False
    if is_trusted or case.manifest.tolerance[name] is None or not layout.dtype.is_float or layout.dtype.size >= 8:
        return layout
    return replace(layout, dtype=DTYPES["f32"])


def add_partial_sums(address: int, layout: Layout, totals: int, totals_layout: Layout) -> None:
    """Add up an output of partial sums over its first axis, in double precision, and store the result at `totals`."""
    values = host_arrays.download(address, layout)
    wide = np.result_type(values, np.float64) if layout.dtype.is_float else values.dtype
    with np.errstate(all="ignore"):
        host_arrays.upload(totals, totals_layout, values.sum(0, wide))


def trial_scalars(case: Case) -> dict[str, float]:
    """Return the values that the kernel's scalars have while it is measured."""
    return {name: scalar.test for name, scalar in case.manifest.scalars.items()}


class ReferenceOutputs:
    """A `ReferenceOutputs` computes and owns the expected outputs of one case."""

    def __init__(self, harness: Harness, case: Case, build: Builder | None = None) -> None:
        self._harness, self._case, self._build = harness, case, build or RequestBuilder().build
        self._allocations: list[int] = []
        self.outputs: dict[str, ReferenceOutput] = {}

    def compute(self, inputs: Mapping[str, int], other: Hook | Variant | Mapping[str, Any] | None = None) -> None:
        """Fill `outputs` by running the manifest's reference, or `other`, on the inputs at these addresses.

        If `other` is a mapping that is not empty, it holds a reference's results already.
        """
        case, reference = self._case, other or self._case.manifest.reference
        for name in case.outputs:
            layout = expected_layout(case, name)
            expected = self.outputs[name] = ReferenceOutput(layout, self._allocate(layout.nbytes, 0xFF))
            if layout.span > layout.count or not reference:
                self._mark(expected, np.full(layout.shape, CHECKED if reference else UNSPECIFIED, np.uint8))
        if isinstance(reference, Mapping):
            self._upload(reference, "the reference")
        elif isinstance(reference, Hook):
            self._from_python(reference, inputs)
        elif isinstance(reference, Candidate):
            self._from_trusted(reference, inputs)
        elif reference:
            self._from_cuda(reference, inputs)
        for name, expected in self.outputs.items():
            if (tolerance := case.manifest.tolerance[name]) and expected.layout.dtype.is_float:
                scope = dict(case.problem)
                expected.relative = tolerance.relative(scope)
                expected.of_scale = tolerance.of_scale(scope) * (1 if expected.scale else self._rms(expected))

    def free(self) -> None:
        while self._allocations:
            memory.free(self._allocations.pop())

    def _allocate(self, size: int, value: int) -> int:
        address = memory.allocate(size)
        self._allocations.append(address)
        enqueue([set_bytes(address, value, size, self._harness.stream)])
        return address

    def _mark(self, expected: ReferenceOutput, marks: host_arrays.Array) -> None:
        """Upload an output's marks. The padding between a strided output's elements is marked as unchanged."""
        storage = np.full(expected.layout.span, UNCHANGED, np.uint8)
        host_arrays.strided(storage, expected.layout)[...] = marks
        expected.marks = expected.marks or self._allocate(storage.size, CHECKED)
        memory.upload(expected.marks, storage)

    def _from_python(self, hook: Hook, inputs: Mapping[str, int]) -> None:
        case = self._case
        available = constants({**case.problem, **trial_scalars(case)})
        for name, tensor in case.manifest.tensors.items():
            if tensor.role != "out":
                layout = case.layouts.get(name)
                available[name] = partial(host_arrays.download, inputs[name], layout) if layout else lambda: None
        self._upload(call_hook(hook, available), f"{hook.file}:{hook.function}")

    def _upload(self, results: Any, where: str) -> None:
        """Store what a Python reference returned. `where` names it in errors."""
        case = self._case
        if not isinstance(results, Mapping) and len(self.outputs) == 1:
            results = dict.fromkeys(self.outputs, results)

        def result(key: str, layout: Layout) -> Any:
            if not isinstance(results, Mapping) or key not in results:
                raise InputError(f"{where} must return a dict with the output {key!r}")
            if np.shape(results[key]) != layout.shape:
                is_partial = key in case.layouts and case.manifest.tensors[key].rows
                raise InputError(
                    f"{where} gives {key} the shape {list(np.shape(results[key]))}, not {list(layout.shape)}"
                    + ("; its size depends on a param, so return its sum over the first axis" if is_partial else "")
                )
            return np.asarray(results[key])

        for name, expected in self.outputs.items():
            layout = expected.layout
            host_arrays.upload(expected.values, layout, result(name, layout))
            if f"marks({name})" in results:
                self._mark(expected, result(f"marks({name})", layout))
            if f"scale({name})" in results:
                expected.scale = self._allocate(4 * layout.span, 0)
                host_arrays.upload(
                    expected.scale, replace(layout, dtype=DTYPES["f32"]), result(f"scale({name})", layout)
                )

    def _executable(self, candidate: Candidate, role: str) -> Executable:
        case = self._case
        try:
            plan = make_plan(case, candidate)
        except IllegalConfig as illegal:
            raise InputError(f"{case}: {role} cannot run: {illegal}") from None
        built = launchable(plan, self._build, case.gpu)
        if isinstance(built, str):
            raise InputError(f"{case}: {role} cannot run: {built}")
        return Executable(self._harness.context, *built)

    def _run(self, executable: Executable, addresses: Mapping[str, int]) -> None:
        workspace = self._allocate(executable.plan.workspace_bytes, 0)
        enqueue(executable.bind(addresses, trial_scalars(self._case), workspace, self._harness.stream))

    def _from_trusted(self, trusted: Candidate, inputs: Mapping[str, int]) -> None:
        """Run the trusted config on padded copies of the tensors, so that a stray write spoils no other check."""
        case, stream, role = self._case, self._harness.stream, f"the trusted config ({trusted})"
        copies = {}
        for name, layout in case.layouts.items():
            copies[name] = self._allocate(layout.nbytes + 2 * GUARD_BYTES, 0xFF) + GUARD_BYTES
            if case.manifest.tensors[name].role != "out":
                enqueue([copy_bytes(copies[name], inputs[name], layout.nbytes, stream)])

        def outputs() -> list[host_arrays.Array]:
            return [host_arrays.download(copies[name], case.layouts[name]) for name in self.outputs]

        before = outputs()
        self._run(self._executable(trusted, role), copies)
        # Otherwise every config that does nothing would pass.
        if not any((np.isfinite(new) & (new != old)).any() for old, new in zip(before, outputs(), strict=True)):
            raise InputError(f"{case}: {role} writes no finite value to any output, so it can vouch for nothing")
        for name, expected in self.outputs.items():
            if case.manifest.tensors[name].rows:
                add_partial_sums(copies[name], case.layouts[name], expected.values, expected.layout)
            else:
                enqueue([copy_bytes(expected.values, copies[name], expected.layout.nbytes, stream)])

    def _from_cuda(self, reference: Variant, inputs: Mapping[str, int]) -> None:
        executable = self._executable(Candidate(reference, {}), "the reference")
        used = {
            arg.buffer for step in executable.plan.steps for _, arg in leaves(step.args) if isinstance(arg, Pointer)
        }
        addresses = dict(inputs)
        for name, expected in self.outputs.items():
            if f"marks({name})" in used and not expected.marks:
                expected.marks = self._allocate(expected.layout.span, CHECKED)
            if f"scale({name})" in used:
                expected.scale = self._allocate(4 * expected.layout.span, 0)
            addresses |= {name: expected.values, f"before({name})": inputs[name]}
            addresses |= {f"marks({name})": expected.marks, f"scale({name})": expected.scale}
        self._run(executable, addresses)

    def _rms(self, expected: ReferenceOutput) -> float:
        """Return the root mean square of an output's finite, checked elements.

        Masked values, such as -1e9, are left out, or they would raise the tolerance until any ordinary value passed.
        """
        totals, layout = self._allocate(48, 0), expected.layout
        values = (expected.values, layout.span, layout.dtype, expected.marks)
        self._harness.run("sum_squares", *values, LEAST_MASK, totals, threads=layout.span)
        squares, count, greatest, large_squares, large_count, inverse_least = memory.download(totals, 6, "<f8")
        if not 0 < MASK_GAP * greatest * inverse_least <= 1:
            squares, count = squares + large_squares, count + large_count
        return math.sqrt(squares / count) if count else 0.0
