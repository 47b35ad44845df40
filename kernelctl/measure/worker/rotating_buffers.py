"""This module allocates a case's tensors on the GPU, in enough copies to keep L2 cold."""

from dataclasses import dataclass

import numpy as np

from kernelctl.device import memory
from kernelctl.device.commands import Command, copy_bytes, enqueue
from kernelctl.errors import InputError, KernelctlError
from kernelctl.measure.worker.harness import Harness
from kernelctl.spec.expr.tree import Undefined, cdiv, round_up
from kernelctl.spec.problem import Case

COLD_BYTES = 160 << 20
MIN_SETS, MAX_SETS = 2, 64
MIN_LAUNCHES = 8  # in a graph that is timed in full
# Loads that are marked to leave L2 first let other lines stay, however many bytes pass. So up to this size, each launch
# of a graph has a set of its own. Beyond it, what may stay is a small share.
OWN_SET_BYTES = 256 << 20
GUARD_BYTES = 64 << 10
# NaNs in every float type of 16 bits or more, so that a read past the end spoils the result. They differ, so that a
# copy that runs past the end of both an input and an output shows too.
_INPUT_GUARD, _OUTPUT_GUARD = 0xFFFA, 0xFFF5


class ProblemTooLarge(KernelctlError):
    """The problem does not fit the card."""


@dataclass(frozen=True)
class Slot:
    """A `Slot` gives the offsets of a tensor in a set, and of the guard bands before and after it."""

    start: int
    body: int
    body_end: int
    end: int


class RotatingBuffers:
    """A `RotatingBuffers` holds several sets of a case's tensors, which successive calls use in rotation.

    By the time a set is used again, it has left L2. One more set, `pristine`, is never given to a config.
    """

    def __init__(self, harness: Harness, case: Case, extra_bytes: int, for_timing: bool = True) -> None:
        """Allocate the sets, if they and `extra_bytes` fit the GPU. Only timing needs more than one copy."""
        self._harness = harness
        self.slots: dict[str, Slot] = {}
        self._places = {name: _place(case, name) for name in case.layouts}
        bodies: dict[str, int] = {}
        for name, (owner, offset) in self._places.items():
            bodies[owner] = max(bodies.get(owner, 0), offset + case.layouts[name].nbytes)
        size = 0
        for name, nbytes in bodies.items():
            body = size + GUARD_BYTES
            self.slots[name] = Slot(size, body, body + nbytes, round_up(body + nbytes + GUARD_BYTES, 1024))
            size = self.slots[name].end
        self._set_bytes = size
        payload = max(sum(bodies.values()), 1)
        available = memory.free_bytes()
        has_own_sets = payload <= OWN_SET_BYTES and 2 * ((MIN_LAUNCHES + 1) * size + extra_bytes) <= available
        least = MIN_LAUNCHES if has_own_sets else MIN_SETS
        self.sets = min(max(cdiv(COLD_BYTES, payload), least), MAX_SETS) if for_timing else 1
        needed = (self.sets + 1) * size + extra_bytes
        if needed > available:
            raise ProblemTooLarge(
                f"measuring it takes {needed / 2**30:.1f} GiB, and the card has {available / 2**30:.1f} free"
            )
        self._base = memory.allocate((self.sets + 1) * size)
        self.pristine = self.addresses(-1)
        for name, slot in self.slots.items():
            pattern = _INPUT_GUARD if case.manifest.tensors[name].role == "in" else _OUTPUT_GUARD
            memory.upload(self._base + slot.start, np.full(GUARD_BYTES // 2, pattern, np.uint16))
            tail = slot.body_end // 2 * 2
            memory.upload(self._base + tail, np.full((slot.end - tail) // 2, pattern, np.uint16))

    def addresses(self, index: int) -> dict[str, int]:
        """Return the address of each tensor in a set."""
        start = self._base + (index + 1) * self._set_bytes
        return {name: start + self.slots[owner].body + offset for name, (owner, offset) in self._places.items()}

    def restore(self, index: int) -> Command:
        """Return the command that copies the pristine set, guard bands included, over another."""
        return copy_bytes(self._base + (index + 1) * self._set_bytes, self._base, self._set_bytes, self._harness.stream)

    def restore_all(self) -> None:
        enqueue([self.restore(index) for index in range(self.sets)])

    def free(self) -> None:
        memory.free(self._base)


def _place(case: Case, name: str) -> tuple[str, int]:
    """Return the tensor whose slot holds this one, and this one's offset in it, in bytes."""
    tensor, layout = case.manifest.tensors[name], case.layouts[name]
    if not tensor.inside or tensor.inside[0] not in case.layouts:
        return name, 0
    try:
        offset = int(tensor.inside[1](dict(case.problem))) * layout.dtype.size
    except Undefined as error:
        raise InputError(f"{case}: the offset of {name}: {error}") from None
    if offset < 0 or offset % max(tensor.align, 1):
        raise InputError(f"{case}: the offset of {name} must not be negative, and must keep its alignment")
    return (tensor.inside[0] if offset else name), offset
