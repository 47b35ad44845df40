"""All that is decided about a call once its shapes are known, and the launches of the buffers that it has seen."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from kernelctl.device.commands import Command, enqueue
from kernelctl.device.context import Context
from kernelctl.errors import DriverError, InputError, during
from kernelctl.runtime import workspaces
from kernelctl.runtime.executable import Executable
from kernelctl.runtime.interop import READERS
from kernelctl.runtime.signature import dtype_name
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.problem import FULL_ALIGNMENT

MAX_BINDINGS = 1024  # sets of addresses remembered for one shape


class PreparedCall:
    def __init__(
        self,
        label: str,
        context: Context,
        executable: Executable | None,
        allocators: Mapping[str, Callable[[int], Any]],
        outputs: list[str],
        current_stream: Callable[[int], int] | None,
    ) -> None:
        self.label = label  # the kernel, problem and config, for errors
        self.context = context
        self.executable = executable  # None when the outputs are empty
        self.allocators = allocators  # of the outputs that the caller left out
        self.outputs = outputs
        self.current_stream = current_stream  # torch's, when a tensor is torch's
        self.workspace_bytes = executable.plan.workspace_bytes if executable else 0
        self._bindings: dict[tuple[Any, ...], list[Command]] = {}

    def launch(self, addresses: dict[str, int], scalars: dict[str, float], stream: int, workspace: Any) -> None:
        """The call's context must be current."""
        if self.executable is None:
            return
        try:
            if not self.workspace_bytes:
                enqueue(self._commands(self.executable, addresses, scalars, stream, 0))
                return
            with workspaces.in_use:
                if workspace is None:
                    address = workspaces.workspace_for(self.context.id, stream, self.workspace_bytes)
                else:
                    address = self._callers_workspace(workspace, stream)
                    enqueue(self.executable.reset(address, stream))
                enqueue(self._commands(self.executable, addresses, scalars, stream, address))
        except DriverError as error:
            raise during(self.label, error) from None

    def _commands(
        self, executable: Executable, addresses: dict[str, int], scalars: dict[str, float], stream: int, workspace: int
    ) -> list[Command]:
        key = (stream, workspace, *addresses.values(), *scalars.values())
        commands = self._bindings.get(key)
        if commands is None:
            if len(self._bindings) >= MAX_BINDINGS:
                self._bindings.clear()
            commands = self._bindings[key] = executable.bind(addresses, scalars, workspace, stream)
        return commands

    def _callers_workspace(self, workspace: Any, stream: int) -> int:
        address, (shape, strides, dtype, device), _ = READERS[type(workspace)](workspace, stream)
        dense = len(shape) == 1 and strides in (None, (1,)) and dtype_name(dtype) in DTYPES
        size = math.prod(shape) * DTYPES[dtype_name(dtype)].size if dense else 0
        if size < self.workspace_bytes or address % FULL_ALIGNMENT or device != self.context.ordinal:
            raise InputError(
                f"{self.label}: the workspace must be a contiguous vector of at least {self.workspace_bytes} bytes on "
                f"GPU {self.context.ordinal}, aligned to {FULL_ALIGNMENT} bytes"
            )
        return address
