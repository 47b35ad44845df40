"""Where tables lie, and which of them are read."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from kernelctl.errors import InputError, unknown
from kernelctl.files import PROFILES, folders_in
from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.tables.table import Table, load_table, read_header
from kernelctl.spec.target import GpuModel, Target, all_targets

SHIPPED = PROFILES / "tables"


def table_folders(named: Sequence[str | Path] = ()) -> list[Path]:
    """The folders that are named; otherwise KERNELCTL_TABLES, then the shipped tables."""
    folders = [Path(folder).expanduser() for folder in named]
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"{folder}: no such folder of tables")
    return folders or [*folders_in("KERNELCTL_TABLES"), SHIPPED]


def table_path(folder: Path, gpu: str, kernel: str) -> Path:
    return folder / gpu / f"{kernel}.yaml"


def find_tables(manifest: Manifest, folders: Iterable[Path]) -> list[Table]:
    """The kernel's tables for every GPU model, earlier folders first."""
    # The shipped tables belong to the shipped kernels, not to a user's kernel that has the same name.
    own = [folder for folder in folders if folder != SHIPPED or manifest.folder.parent.parent == PROFILES.parent]
    return [load_table(manifest, path) for folder in own for path in sorted(folder.glob(f"*/{manifest.name}.yaml"))]


def find_gpu(name: str, target: Target | None, folders: Iterable[Path]) -> GpuModel:
    """A GPU model by name: from a table's header, a target's own card, or else the SM count that ends the name."""
    name = name.lower()
    known = {each.card.name: each.card for each in all_targets().values()}
    for path in reversed([path for folder in folders for path in sorted(folder.glob("*/*.yaml"))]):
        if path.parent.name == name:
            known[name] = read_header(DocValue.read(path))[0]
    if name in known:
        if target and known[name].target != target.name:
            raise InputError(f"{name} is {known[name].target}, not {target.name}")
        return known[name]
    count = re.fullmatch(r"[a-z0-9-]+-([1-9][0-9]{0,3})sm", name)
    if not count or not target:
        raise InputError(f"{unknown('GPU', name, known)} (a new one is named like MODEL-132sm, and needs --target)")
    sms = int(count[1])
    return GpuModel(
        name, target.name, sms, target.card.max_shared, tuple(sms // (i + 1) for i in range(len(target.card.clusters)))
    )
