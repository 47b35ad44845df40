"""Where a search starts: the winners of neighbouring problems, on this GPU and on others."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kernelctl.errors import InputError
from kernelctl.runtime.select.lookup import distance
from kernelctl.spec.manifest.model import Candidate, Manifest
from kernelctl.spec.problem import Case
from kernelctl.spec.space import Space
from kernelctl.spec.tables.table import Entry, load_table

FROM_THIS_GPU, FROM_OTHER_GPUS = 3, 2


class WarmStart:
    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = list(dict.fromkeys(folders))
        self._entries: dict[Manifest, list[Entry]] = {}

    def add(self, manifest: Manifest, entry: Entry) -> None:
        self._of(manifest).insert(0, entry)

    def near(self, case: Case, space: Space) -> list[Candidate]:
        """Measured winners that belong to the space. Those for the same compile-time choices go first, then by size."""
        manifest = case.manifest
        wanted = {name: int(case.problem[name]) for name in manifest.selectors}

        def remoteness(entry: Entry) -> tuple[int, float]:
            unlike = sum(entry.problem[name] != case.problem[name] for name in manifest.choices)
            closest = [sorted((size, *entry.bounds(name)))[1] for name, size in wanted.items()]
            return unlike, float(distance(wanted.values(), closest))

        entries = sorted((e for e in self._of(manifest) if not e.estimated and not e.outdated), key=remoteness)
        found = []
        for is_here, count in ((True, FROM_THIS_GPU), (False, FROM_OTHER_GPUS)):
            winners = dict.fromkeys(e.candidate for e in entries if (e.gpu.name == case.gpu.name) == is_here)
            found += [candidate for candidate, _ in space.among(winners)][:count]
        return found

    def _of(self, manifest: Manifest) -> list[Entry]:
        if manifest not in self._entries:
            self._entries[manifest] = []
            for path in (path for folder in self._folders for path in sorted(folder.glob(f"*/{manifest.name}.yaml"))):
                with suppress(InputError):  # only a hint is lost; lookup and build are the ones to complain
                    self._entries[manifest] += load_table(manifest, path, keep_outdated=True).entries
        return self._entries[manifest]
