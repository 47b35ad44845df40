"""This module checks batch invariance: that a row's result has the same bits whichever rows come with it."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from kernelctl.device import host_arrays, memory
from kernelctl.device.commands import copy_bytes, enqueue, set_bytes
from kernelctl.errors import InputError
from kernelctl.measure.results import Fault
from kernelctl.measure.worker.harness import Harness
from kernelctl.measure.worker.inputs import fill_inputs
from kernelctl.measure.worker.rotating_buffers import RotatingBuffers
from kernelctl.spec.expr.tree import cdiv
from kernelctl.spec.problem import Case, Layout
from kernelctl.wording import share

# Another order of summation changes most fp32 results, but rounding to 16 bits hides that in all but about one in
# several thousand. So inputs are drawn again until this many output elements have been compared.
ELEMENTS_WIDE, ELEMENTS_NARROW = 1 << 10, 1 << 17
MAX_DRAWS, MAX_COPIED_BYTES = 256, 2 << 30

Launch = Callable[[Mapping[str, int]], None]  # runs a config on the tensors at these addresses


class RowComparison:
    """A `RowComparison` holds the tensors of a case and of a smaller batch, whose inputs are the case's first rows."""

    def __init__(
        self, harness: Harness, case: Case, smaller: Case, owned: ExitStack, given: Mapping[str, host_arrays.Array]
    ) -> None:
        self._harness, self._case, self._smaller = harness, case, smaller
        self._buffers, self._smaller_buffers = self._allocate(case, owned, given), self._allocate(smaller, owned, {})
        shared = [name for name in smaller.layouts if name in case.layouts]
        for name in shared:
            if any(np.greater(smaller.layouts[name].shape, case.layouts[name].shape)):
                raise InputError(f"{case}: `batch_sizes` does not count rows: {name} is larger for a smaller batch")
        self._outputs = self._batched([name for name in shared if name in case.outputs])
        inputs = [name for name in shared if case.manifest.tensors[name].role != "out"]
        self._varied = self._batched([name for name in inputs if case.layouts[name].dtype.is_float])
        self._storage: dict[str, host_arrays.Array] = {}
        for name in inputs:
            layout, address = case.layouts[name], self._buffers.pristine[name]
            if name in self._varied or layout != smaller.layouts[name]:
                self._storage[name] = memory.download(address, layout.span, layout.dtype.storage)
            else:
                enqueue([copy_bytes(self._smaller_buffers.pristine[name], address, layout.nbytes, harness.stream)])
        self._first_rows = {
            name: host_arrays.decode(self._leading(name, storage).copy(), case.layouts[name].dtype)
            for name, storage in self._storage.items()
        }

    @property
    def draws(self) -> int:
        """Return the number of draws of the inputs that it takes for another order of summation to show."""
        layouts = [self._smaller.layouts[name] for name in self._outputs if self._smaller.layouts[name].count]
        wanted = [cdiv(ELEMENTS_NARROW if each.dtype.size <= 2 else ELEMENTS_WIDE, each.count) for each in layouts]
        copied = sum(self._case.layouts[name].nbytes for name in (*self._storage, *self._outputs))
        return max(min(max(wanted, default=1), MAX_DRAWS, MAX_COPIED_BYTES // max(copied, 1)), 1)

    def compare(self, launch: Launch, smaller_launch: Launch, draw: int) -> Fault | None:
        """Run both configs on one draw of the inputs, and return a fault if the rows that they share differ."""
        self._draw_inputs(np.random.default_rng(draw))
        for buffers, run in ((self._buffers, launch), (self._smaller_buffers, smaller_launch)):
            buffers.restore_all()
            run(buffers.addresses(0))
        for name in self._outputs:
            layout = self._smaller.layouts[name]
            alone = _bits(self._smaller_buffers.addresses(0)[name], layout)
            among = _bits(self._buffers.addresses(0)[name], replace(self._case.layouts[name], shape=layout.shape))
            if len(different := np.argwhere(alone != among)):
                elements = share(len(different), layout.count, "element", "has", "have")
                return Fault(
                    "not_batch_invariant",
                    f"{elements} other bits than for {self._smaller}, the first at {name}{different[0].tolist()}",
                )
        return None

    def _allocate(self, case: Case, owned: ExitStack, given: Mapping[str, host_arrays.Array]) -> RotatingBuffers:
        buffers = RotatingBuffers(self._harness, case, 0, for_timing=False)
        owned.callback(buffers.free)
        for name in case.outputs:
            enqueue([set_bytes(buffers.pristine[name], 0xFF, case.layouts[name].nbytes, self._harness.stream)])
        fill_inputs(self._harness, case, buffers.pristine, given=given)
        return buffers

    def _batched(self, names: list[str]) -> list[str]:
        """Return those of the tensors whose shape depends on the batch, or all of them if there are none."""
        return [name for name in names if self._case.layouts[name].shape != self._smaller.layouts[name].shape] or names

    def _leading(self, name: str, storage: host_arrays.Array) -> host_arrays.Array:
        """Return the view of one of the case's tensors that the smaller batch has too."""
        return host_arrays.strided(storage, replace(self._case.layouts[name], shape=self._smaller.layouts[name].shape))

    def _draw_inputs(self, rng: np.random.Generator) -> None:
        """Give both cases the same first rows, with each float scaled by a random factor between 0.5 and 1.

        This keeps signs and zeros, and spoils round numbers, which would add up exactly in any order.
        """
        for name, storage in self._storage.items():
            layout, values = self._smaller.layouts[name], self._first_rows[name]
            if name in self._varied:
                values = values * rng.uniform(0.5, 1, layout.shape)
                self._leading(name, storage)[...] = host_arrays.encode(values, layout.dtype)
                memory.upload(self._buffers.pristine[name], storage)
            host_arrays.upload(self._smaller_buffers.pristine[name], layout, values)


def _bits(address: int, layout: Layout) -> host_arrays.Array:
    return host_arrays.strided(memory.download(address, layout.span, f"<u{layout.dtype.size}"), layout)
