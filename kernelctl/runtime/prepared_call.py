"""This module enqueues a call whose config is chosen, and remembers the commands for the buffers that it has seen."""

from typing import Any

from kernelctl.device.commands import Command, enqueue
from kernelctl.device.context import Context
from kernelctl.errors import DriverError, during
from kernelctl.runtime.executable import Executable
from kernelctl.runtime.stream_resources import resources_for

MAX_BINDINGS = 1024  # sets of addresses remembered for one shape


class PreparedCall:
    """A `PreparedCall` is a call whose config is chosen and loaded. Only its buffers, scalars and stream are open."""

    def __init__(self, label: str, context: Context, executable: Executable | None) -> None:
        self.label = label  # the kernel, problem and config, for errors
        self.context = context
        self.executable = executable  # None when the outputs are empty
        self.workspace_bytes = executable.plan.workspace_bytes if executable else 0
        self._has_constants = executable is not None and any(step.constants for step in executable.plan.steps)
        self._bindings: dict[tuple[Any, ...], list[Command]] = {}

    def launch(self, addresses: dict[str, int], scalars: dict[str, float], stream: int, workspace: int | None) -> None:
        """Enqueue the call, with the caller's workspace if its address is given. The context must be current."""
        if (executable := self.executable) is None:
            return
        key: tuple[Any, ...] = (stream, *addresses.values())
        if scalars:
            key += tuple(map(repr, scalars.values()))  # as numbers, -0.0 would equal 0.0
        try:
            if not self.workspace_bytes and not self._has_constants:
                enqueue(self._bindings.get(key) or self._keep(key, executable.bind(addresses, scalars, 0, stream)))
                return
            resources = resources_for(self.context, stream)
            with resources.lock:
                functions = tuple(map(resources.private_copy, executable.functions)) if self._has_constants else ()
                if workspace is None:
                    workspace = resources.workspace(self.workspace_bytes) if self.workspace_bytes else 0
                else:
                    enqueue(executable.reset(workspace, stream))
                key += (workspace, functions)
                commands = self._bindings.get(key) or self._keep(
                    key, executable.bind(addresses, scalars, workspace, stream, functions)
                )
                try:
                    enqueue(commands)
                except BaseException:  # such as Ctrl-C before the launch that resets the counters
                    resources.counters_are_zero = False
                    raise
        except DriverError as error:
            raise during(self.label, error) from None

    def _keep(self, key: tuple[Any, ...], commands: list[Command]) -> list[Command]:
        if len(self._bindings) >= MAX_BINDINGS:
            self._bindings.clear()
        self._bindings[key] = commands
        return commands
