"""This module launches one config once, in this process, and checks it as the tuner would.

Its memory is never freed, since a crash leaves nothing to free it with. It is for a process that then ends.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from kernelctl.device import host_arrays, memory, tools
from kernelctl.device.commands import copy_bytes, enqueue
from kernelctl.device.failures import classify
from kernelctl.device.host_arrays import Array
from kernelctl.device.streams import synchronize
from kernelctl.errors import DriverError, MachineError, during
from kernelctl.measure.case_data import CaseArrays
from kernelctl.measure.differences import CheckedOutput
from kernelctl.measure.results import Fault
from kernelctl.measure.worker.gpu_worker import CompiledConfig
from kernelctl.measure.worker.harness import Harness
from kernelctl.measure.worker.inputs import fill_inputs
from kernelctl.measure.worker.reference import ReferenceOutputs, expected_layout, trial_scalars
from kernelctl.measure.worker.rotating_buffers import RotatingBuffers
from kernelctl.measure.worker.verify import GuardedWorkspace, OutputChecker
from kernelctl.runtime.executable import Executable
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.problem import Case


class SingleLaunch:
    """A `SingleLaunch` holds one case's inputs and expected outputs on the GPU."""

    def __init__(self, case: Case, arrays: CaseArrays) -> None:
        self._case, self._harness = case, Harness()
        tools.stop_profiling()
        try:
            reference_bytes = sum(expected_layout(case, name).nbytes for name in case.outputs)
            self._buffers = RotatingBuffers(self._harness, case, reference_bytes, for_timing=False)
            fill_inputs(self._harness, case, self._buffers.pristine, given=arrays.inputs)
            self._reference = ReferenceOutputs(self._harness, case)
            self._reference.compute(self._buffers.pristine, arrays.expected)
            self._checker = OutputChecker(self._harness, case, self._buffers, self._reference)
            self._checker.poison_outputs()
            synchronize(self._harness.stream)
        except DriverError as error:
            raise during(f"making the inputs and reference of {case}; --no-check skips the reference", error) from None

    def run(
        self,
        config: CompiledConfig,
        has_guards: bool,
        watch: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> Fault | None:
        """Launch a config, and return its fault, if it has one. `watch` is entered for as long as it runs.

        Without guard bands, each tensor is an allocation of its exact size, so that a sanitizer sees a stray access.
        """
        harness, plan, stream = self._harness, config.plan, self._harness.stream
        workspace = GuardedWorkspace(harness, plan) if plan.regions else None
        sizes = {name: layout.nbytes for name, layout in self._case.layouts.items()} | {"": plan.workspace_bytes}
        guarded = self._buffers.addresses(0) | {"": workspace.address if workspace else 0}
        exact = {} if has_guards else {name: memory.allocate(size) for name, size in sizes.items() if size}
        addresses = guarded | exact

        def launch() -> None:
            executable = Executable(harness.context, plan, config.cubins)
            commands = executable.bind(addresses, trial_scalars(self._case), addresses[""], stream)
            enqueue([copy_bytes(exact[name], guarded[name], sizes[name], stream) for name in exact])
            synchronize(stream)
            with tools.profiled(), watch():
                enqueue(commands)
                synchronize(stream)
            enqueue([copy_bytes(guarded[name], exact[name], sizes[name], stream) for name in exact])

        try:
            return self._checker.verify(launch, workspace)
        except DriverError as error:
            if (kind := classify(error)) in ("out_of_memory", "unavailable"):
                raise MachineError(str(error)) from None
            return Fault("crash" if kind == "crash" else "launch_error", str(error))

    def inputs(self) -> dict[str, Array]:
        """Return each input as it was before the launch."""
        case = self._case
        names = [name for name in case.layouts if case.manifest.tensors[name].role != "out"]
        return {name: host_arrays.download(self._buffers.pristine[name], case.layouts[name]) for name in names}

    def output(self, name: str) -> CheckedOutput:
        """Return one of the outputs after the launch, with all that it was checked against."""
        tensor, expected = self._case.manifest.tensors[name], self._reference.outputs[name]
        address, layout = self._checker.compared(name)

        def per_element(address: int, dtype: str) -> Array | None:
            return host_arrays.download(address, replace(layout, dtype=DTYPES[dtype])) if address else None

        return CheckedOutput(
            name,
            got=host_arrays.download(address, layout),
            before=host_arrays.download(address if tensor.rows else self._buffers.pristine[name], layout),
            expected=host_arrays.download(expected.values, expected.layout),
            marks=per_element(expected.marks, "u8"),
            scale=per_element(expected.scale, "f32"),
            relative=expected.relative,
            of_scale=expected.of_scale,
            is_poisoned=tensor.role == "out" and not tensor.rows,
        )
