"""This module is `kernelctl.tune`, which tunes one kernel or workload from a Python program or a notebook."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelctl.api import tune as command
from kernelctl.api.call_tasks import Inputs, tasks_for
from kernelctl.api.caller_data import CallerData
from kernelctl.api.define import DefinedKernel
from kernelctl.api.failures import describe_problems, raise_unless_tuned
from kernelctl.api.keyword_options import read_options
from kernelctl.api.progress_bar import progress_bar
from kernelctl.api.results import TuneResults
from kernelctl.errors import InputError, KernelctlError
from kernelctl.measure.case_data import case_data_of
from kernelctl.runtime.kernel import Kernel, live_kernels
from kernelctl.runtime.kernel_store import JitStore
from kernelctl.runtime.loading import load, open_store
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.manifest.specialize import for_text
from kernelctl.spec.tables.folders import find_tables, folder_to_write, table_folders
from kernelctl.spec.workload import find_workload
from kernelctl.tuner.progress import Progress


def tune(
    kernel: Kernel | str | os.PathLike[str],
    problem: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    *,
    inputs: Inputs = None,
    reference: Callable[..., Any] | None = None,
    progress: bool = True,
    **options: Any,
) -> TuneResults:
    """Find a kernel's fastest correct config for each problem, and have the kernel use those from now on.

    `kernel` comes from `define` or `load`, or is a built-in name, a folder or a workload.

    `inputs` has the arguments of a call, with torch, CuPy or NumPy tensors, which are copied and never changed. It may
    be a list of several calls, or a function from problem values to tensors. `problem` has the values that the tensors
    do not show, or others to tune instead, each one value, a list or a range such as "1..4096".

    `reference` is any callable. It takes inputs, scalars and sizes by name, or the inputs in order, and returns the
    outputs. It is also called at other sizes, to find which configs may serve those.

    The options are those of `kernelctl tune`, such as `budget="30s"` or `tables="tables"`. Configs run in another
    process, so one that crashes or hangs only fails. If none works for some problem, this raises KernelctlError.
    """
    if not isinstance(kernel, Kernel | str | os.PathLike):
        raise InputError(f"tune: expected a kernel, its name or its folder, not {type(kernel).__name__}")
    if reference is not None and not callable(reference):
        raise InputError(f"tune: the reference must be a function of the inputs, not {type(reference).__name__}")
    settings = read_options(options)
    if isinstance(kernel, Kernel):
        if not isinstance(kernel._store, JitStore):
            raise InputError(f"{kernel._manifest.name} comes from a bundle, which has no sources; tune its folder")
        settings = replace(settings, tables=settings.tables or next(iter(kernel._tables), None))
    if isinstance(kernel, DefinedKernel):
        reference = kernel._reference = kernel._reference if reference is None else reference

    subject, resolved = os.fspath(kernel._manifest.folder if isinstance(kernel, Kernel) else kernel), None
    is_bare = problem is None and inputs is None and reference is None
    if isinstance(kernel, Kernel) or not is_bare:
        if not isinstance(kernel, Kernel) and Path(subject).is_file() and find_workload(subject):
            raise InputError(f"{subject} is a workload, which takes no problem, inputs or reference")
        manifest = _current_manifest(kernel) if isinstance(kernel, Kernel) else load_manifest(subject)
        manifests, tasks, device = tasks_for(manifest, problem, inputs, reference, settings)
        resolved = (manifests, []) if settings.stale else ([], tasks)
        if device is not None and settings.timing != "model" and not settings.devices and not settings.cluster:
            settings = replace(settings, devices=str(device))

    runs: list[command.TuneRun] = []
    folder = folder_to_write(settings.tables).absolute()
    read_with = _folders_after(kernel, folder) if isinstance(kernel, Kernel) else []
    with progress_bar() if progress else nullcontext(Progress()) as shown:
        try:
            runs = command.tune([subject], (), settings, shown, resolved, read_with)
        finally:  # an interrupted run has written its finished problems
            _use_winners(kernel, read_with, [table.manifest for run in runs for table in run.tables])
        problems = describe_problems(runs)
        raise_unless_tuned(runs, problems)
        for line in problems:
            shown.message(line)
    for manifest in {table.manifest for run in runs for table in run.tables}:
        if isinstance(data := case_data_of(manifest), CallerData):
            data.free_arrays()
    return TuneResults(runs, kernel if isinstance(kernel, Kernel) else _kernel_of(runs, folder))


def _current_manifest(kernel: Kernel) -> Manifest:
    """Return a kernel's manifest as it is now, since its file may have been edited."""
    if isinstance(kernel, DefinedKernel):
        return kernel._manifest
    manifest, origin = load_manifest(kernel._manifest.folder), kernel._manifest.specializes
    return for_text(manifest, origin[1]) if origin else manifest


def _folders_after(kernel: Kernel, written: Path) -> list[Path]:
    """Return the folders of tables that a kernel will read once it is tuned."""
    return list(dict.fromkeys([written, *(kernel._tables or _default_folders())]))


def _use_winners(kernel: object, folders: Sequence[Path], tuned: Sequence[Manifest]) -> None:
    """Have the kernel that was tuned, and any other from the same folder, such as an op's, read their tables again."""
    if isinstance(kernel, Kernel):
        _reopen(kernel, folders)
    homes = {manifest.folder for manifest in tuned}
    for each in live_kernels():
        is_loaded = isinstance(each._store, JitStore) and not isinstance(each, DefinedKernel)
        if is_loaded and each is not kernel and each._manifest.folder in homes:
            with suppress(KernelctlError):  # its own tables may be gone, and it works as it is
                _reopen(each, each._tables)


def _reopen(kernel: Kernel, folders: Sequence[Path]) -> None:
    """Have a kernel read its sources again, and take its configs from these folders or, with none, the usual ones."""
    manifest, existing = kernel._manifest, _existing(folders or _default_folders())
    if isinstance(kernel, DefinedKernel):
        kernel._use(JitStore(manifest, find_tables(manifest, existing)), folders)
    else:
        kernel._use(
            open_store(manifest.folder, existing, None, manifest.specializes and manifest.specializes[1]), folders
        )


def _existing(folders: Iterable[Path]) -> list[Path]:
    return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]


def _default_folders() -> list[Path]:
    return [folder.absolute() for folder in table_folders(must_exist=False)]


def _kernel_of(runs: Sequence[command.TuneRun], folder: Path) -> Kernel | None:
    """Return the kernel that was tuned by its name or folder, or None if there were several."""
    manifests = {table.manifest.name: table.manifest for run in runs for table in run.tables}
    if len(manifests) != 1:
        return None
    [manifest] = manifests.values()
    text = manifest.specializes[1] if manifest.specializes else None
    return load(manifest.folder, tables=_existing([folder, *_default_folders()]), text=text)
