"""This module reads a table, which holds the winners of one kernel on one GPU model."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kernelctl.errors import InputError
from kernelctl.spec.document import DocMapping, DocValue
from kernelctl.spec.entry import Entry, EntryKey, read_entry
from kernelctl.spec.fitted.model import FittedModel
from kernelctl.spec.fitted.storage import model_to_json, read_document, read_model, selectors_path
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.tables.rejection import Rejection, read_rejection
from kernelctl.spec.target import GpuModel, all_targets

FORMAT = 3


@dataclass(frozen=True)
class Table:
    """A `Table` is the contents of one file of entries."""

    kernel: str
    gpu: GpuModel
    entries: tuple[Entry, ...]
    file: str
    specializes: tuple[str, str] | None = None
    batch_invariant: bool = False
    rejected: tuple[Rejection, ...] = ()
    models: tuple[FittedModel, ...] = ()  # the fitted selectors, which have a file of their own beside the table's

    @property
    def all_entries(self) -> list[Entry]:
        """Return the entries, and then those that stand for the fitted selectors' configs."""
        return [*self.entries, *(entry for model in self.models for entry in model.entries)]

    @property
    def format(self) -> int:
        """Return the oldest format that can hold the table, so that as many releases as possible can read it."""
        if self.rejected or any(entry.symbols for entry in self.entries):
            return 3
        return 2 if self.batch_invariant or any(entry.size_range for entry in self.entries) else 1

    def header(self) -> dict[str, Any]:
        header: dict[str, Any] = {"format": self.format, "kernel": self.kernel}
        header |= {"gpu": self.gpu.name, "target": self.gpu.target}
        if self.specializes:
            header["specializes"] = dict(zip(("kernel", "text"), self.specializes, strict=True))
        if self.batch_invariant:
            header["batch_invariant"] = True
        return header | {"device": self.gpu.to_json()}

    def to_json(self) -> dict[str, Any]:
        """Return the table as a bundle stores it, with its selectors."""
        rejected = {"rejected": [rejection.to_json() for rejection in self.rejected]} if self.rejected else {}
        models = {"selectors": [model_to_json(model, self.gpu) for model in self.models]} if self.models else {}
        return {**self.header(), "entries": [entry.to_json(self.gpu) for entry in self.entries], **rejected, **models}


def load_table(manifest: Manifest, path: Path, keep_outdated: bool = False) -> Table:
    """Return the table in a file.

    An entry whose config the manifest does not have is an error, unless `keep_outdated` is set. The tuner sets it,
    since it can replace such an entry.
    """
    table = read_table(manifest, DocValue.read(path), keep_outdated)
    if table.gpu.name != path.parent.name:
        raise InputError(f"{path}: this table is for {table.gpu.name} ({table.gpu.target}), not {path.parent.name}")
    if os.path.lexists(selectors_path(path)):
        rows = read_document(selectors_path(path), (table.kernel, table.gpu.name))
        return replace(table, models=_read_models(manifest, table.gpu, rows, keep_outdated))
    return table


def read_header(document: DocValue) -> tuple[GpuModel, DocMapping]:
    """Return a table's GPU model and all its keys, with the entries still unread."""
    document.check_format(FORMAT)
    optional = ["entries", "rejected", "selectors", "specializes", "batch_invariant"]
    fields = document.fields(["format", "kernel", "gpu", "target", "device"], optional)
    name, target = fields["gpu"].text().lower(), fields["target"].choice(all_targets(), "target")
    return GpuModel.from_item(name, target, fields["device"]), fields


def read_table(manifest: Manifest, document: DocValue, keep_outdated: bool = False) -> Table:
    """Return the table in a document, which comes from a file of its own or from a bundle."""
    gpu, fields = read_header(document)
    if (kernel := fields["kernel"].text()).casefold() != manifest.name.casefold():
        raise document.error(f"this table is for the kernel {kernel}, not {manifest.name}")
    is_invariant = "batch_invariant" in fields and fields["batch_invariant"].flag()
    if is_invariant and not manifest.batch_sizes:
        raise fields["batch_invariant"].error(f"the manifest of {manifest.name} has no `batch_sizes`")
    entries: dict[EntryKey, Entry] = {}
    for row in fields["entries"].elements():
        entry = read_entry(manifest, gpu, row)
        if entry.outdated and not keep_outdated:
            raise InputError(entry.outdated)
        if entries.setdefault(entry.key, entry) is not entry:
            raise row.error(f"a second entry for {entry}")
    rejected = tuple(filter(None, (read_rejection(manifest, row) for row in fields["rejected"].elements())))
    table = Table(manifest.name, gpu, tuple(entries.values()), document.file, manifest.specializes, is_invariant)
    return replace(table, rejected=rejected, models=_read_models(manifest, gpu, fields["selectors"], keep_outdated))


def _read_models(manifest: Manifest, gpu: GpuModel, rows: DocValue, keep_outdated: bool) -> tuple[FittedModel, ...]:
    models = tuple(read_model(manifest, gpu, row) for row in rows.elements())
    if not keep_outdated and (outdated := next((model.outdated for model in models if model.outdated), None)):
        raise InputError(outdated)
    return models
