"""This module decides what the tables' rejections rule out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from kernelctl.spec.entry import Entry
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem, Variant
from kernelctl.spec.tables.rejection import Rejection
from kernelctl.spec.tables.table import Table

BuildKey = tuple[int | str, ...]  # a target and compile-time choices; with these fixed, a config has one set of cubins


def build_key(manifest: Manifest, problem: Problem, target: str) -> BuildKey:
    return (target, *manifest.choices_key(problem))


class Rejections:
    """`Rejections` holds all that one kernel's tables say has given a wrong result."""

    def __init__(self, manifest: Manifest, tables: Sequence[Table]) -> None:
        self._manifest = manifest
        self._of_config: dict[Candidate, list[tuple[BuildKey, Rejection]]] = defaultdict(list)
        self._measured: dict[BuildKey, dict[Candidate, None]] = defaultdict(dict)
        for table in tables:
            for each in table.rejected:
                self._of_config[each.candidate].append((build_key(manifest, each.problem, table.gpu.target), each))
        self._variants = {candidate.variant.name for candidate in self._of_config}
        for table in tables if self._variants else ():
            for entry in (entry for entry in table.all_entries if not entry.estimated):
                self._measured[build_key(manifest, entry.problem, table.gpu.target)][entry.candidate] = None
        self._failed_by_size = {each.candidate.variant.name for table in tables for each in _where_none_won(table)}

    def __bool__(self) -> bool:
        return bool(self._variants)

    def against(self, candidate: Candidate, problem: Problem, target: str) -> Rejection | None:
        """Return the rejection that keeps a config from the sizes where it was not verified, if there is one.

        A failure counts for other targets and compile-time choices too, unless the config has an entry for those.
        """
        if candidate not in self._of_config:
            return None
        key, found = build_key(self._manifest, problem, target), self._of_config[candidate]
        if own := next((rejection for its_key, rejection in found if its_key == key), None):
            return own
        return None if candidate in self._measured.get(key, ()) else found[0][1]

    def refuting(self, entry: Entry) -> Rejection | None:
        """Return the rejection that keeps an entry even from its own problem, if there is one."""
        if entry.estimated:
            return self.against(entry.candidate, entry.problem, entry.gpu.target)
        own = (rejection for key, rejection in self._of_config.get(entry.candidate, ()) if key[0] == entry.gpu.target)
        return next((rejection for rejection in own if rejection.refutes(self._manifest, entry)), None)

    def withholds(self, entry: Entry) -> bool:
        """Return whether lookup must pass over an entry.

        An estimate was never run, so a variant that failed where none of its configs is known to pass provides none.
        """
        is_suspect = entry.estimated and entry.candidate.variant.name in self._failed_by_size
        if is_suspect and entry.candidate not in self.measured(entry.problem, entry.gpu.target):
            return True
        return self.refuting(entry) is not None

    def has_any(self, variant: Variant) -> bool:
        """Return whether any config of the variant has failed. Its untested configs are then not trusted."""
        return variant.name in self._variants

    def measured(self, problem: Problem, target: str) -> list[Candidate]:
        """Return the configs that have measured entries for the problem's compile-time choices."""
        return list(self._measured.get(build_key(self._manifest, problem, target), ()))


def _where_none_won(table: Table) -> Iterator[Rejection]:
    """Yield the rejections at the problems that have no entry. The variant's other configs may be as wrong there."""
    won = {tuple(entry.problem.values()) for entry in table.entries if table.rejected and not entry.estimated}
    return (each for each in table.rejected if each.padding or tuple(each.problem.values()) not in won)
