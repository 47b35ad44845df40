"""This module launches the kernels of harness.cu, which fill, compare and sweep memory on the GPU."""

from functools import cache
from pathlib import Path

from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.request import RequestBuilder
from kernelctl.device.commands import Arguments, Command, enqueue
from kernelctl.device.context import context_for
from kernelctl.device.module import Function, launch_config
from kernelctl.device.streams import new_stream
from kernelctl.errors import MachineError
from kernelctl.spec.dtypes import DTYPES, DType
from kernelctl.spec.plan import CompileUnit, Number

BLOCK = 256
_PARAMETERS = {
    "fill": "u64 u64 i32 bool f64 f64 u64",
    "poison": "u64 u64 i32 u64 i32",
    "sum_squares": "u64 u64 i32 u64 f64 u64",
    "compare": "u64 u64 u64 i32 bool u64 i32 u64 u64 f64 f64 u64",
    "differ": "u64 u64 u64 i32 u64",
    "sweep": "u64 u64 u64",
    "gate": "u64 u32 u64",
    "spacer": "u64",
}


class Harness:
    """A `Harness` holds the context and the stream that a worker measures on, and the kernels of harness.cu."""

    def __init__(self) -> None:
        self.context = context_for()
        self.context.make_current()
        self.card = self.context.card
        self.stream = new_stream()
        self._function = cache(self._load)

    def command(self, name: str, *values: int | float | DType, threads: int) -> Command:
        """Return a launch of one of the kernels, with as many threads as are useful, up to `threads`."""
        numbers = [list(DTYPES).index(value.name) if isinstance(value, DType) else value for value in values]
        arguments = Arguments([Number(*pair) for pair in zip(_PARAMETERS[name].split(), numbers, strict=True)])
        grid = (min(threads // BLOCK + 1, 8 * self.card.gpu.sms), 1, 1)
        config = launch_config(grid, (min(max(threads, 1), BLOCK), 1, 1), (1, 1, 1), 0, False, self.stream)
        return arguments.launch(self._function(name).handle, config, {}, {})

    def run(self, name: str, *values: int | float | DType, threads: int) -> None:
        """Enqueue a launch of one of the kernels."""
        enqueue([self.command(name, *values, threads=threads)])

    def _load(self, name: str) -> Function:
        # The kernels have C names, so one cubin serves them all, whichever is named as its entry.
        cubin = RequestBuilder().build(CompileUnit(Path(__file__).parent, "harness.cu", "fill", self.card.gpu.target))
        if isinstance(cubin, CompileFailure):
            raise MachineError(f"the tuner's own kernels do not compile: {cubin.reason}")
        return self.context.function(cubin.image, cubin.hash, name)
