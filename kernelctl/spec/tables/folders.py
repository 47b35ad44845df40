"""This module says where tables lie and which of them are read. Python and every command use the same rules."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from kernelctl.errors import InputError, unknown
from kernelctl.files import PROFILES, expand_home, folders_in
from kernelctl.spec.document import DocValue
from kernelctl.spec.fitted.storage import SUFFIX as SELECTORS_SUFFIX
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.manifest.specialize import config_for
from kernelctl.spec.problem import read_problem
from kernelctl.spec.tables.table import Table, load_table, read_header
from kernelctl.spec.target import GpuModel, Target, all_targets

SHIPPED = PROFILES / "tables"
PROJECT = Path("profiles/tables")  # in the working directory
VARIABLE = "KERNELCTL_TABLES"
_GPU_NAME = re.compile(r"[a-z0-9-]+-([1-9][0-9]{0,3})sm")


def folder_to_write(named: Path | None = None) -> Path:
    """Return the folder that `tune` writes. It need not exist yet."""
    return expand_home(named) if named else next(iter(folders_in(VARIABLE)), PROJECT)


def table_folders(
    named: Sequence[str | Path] = (), to_create: Path | None = None, must_exist: bool = True
) -> list[Path]:
    """Return the named folders or, with none, those of KERNELCTL_TABLES, the project's and the shipped one.

    A named folder that is missing is an error, unless it is `to_create`, or `must_exist` is off.
    """
    folders = [expand_home(folder) for folder in named] or folders_in(VARIABLE)
    for folder in folders if must_exist else ():
        if not _is_folder(folder) and not (to_create and to_create.resolve() == folder.resolve()):
            raise InputError(f"{folder}: no such folder of tables" + ("" if named else f", which {VARIABLE} names"))
        is_of_a_gpu = _GPU_NAME.fullmatch(folder.resolve().name) or folder.resolve().name in all_targets()
        if is_of_a_gpu and any(path.suffix == ".yaml" for path in _listing(folder)):
            raise InputError(f"{folder} holds one GPU model's tables; name the folder above it")
    if named:
        return folders
    is_own = _is_folder(PROJECT) and PROJECT.resolve() not in {folder.resolve() for folder in (*folders, SHIPPED)}
    return [*folders, *[PROJECT] * is_own, SHIPPED]


def table_path(folder: Path, gpu: str, kernel: str) -> Path:
    return folder / gpu / f"{kernel}.yaml"


def table_files(folders: Iterable[Path], kernel: str | None = None) -> list[Path]:
    """Return the files of one kernel's tables, or of all kernels', earlier folders first.

    A folder that cannot be listed is an error, since it may hide a table. Path.glob would pass over it.
    """
    models = [
        path
        for folder in folders
        for path in _listing(folder)
        if not path.name.startswith(".") and path.name != "lost+found" and _is_folder(path)
    ]
    files = [path for model in models for path in _listing(model)]
    for path in files:
        name = path.name.removesuffix(SELECTORS_SUFFIX)
        if name != path.name and kernel in (None, name) and not path.with_name(f"{name}.yaml").exists():
            raise InputError(f"{path}: its table, {name}.yaml, is missing; restore that, or delete this file")
    return [path for path in files if path.suffix == ".yaml" and kernel in (None, path.stem)]


def find_tables(manifest: Manifest, folders: Sequence[Path], of_plain: Iterable[Table] | None = None) -> list[Table]:
    """Return the kernel's tables for every GPU model, earlier folders first.

    A specialised kernel also gets what `inherited` takes from the plain kernel's tables. Those are read here unless
    they are given.
    """
    tables = [load_table(manifest, path) for path in table_files(folders_of(manifest, folders), manifest.name)]
    if manifest.specializes and of_plain is None:
        of_plain = find_tables(load_manifest(manifest.folder), folders)
    return tables + inherited(manifest, of_plain or ())


def is_shipped(table: Table) -> bool:
    return Path(table.file).is_relative_to(SHIPPED)


def folders_of(manifest: Manifest, folders: Iterable[Path]) -> list[Path]:
    """Return the folders that apply to a kernel. The shipped tables do not, for a user's kernel of the same name."""
    return [folder for folder in folders if folder != SHIPPED or manifest.folder.parent.parent == PROFILES.parent]


def inherited(special: Manifest, of_plain: Iterable[Table]) -> list[Table]:
    """Return tables with no entries, which give a specialised kernel the plain one's marks and rejections."""
    tables = []
    for table in of_plain:
        rejected = []
        for each in table.rejected:
            if config := config_for(special, each.candidate):
                shared = {name: value for name, value in each.problem.items() if name in special.problem}
                problem = read_problem(special, DocValue(shared, table.file))
                rejected.append(replace(each, problem=problem, candidate=config))
        is_invariant = table.batch_invariant and bool(special.batch_sizes)
        if rejected or is_invariant:
            tables.append(
                Table(special.name, table.gpu, (), table.file, special.specializes, is_invariant, (*rejected,))
            )
    return tables


def find_gpu(name: str, target: Target | None, folders: Iterable[Path]) -> GpuModel:
    """Return a GPU model by name: from a table's header, a target's own card, or the SM count that ends the name."""
    name = name.lower()
    known = {each.card.name: each.card for each in all_targets().values()}
    if path := next((path for path in table_files(folders) if path.parent.name == name), None):
        known[name] = read_header(DocValue.read(path))[0]
    if name in known:
        if target and target.name not in known[name].targets and known[name].target != target.also_runs:
            raise InputError(f"{name} is {known[name].target}, not {target.name}")
        return known[name]
    count = _GPU_NAME.fullmatch(name)
    if not count or not target:
        raise InputError(f"{unknown('GPU', name, known)} (a new one is named like MODEL-132sm, and needs --target)")
    sms = int(count[1])
    clusters = tuple(sms // size for size in range(1, len(target.card.clusters) + 1))
    return GpuModel(name, target.name, sms, target.card.max_shared, clusters)


def _is_folder(path: Path) -> bool:
    """Return whether the path is a folder. A link to nothing is an error, as it may have led to tables."""
    try:
        if path.is_symlink():
            path.stat()
        return path.is_dir()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}, so the tables there cannot be read") from None


def _listing(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir()) if _is_folder(folder) else []
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}, so the tables there cannot be read") from None
