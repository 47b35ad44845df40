"""This module says which target each kernel is tuned as, on a GPU that runs the cubins of two."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from kernelctl.errors import InputError
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.tables.folders import table_path
from kernelctl.spec.tables.table import load_table
from kernelctl.spec.target import GpuModel, find_target


def group_by_target(
    gpu: GpuModel, manifests: Iterable[Manifest], folder: Path, target_name: str | None
) -> dict[GpuModel, list[Manifest]]:
    """Return the GPU as each target that it is tuned as, with the kernels that are tuned so.

    A table keeps the target that it has. A new one takes the named target, or else the best that its kernel can use.
    """
    groups: dict[GpuModel, list[Manifest]] = {}
    for manifest in dict.fromkeys(manifests):
        target = _target(gpu, manifest, folder, target_name) if len(gpu.targets) > 1 else gpu.target
        name = target if gpu.name == gpu.target else gpu.name  # estimates for a whole target go by its name
        groups.setdefault(replace(gpu, name=name, target=target), []).append(manifest)
    return groups or {gpu: []}


def _target(gpu: GpuModel, manifest: Manifest, folder: Path, target_name: str | None) -> str:
    named = find_target(target_name).name if target_name else None
    path = table_path(folder, gpu.name, manifest.name)
    if path.exists() and (table := load_table(manifest, path, keep_outdated=True)).entries:
        if named == gpu.target != table.gpu.target:
            raise InputError(f"{path} was tuned as {table.gpu.target}; delete it to tune as {named}, or drop --target")
        return table.gpu.target
    return named if named and named != gpu.target else next(iter(manifest.usable_targets(gpu)), gpu.target)
