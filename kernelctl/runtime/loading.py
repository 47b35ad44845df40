"""This module turns a kernel's name or folder into a `Kernel`."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from kernelctl.errors import InputError
from kernelctl.files import KERNELS, expand_home, folders_in
from kernelctl.runtime.bundle import Bundle
from kernelctl.runtime.call_recorder import Recorder
from kernelctl.runtime.kernel import Kernel
from kernelctl.runtime.kernel_store import JitStore, KernelStore
from kernelctl.runtime.select.lookup import Lookup
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.manifest.specialize import for_text
from kernelctl.spec.tables.folders import find_tables, table_folders
from kernelctl.spec.tables.table import Table

Folder = str | Path


def load(
    kernel: Folder,
    *,
    tables: Folder | Sequence[Folder] | None = None,
    bundle: Folder | None = None,
    text: str | None = None,
) -> Kernel:
    """Return a built-in kernel by its name, or any kernel by its folder. This does not touch the GPU.

    With `tables` (a folder, or several with the first winning), configs come from those tables and are compiled on
    first use. With `bundle`, `kernel` is a name in that bundle, and nothing is compiled. With neither, the kernel
    comes from KERNELCTL_BUNDLE if that has it, or else uses KERNELCTL_TABLES, ./profiles/tables and the
    shipped tables, in that order.

    `text` specialises a kernel that takes any, as an epilogue does a GEMM.
    """
    named = [tables] if isinstance(tables, str | Path) else tables or []
    store = open_store(kernel, named, bundle, text)
    recording = os.environ.get("KERNELCTL_RECORD")
    return Kernel(
        store, Recorder(recording, kernel) if recording else None, [expand_home(each).absolute() for each in named]
    )


@cache
def built_in(name: str, text: str | None = None) -> Kernel:
    """Return the kernel behind one of the ops, even if the working directory has a folder of the same name."""
    return load(KERNELS / name, text=text)


def open_store(kernel: Folder, tables: Sequence[Folder], bundle: Folder | None, text: str | None = None) -> KernelStore:
    """Return the store that `load` gives its kernel: a bundle's, or one that compiles what the tables name."""
    plain = None if text is None else load_manifest(kernel)
    special = for_text(plain, text) if plain else None
    name = special.name if special else kernel
    if bundle is not None:
        if tables:
            raise InputError("give tables or a bundle, not both: a bundle holds its own tables")
        return Bundle(Path(bundle)).store(name)
    bundles = []
    for folder in () if tables else folders_in("KERNELCTL_BUNDLE"):
        bundles.append(opened := Bundle(folder))
        if opened.name_of(name) in opened.kernels:
            return opened.store(name)
    folders = table_folders(tables)
    if not plain or not special:
        return store_for(load_manifest(kernel), folders)
    bundled = [table for each in bundles if plain.name in each.kernels for table in each.store(plain.name).tables]
    return _specialized_store(special, plain, folders, bundled=bundled)


def store_for(manifest: Manifest, folders: Sequence[Path], compile_deadline: float | None = None) -> JitStore:
    """Return a store that compiles what the folders' tables name."""
    if manifest.specializes:
        return _specialized_store(manifest, load_manifest(manifest.folder), folders, compile_deadline)
    return JitStore(manifest, find_tables(manifest, folders), compile_deadline)


def _specialized_store(
    special: Manifest,
    plain: Manifest,
    folders: Sequence[Path],
    compile_deadline: float | None = None,
    bundled: Sequence[Table] = (),
) -> JitStore:
    """Return the store of a specialised kernel, which borrows from the plain one's tables.

    `bundled` has a bundle's tables of the plain kernel, whose marks and rejections hold too.
    """
    of_plain = find_tables(plain, folders)
    tables = find_tables(special, folders, [*of_plain, *bundled])
    return JitStore(special, tables, compile_deadline, Lookup(plain, of_plain))
