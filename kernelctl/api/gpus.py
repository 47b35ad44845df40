"""This module opens the GPUs that `tune` measures on: the first, several of this machine's, or a cluster's."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec

from kernelctl.errors import InputError, MachineError
from kernelctl.measure.devices import GpuFilter
from kernelctl.measure.local_runner import LocalRunner
from kernelctl.measure.runner_pool import RunnerPool
from kernelctl.spec.target import targets
from kernelctl.threads import parallel_all


def parse_devices(text: str | None) -> list[int] | None:
    """Return the GPU numbers that `--devices` lists, or None for `all`."""
    if text and text.strip().lower() == "all":
        return None
    if text is not None and not re.fullmatch(r" *[0-9]{1,3} *(, *(?!0[0-9]{2})[0-9]{1,3} *)*", text):
        raise InputError(f"--devices {text}: expected `all`, or numbers such as 0,2")
    return list(dict.fromkeys(map(int, (text or "0").split(","))))


def open_runner_pools(
    timing: str,
    wanted: GpuFilter,
    cluster: str | None,
    devices: list[int] | None,
    deadline: float,
    report: Callable[[str], None],
    stack: ExitStack,
    allow_unencrypted: bool = False,
) -> list[RunnerPool]:
    """Return a pool for each model of GPU, or none if the run estimates. They last as long as `stack`.

    A cluster that is not on loopback must use TLS, unless `allow_unencrypted` is set.
    """
    is_amd = wanted.gpu is not None and wanted.gpu.target not in targets()
    if is_amd and timing == "gpu":
        raise InputError("AMD targets are compiled, never run; `--timing model` writes estimates for them")
    if is_amd or timing == "model":
        return []
    if cluster is not None:
        return _cluster_runner_pools(cluster, wanted, deadline, report, stack, allow_unencrypted)
    try:
        return [stack.enter_context(_local_runner_pool(devices, wanted, deadline, report))]
    except MachineError as error:
        if timing == "gpu":
            raise MachineError(f"{error}; `--timing model` writes estimates without a GPU") from None
        report(f"{error}; estimating instead")
        return []


def _local_runner_pool(
    devices: list[int] | None, wanted: GpuFilter, deadline: float, report: Callable[[str], None]
) -> RunnerPool:
    """Return a pool of this machine's GPUs. If they are of several models, it has the first that is wanted."""

    def start(stack: ExitStack, device: int) -> LocalRunner | None:
        waiting = partial(report, f"waiting for another kernelctl run on GPU {device}")

        def warn(message: str) -> None:
            report(f"warning: GPU {device}: {message}")

        try:
            return stack.enter_context(LocalRunner(deadline, waiting, device=device, warn=warn))
        except MachineError as error:
            if devices:
                raise
            report(f"leaving out GPU {device}: {error}")
            return None

    with ExitStack() as stack:
        runners = list(filter(None, parallel_all(partial(start, stack), devices or range(LocalRunner.count()))))
        if not runners:
            raise MachineError("no usable GPU was found")
        model = next((runner.card.gpu.name for runner in runners if wanted.fits(runner.card.gpu)), None)
        if model is None:
            raise MachineError(f"this GPU is {runners[0].card.gpu.name} ({runners[0].card.gpu.target}), not {wanted}")
        for runner in runners:
            if runner.card.gpu.name != model:
                found = runner.card.gpu.name
                report(f"leaving out {runner.name}, which is {found} and not {model}; --gpu chooses the model")
                runner.close()
        runners = [runner for runner in runners if runner.card.gpu.name == model]
        # In one order, so that two runs cannot each hold a GPU that the other is waiting for.
        for runner in sorted(runners, key=lambda runner: runner.card.uuid) if len(runners) > 1 else ():
            runner.claim()
        stack.pop_all()
    return RunnerPool(runners, report)


def _cluster_runner_pools(
    address: str,
    wanted: GpuFilter,
    deadline: float,
    report: Callable[[str], None],
    stack: ExitStack,
    allow_unencrypted: bool,
) -> list[RunnerPool]:
    if not find_spec("distributed"):
        raise MachineError("--cluster needs Dask; run: pip install 'kernelctl[cluster]'")
    from kernelctl.measure.cluster.discovery import WorkerDiscovery

    return stack.enter_context(WorkerDiscovery(address, wanted, deadline, report, allow_unencrypted)).runner_pools()
