"""This module gives a search its first configs: the winners of nearby problems, on this GPU and on others."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from kernelctl.errors import InputError
from kernelctl.runtime.select.entry_group import distance
from kernelctl.spec.entry import Entry
from kernelctl.spec.manifest.model import Candidate, Manifest
from kernelctl.spec.problem import Case
from kernelctl.spec.space import Space
from kernelctl.spec.tables.folders import folders_of, table_files
from kernelctl.spec.tables.table import Table, load_table

FROM_THIS_GPU, FROM_OTHER_GPUS = 3, 2
MAX_ENTRIES_OF_A_CONFIG = 64  # the latest; so that a search's start does not take longer with each problem of a run


class WarmStart:
    """A `WarmStart` knows the entries of all the tables that a run can read, and those that the run has added."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = list({folder.resolve(): folder for folder in reversed(folders)}.values())[::-1]
        self._tables: dict[str, list[Table]] = {}
        self._entries: dict[Manifest, dict[tuple[object, ...], list[Entry]]] = {}  # by config, GPU model and choices

    def tables(self, manifest: Manifest) -> list[Table]:
        """Return the kernel's tables. One that cannot be read is left out; lookup and `build` refuse it."""
        if manifest.name not in self._tables:
            self._tables[manifest.name] = []
            for path in table_files(folders_of(manifest, self._folders), manifest.name):
                with suppress(InputError):
                    self._tables[manifest.name].append(load_table(manifest, path, keep_outdated=True))
        return self._tables[manifest.name]

    def add(self, manifest: Manifest, entry: Entry) -> None:
        if not entry.estimated and not entry.outdated:
            alike = self._of(manifest)[entry.candidate, entry.gpu.name, *manifest.choices_key(entry.problem)]
            alike[:] = [entry, *alike[: MAX_ENTRIES_OF_A_CONFIG - 1]]

    def near(self, case: Case, space: Space) -> list[Candidate]:
        """Return measured winners that belong to the space, first those for the same choices, and then by size."""
        manifest = case.manifest
        wanted = {name: int(case.problem[name]) for name in manifest.lookup_sizes}

        def remoteness(alike: list[Entry]) -> tuple[int, float]:
            unlike = sum(alike[0].problem[name] != case.problem[name] for name in manifest.choices)
            closest = [np.clip(size, *np.array([e.bounds(name) for e in alike]).T) for name, size in wanted.items()]
            return unlike, float(np.min(distance(wanted.values(), closest)))

        nearest = [alike[0] for alike in sorted(self._of(manifest).values(), key=remoteness)]

        def winners(is_here: bool) -> Iterator[Candidate]:
            configs = dict.fromkeys(e.candidate for e in nearest if (e.gpu.name == case.gpu.name) == is_here)
            return (candidate for candidate, _ in space.among(configs))

        return [*islice(winners(True), FROM_THIS_GPU), *islice(winners(False), FROM_OTHER_GPUS)]

    def _of(self, manifest: Manifest) -> dict[tuple[object, ...], list[Entry]]:
        if manifest not in self._entries:
            self._entries[manifest] = defaultdict(list)
            for entry in (entry for table in self.tables(manifest) for entry in table.all_entries):
                self.add(manifest, entry)
        return self._entries[manifest]
