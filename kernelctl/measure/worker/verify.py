"""This module checks that a launch wrote what it should, all of it, and nothing else."""

import io
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kernelctl.device import host_arrays, memory
from kernelctl.device.commands import Command, enqueue, set_bytes
from kernelctl.files import write_atomically
from kernelctl.measure.results import Fault
from kernelctl.measure.worker.harness import Harness
from kernelctl.measure.worker.reference import ReferenceOutputs, add_partial_sums
from kernelctl.measure.worker.rotating_buffers import GUARD_BYTES, RotatingBuffers
from kernelctl.spec.plan import COUNTER_BYTES, Plan
from kernelctl.spec.problem import Case, Layout
from kernelctl.wording import counted, share

_FINDING_BYTES = 16
_MAX_FINDINGS = 1024
_POISON = 0xFF

DescribeFault = Callable[[int, int], Fault]  # from the number of elements at fault, and the first one's index


class GuardedWorkspace:
    """A `GuardedWorkspace` is a plan's workspace between guard bands, poisoned but for its self-resetting regions."""

    def __init__(self, harness: Harness, plan: Plan) -> None:
        self.plan, self._stream = plan, harness.stream
        self._size = plan.workspace_bytes + 2 * GUARD_BYTES
        self._base = memory.allocate(self._size)
        self.address = self._base + GUARD_BYTES
        enqueue([set_bytes(self._base, _POISON, self._size, self._stream)])
        enqueue([set_bytes(self.address, 0, COUNTER_BYTES, self._stream)])

    def poison_scratch(self) -> None:
        scratch = [region for region in self.plan.regions if region.kind != "self_resetting"]
        enqueue([set_bytes(self.address + r.offset, _POISON, r.size, self._stream) for r in scratch])

    def free(self) -> None:
        memory.free(self._base)


