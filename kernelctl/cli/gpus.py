"""The GPUs that `tune` measures on: the first, several of this machine's, or a cluster's."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec

from kernelctl.errors import InputError, MachineError
from kernelctl.measure.devices import Wanted
from kernelctl.measure.fleet import Fleet
from kernelctl.measure.rig import Rig
from kernelctl.spec.target import targets
from kernelctl.threads import all_at_once


def parse_devices(text: str | None) -> list[int] | None:
    """None for all."""
    if text and text.strip().lower() == "all":
        return None
    if text is not None and not re.fullmatch(r" *[0-9]{1,3} *(, *[0-9]{1,3} *)*", text):
        raise InputError(f"--devices {text}: expected `all`, or numbers such as 0,2")
    return list(dict.fromkeys(map(int, (text or "0").split(","))))


def open_fleets(
    timing: str,
    wanted: Wanted,
    cluster: str | None,
    devices: list[int] | None,
    deadline: float,
    report: Callable[[str], None],
    stack: ExitStack,
) -> list[Fleet]:
    """One for each model of GPU, or none if the run estimates. They last as long as `stack`."""
    is_amd = wanted.gpu is not None and wanted.gpu.target not in targets()
    if is_amd and timing == "gpu":
        raise InputError("AMD targets are compiled, never run; `--timing model` writes estimates for them")
    if is_amd or timing == "model":
        return []
    if cluster is not None:
        return _cluster_fleets(cluster, wanted, deadline, report, stack)
    try:
        return [stack.enter_context(_local_fleet(devices, wanted, deadline, report))]
    except MachineError as error:
        if timing == "gpu":
            raise MachineError(f"{error}; `--timing model` writes estimates without a GPU") from None
        report(f"{error}; estimating instead")
        return []


def _local_fleet(devices: list[int] | None, wanted: Wanted, deadline: float, report: Callable[[str], None]) -> Fleet:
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
        rigs = [rig for rig in rigs if rig.card.gpu.name == model]
        # In one order, so that two runs cannot each hold a GPU that the other is waiting for.
        for rig in sorted(rigs, key=lambda rig: rig.card.uuid) if len(rigs) > 1 else ():
            rig.claim()
        stack.pop_all()
    return Fleet(rigs, report)


def _cluster_fleets(
    address: str, wanted: Wanted, deadline: float, report: Callable[[str], None], stack: ExitStack
) -> list[Fleet]:
    if not find_spec("distributed"):
        raise MachineError("--cluster needs Dask; run: pip install 'kernelctl[cluster]'")
    from kernelctl.cluster.membership import Membership

    return stack.enter_context(Membership(address, wanted, deadline, report)).fleets()
