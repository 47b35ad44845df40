"""The GPUs that `tune` measures on: the first, or several of this machine's."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from kernelctl.errors import InputError, MachineError
from kernelctl.measure.fleet import Fleet
from kernelctl.measure.rig import Rig
from kernelctl.spec.target import Gpu
from kernelctl.threads import all_at_once


@dataclass(frozen=True)
class Wanted:
    """What --target or --gpu asks for."""

    gpu: Gpu | None
    by_name: bool

    def fits(self, gpu: Gpu) -> bool:
        return not self.gpu or (gpu.name == self.gpu.name if self.by_name else gpu.target == self.gpu.target)

    def __str__(self) -> str:
        return "any GPU" if not self.gpu else self.gpu.name if self.by_name else self.gpu.target


def parse_devices(text: str | None) -> list[int] | None:
    """None for all."""
    if text and text.strip().lower() == "all":
        return None
    if text is not None and not re.fullmatch(r" *[0-9]{1,3} *(, *[0-9]{1,3} *)*", text):
        raise InputError(f"--devices {text}: expected `all`, or numbers such as 0,2")
    return list(dict.fromkeys(map(int, (text or "0").split(","))))


def local_fleet(devices: list[int] | None, wanted: Wanted, deadline: float, report: Callable[[str], None]) -> Fleet:
    """Of several models, the first that is wanted."""

    def start(stack: ExitStack, device: int) -> Rig | None:
        waiting = partial(report, f"waiting for another kernelctl run on GPU {device}")

        def warn(message: str) -> None:
            report(f"warning: GPU {device}: {message}")

        try:
            return stack.enter_context(Rig(deadline, waiting, device=device, warn=warn))
        except MachineError as error:
            if devices:
                raise
            report(f"leaving out GPU {device}: {error}")
            return None

    with ExitStack() as stack:
        rigs = list(filter(None, all_at_once(partial(start, stack), devices or range(Rig.count()))))
        if not rigs:
            raise MachineError("no usable GPU was found")
        model = next((rig.card.gpu.name for rig in rigs if wanted.fits(rig.card.gpu)), None)
        if model is None:
            raise MachineError(f"this GPU is {rigs[0].card.gpu.name} ({rigs[0].card.gpu.target}), not {wanted}")
        for rig in rigs:
            if rig.card.gpu.name != model:
                report(f"leaving out {rig.name}, which is {rig.card.gpu.name} and not {model}; --gpu chooses the model")
                rig.close()
        stack.pop_all()
    return Fleet([rig for rig in rigs if rig.card.gpu.name == model], report)
