"""This module reads and writes the record of the configs that `tune` has verified, which lies beside their table.

An entry's hashes describe one problem. This record covers what decides a config's results at all the others.
"""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kernelctl.errors import InputError
from kernelctl.files import write_atomically
from kernelctl.spec.document import DocValue
from kernelctl.spec.entry import read_candidate
from kernelctl.spec.json_text import read_json
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem
from kernelctl.spec.tables.table import Table

FORMAT = 1
SUFFIX = ".verified.json"

ConfigKey = tuple[Candidate, tuple[int | str, ...]]  # with its compile-time choices


@dataclass(frozen=True)
class VerifiedConfig:
    """A `VerifiedConfig` says what a config was like when it passed at the sizes that it may serve."""

    candidate: Candidate
    choices: Problem
    build: str  # a hash of all its cubins, and of the expressions of its tensors and launches
    rules: frozenset[str]  # a hash of each `require` that kept sizes from it
    is_fallback: bool  # it also passed far from the tuned sizes

    @property
    def key(self) -> ConfigKey:
        return self.candidate, tuple(self.choices.values())

    def difference(self, now: "VerifiedConfig") -> str | None:
        """Return why this record does not vouch for the config as it is now, or None if it does."""
        if now.is_fallback > self.is_fallback:
            return "has not been verified as a fallback"
        if now.build != self.build:
            return "has other cubins or launch expressions than when it was verified"
        if not self.rules <= now.rules:
            return "was verified under a `require` that has since been changed or removed"
        return None

    def to_json(self) -> dict[str, Any]:
        row = {**self.candidate.to_json(), "choices": dict(self.choices), "fallback": self.is_fallback}
        return row | {"build": self.build, "rules": sorted(self.rules)}


def verified_path(table: Path) -> Path:
    return table.with_name(table.stem + SUFFIX)


def config_key(manifest: Manifest, candidate: Candidate, problem: Problem) -> ConfigKey:
    return candidate, manifest.choices_key(problem)


def read_verified(manifest: Manifest, table: Path) -> dict[ConfigKey, VerifiedConfig]:
    """Return the records beside a table, of the configs that the manifest still has. There may be no such file."""
    if not os.path.lexists(path := verified_path(table)):
        return {}
    try:
        document = read_json(path)
    except InputError as error:  # as after a conflict in a merge
        raise InputError(f"{error}; delete the file, and `kernelctl tune --stale` writes it again") from None
    document.check_format(FORMAT)
    records = (_read_record(manifest, row) for row in document.fields(["format", "configs"])["configs"].elements())
    return {record.key: record for record in records if record}


def merge_verified(manifest: Manifest, table: Table, new: Iterable[VerifiedConfig]) -> bool:
    """Add records beside a table, and drop those of winners that it no longer has. Return whether any changed.

    The caller holds the lock on the table's folder.
    """
    path = Path(table.file)
    old = read_verified(manifest, path)
    records = dict(old)
    for record in new:
        as_fallback = replace(record, is_fallback=True)
        earlier = records.get(record.key)
        records[record.key] = earlier if earlier == as_fallback else record
    winners = {config_key(manifest, entry.candidate, entry.problem) for entry in table.all_entries}
    kept = {key: record for key, record in records.items() if record.is_fallback or key in winners}
    if kept != old:
        rows = ",\n".join(sorted(json.dumps(record.to_json()) for record in kept.values()))
        write_atomically(verified_path(path), f'{{"format": {FORMAT}, "configs": [\n{rows}\n]}}\n'.encode())
    return kept != old


def _read_record(manifest: Manifest, row: DocValue) -> VerifiedConfig | None:
    fields = row.fields(["variant", "config", "choices", "fallback", "build", "rules"])
    rules = frozenset(each.text() for each in fields["rules"].elements())
    evidence = fields["build"].text(), rules, fields["fallback"].flag()
    try:
        given = fields["choices"].fields(optional=manifest.choices)
        options = {name: manifest.problem[name].choices for name in manifest.choices}
        choices = {name: given[name].choice(own) if name in given else own[0] for name, own in options.items()}
        return VerifiedConfig(read_candidate(manifest, fields["variant"], fields["config"]), choices, *evidence)
    except InputError:
        return None
