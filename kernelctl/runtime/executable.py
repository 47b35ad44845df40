"""This module turns a plan and its cubins into the driver's commands."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from kernelctl.compiler.cubin import Cubin
from kernelctl.device.commands import Arguments, Command, copy_bytes, set_bytes
from kernelctl.device.context import Context
from kernelctl.device.module import Function, launch_config
from kernelctl.errors import InputError
from kernelctl.spec.plan import Plan
from kernelctl.wording import counted


class Executable:
    """An `Executable` is a plan with its cubins loaded into a context, ready to be bound to buffers."""

    def __init__(self, context: Context, plan: Plan, cubins: Sequence[Cubin], pdl: bool = True) -> None:
        assert not plan.draft_of, "a draft cannot be launched"
        self.plan, self._pdl = plan, pdl
        self.functions = [context.function(cubin.image, cubin.hash, cubin.resources.symbol) for cubin in cubins]
        self._arguments = [Arguments(step.args) for step in plan.steps]
        self._configs: dict[int, list[Any]] = {}

    def bind(
        self,
        addresses: Mapping[str, int],
        scalars: Mapping[str, float],
        workspace: int,
        stream: int,
        functions: Sequence[Function] = (),
    ) -> list[Command]:
        """Return the commands of one call. The workspace's self-resetting regions must be zero when they run.

        `functions` are copies to launch instead of this executable's own, for the sake of their constant memory.
        """
        plan = self.plan
        commands = [set_bytes(workspace + r.offset, 0, r.size, stream) for r in plan.regions if r.kind == "zeroed"]
        commands += [set_bytes(addresses[r.tensor] + r.offset, 0, r.size, stream) for r in plan.unused_rows]
        buffers = {**addresses, **{region.name: workspace + region.offset for region in plan.regions}}
        if stream not in self._configs:
            self._configs[stream] = [
                launch_config(s.grid, s.block, s.cluster, s.shared, s.pdl and self._pdl, stream, s.cooperative)
                for s in plan.steps
            ]
        for step, function, arguments, config in zip(
            plan.steps, functions or self.functions, self._arguments, self._configs[stream], strict=True
        ):
            for symbol, tensor, size in step.constants:
                address, room = function.symbol(symbol)
                if size > room:
                    raise InputError(
                        f"{tensor} has {counted(size, 'byte')}, and the __constant__ {symbol} holds {room}"
                    )
                commands.append(copy_bytes(address, addresses[tensor], size, stream))
            commands.append(arguments.launch(function.handle, config, buffers, scalars))
        return commands

    def residency(self) -> tuple[int, int | None]:
        """Return how many blocks fit on one SM, and how many clusters, if any, on the GPU, for the worst launch."""
        pairs = list(zip(self.plan.steps, self.functions, strict=True))
        blocks = min(function.resident_blocks(step.threads, step.shared) for step, function in pairs)
        clusters = (f.resident_clusters(s.cluster, s.threads, s.shared) for s, f in pairs if math.prod(s.cluster) > 1)
        return blocks, min(clusters, default=None)

    def reset(self, workspace: int, stream: int) -> list[Command]:
        """Return the commands that zero the self-resetting regions, so that any memory can be the workspace."""
        ends = [region.offset + region.size for region in self.plan.regions if region.kind == "self_resetting"]
        return [set_bytes(workspace, 0, max(ends), stream)] if ends else []