class OutputChecker:
    """An `OutputChecker` runs a launch on the first set of buffers, and checks its outputs, inputs and guard bands."""

    def __init__(
        self, harness: Harness, case: Case, buffers: RotatingBuffers, reference_outputs: ReferenceOutputs
    ) -> None:
        self._harness, self._case, self._buffers, self._expected = harness, case, buffers, reference_outputs.outputs
        self._addresses = buffers.addresses(0)
        self._findings = memory.allocate(_MAX_FINDINGS * _FINDING_BYTES)
        self._totals = {  # of the outputs of partial sums, which are what is compared
            name: memory.allocate(expected.layout.nbytes)
            for name, expected in self._expected.items()
            if case.manifest.tensors[name].rows
        }
        self._checks: dict[float, tuple[list[Command], list[DescribeFault]]] = {}

    def poison_outputs(self) -> None:
        """Fill the pristine set's outputs with values that show whether a launch left an element unwritten."""
        for name, expected in self._expected.items():
            layout = self._case.layouts[name]
            if name in self._totals:
                enqueue([set_bytes(self._buffers.pristine[name], _POISON, layout.nbytes, self._harness.stream)])
            elif self._case.manifest.tensors[name].role == "out":
                arguments = (
                    self._buffers.pristine[name],
                    layout.span,
                    layout.dtype,
                    expected.values,
                    expected.layout.dtype,
                )
                self._harness.run("poison", *arguments, threads=layout.span)

    def verify(
        self, launch: Callable[[], object], workspace: GuardedWorkspace | None = None, slack: float = 1
    ) -> Fault | None:
        """Run `launch` on pristine data, and return the first fault found. `slack` multiplies the tolerance."""
        if slack not in self._checks:
            self._checks[slack] = self._tensor_checks(slack)
        commands, describers = self._checks[slack][0].copy(), self._checks[slack][1].copy()
        if workspace:
            workspace.poison_scratch()
            self._add_workspace_checks(workspace, commands, describers)
        clear = set_bytes(self._findings, 0, len(describers) * _FINDING_BYTES, self._harness.stream)
        enqueue([self._buffers.restore(0), clear])
        launch()
        for name, totals in self._totals.items():
            add_partial_sums(self._addresses[name], self._case.layouts[name], totals, self._expected[name].layout)
        enqueue(commands)
        findings = memory.download(self._findings, 2 * len(describers), "<u8").reshape(-1, 2)
        for describe, (count, not_first) in zip(describers, findings, strict=True):
            if count:
                fault: Fault = describe(int(count), int(~not_first))
                return fault
        return None

    def dump(self, path: Path) -> None:
        """Save every tensor of the last launch, and beside each output what was expected, as an .npz file."""
        arrays = {
            name: host_arrays.download(self._addresses[name], layout) for name, layout in self._case.layouts.items()
        }
        arrays |= {f"{name}_expected": host_arrays.download(e.values, e.layout) for name, e in self._expected.items()}
        np.savez(archive := io.BytesIO(), allow_pickle=False, **arrays)
        write_atomically(path, archive.getvalue())

    def free(self) -> None:
        for address in (self._findings, *self._totals.values()):
            memory.free(address)

    def compared(self, name: str) -> tuple[int, Layout]:
        """Return the address and layout of what is compared with the reference: an output, or its total."""
        if name in self._totals:
            return self._totals[name], self._expected[name].layout
        return self._addresses[name], self._case.layouts[name]

    def _next_finding(self, describers: list[DescribeFault]) -> int:
        return self._findings + len(describers) * _FINDING_BYTES

    def _differ(self, address: int, original: int, size: int, value: int, describers: list[DescribeFault]) -> Command:
        return self._harness.command(
            "differ", address, original, size, value, self._next_finding(describers), threads=size // 16
        )

    def _tensor_checks(self, slack: float) -> tuple[list[Command], list[DescribeFault]]:
        """Return the commands that check the tensors, and for each finding the function that describes it.

        Stray writes come first, since they are the likelier cause of whatever else is wrong.
        """
        commands: list[Command] = []
        describers: list[DescribeFault] = []
        case, buffers = self._case, self._buffers
        for name, slot in buffers.slots.items():
            size = slot.body_end - slot.body
            parts = [
                (-GUARD_BYTES, GUARD_BYTES, partial(_stray, "write_before", f"before the start of {name}")),
                (size, slot.end - slot.body_end, partial(_stray, "write_after", f"past the end of {name}")),
            ]
            if case.manifest.tensors[name].role == "in":
                parts.append((0, size, partial(_stray, "input_changed", f"of the input {name}")))
            for offset, length, describe in parts:
                commands.append(
                    self._differ(self._addresses[name] + offset, buffers.pristine[name] + offset, length, 0, describers)
                )
                describers.append(describe)
        for name, expected in self._expected.items():
            address, layout = self.compared(name)
            before = self._totals.get(name, buffers.pristine[name])
            is_poisoned = case.manifest.tensors[name].role == "out" and name not in self._totals
            got = (address, before, layout.span, layout.dtype, is_poisoned)
            want = (expected.values, expected.layout.dtype, expected.marks, expected.scale)
            bounds = (expected.relative * slack, expected.of_scale * slack)
            commands.append(
                self._harness.command(
                    "compare", *got, *want, *bounds, self._next_finding(describers), threads=layout.span
                )
            )
            describers += [partial(self._unwritten, name), partial(self._wrong, name)]
        return commands, describers

    def _add_workspace_checks(
        self, workspace: GuardedWorkspace, commands: list[Command], describers: list[DescribeFault]
    ) -> None:
        parts = [
            (-GUARD_BYTES, GUARD_BYTES, _POISON, "write_before", "before the start of the workspace"),
            (workspace.plan.workspace_bytes, GUARD_BYTES, _POISON, "write_after", "past the end of the workspace"),
            (0, COUNTER_BYTES, 0, "workspace_dirty", "of the self-resetting workspace, and did not reset them"),
        ]
        for offset, length, value, cause, place in parts:
            commands.append(self._differ(workspace.address + offset, 0, length, value, describers))
            describers.append(partial(_stray, cause, place))

    def _element(self, name: str, offset: int) -> str:
        """Return the name and index of the element at an offset, as in `y[3, 4]`."""
        _, layout = self.compared(name)
        index = [0] * len(layout.shape)
        for axis in sorted(range(len(index)), key=lambda axis: -layout.strides[axis]):
            if layout.shape[axis] > 1:
                index[axis], offset = divmod(offset, layout.strides[axis])
        return f"{name}.sum(0){index or ''}" if name in self._totals else f"{name}{index}"

    def _unwritten(self, name: str, count: int, first: int) -> Fault:
        total = self._case.layouts[name].count
        elements = share(count, total, "element", "was", "were")
        return Fault("unwritten", f"{elements} not written, the first at {self._element(name, first)}")

    def _wrong(self, name: str, count: int, first: int) -> Fault:
        expected, (start, layout) = self._expected[name], self.compared(name)
        got, want = (
            host_arrays.download(address + first * of.dtype.size, replace(of, shape=(1,), strides=(1,)))[0]
            for address, of in ((start, layout), (expected.values, expected.layout))
        )
        elements = share(count, layout.count, "element", "is", "are")
        return Fault("wrong_value", f"{elements} wrong: {self._element(name, first)} is {got}, not {want}")


def _stray(cause: Any, place: str, count: int, first: int) -> Fault:
    return Fault(cause, f"changed {counted(count, 'byte')} {place}")
