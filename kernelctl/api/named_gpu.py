"""This module finds the GPU model that a command is about, when it need not run anything on one."""

from collections.abc import Callable, Sequence
from pathlib import Path

from kernelctl.device.context import context_for
from kernelctl.errors import MachineError
from kernelctl.spec.tables.folders import find_gpu
from kernelctl.spec.target import GpuModel, find_target


def named_gpu(target_name: str | None, gpu_name: str | None, folders: Sequence[Path]) -> GpuModel | None:
    """Return the GPU model that --gpu names, or the card that stands for --target, or None with neither."""
    wanted = find_target(target_name) if target_name else None
    if gpu_name:
        return find_gpu(gpu_name, wanted, folders)
    return wanted.card if wanted else None


def named_or_local_gpu(
    target_name: str | None, gpu_name: str | None, folders: Sequence[Path], report: Callable[[str], None]
) -> GpuModel:
    """Return the named GPU model, or else this machine's. With no GPU, report that an H100 is assumed."""
    try:
        return named_gpu(target_name, gpu_name, folders) or context_for().card.gpu
    except MachineError:
        assumed = find_target("sm90").card
        report(f"No GPU here: assuming {assumed.name} ({assumed.target}); --target or --gpu names another.")
        return assumed
