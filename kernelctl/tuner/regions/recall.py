"""This module finds what the journal already has of a region, so that a fit goes on from where the last one ended."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from kernelctl.errors import InputError
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.problem import Case
from kernelctl.spec.size_range import SizeRegion
from kernelctl.tuner.journal_file import JournalRow
from kernelctl.tuner.ranges.size_grid import is_work
from kernelctl.tuner.verify.legal_cases import with_size


def journaled_problems(
    rows: Iterable[JournalRow], last: Case, region: SizeRegion, configs: Iterable[Candidate]
) -> Iterator[tuple[Case, list[Candidate]]]:
    """Yield each problem of the region that the rows have, with those of the configs that they have there."""
    known = {(config.variant.name, *sorted(config.config.items())): config for config in configs}
    found: dict[tuple[tuple[str, int | str], ...], dict[Candidate, None]] = defaultdict(dict)
    for row in rows:
        if config := known.get((row.variant, *sorted(row.config.items()))):
            found[tuple(row.problem.items())][config] = None
    for items, own in found.items():
        problem, case = dict(items), last
        with suppress(InputError):
            for each in region:
                size = problem.get(each.axis)
                case = with_size(
                    case, each.axis, size if isinstance(size, int) and each.first <= size <= each.last else each.last
                )
            if case.problem == problem and is_work(case):
                yield case, list(own)
