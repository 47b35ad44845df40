"""This module works out which `require` would describe the sizes that a config can run."""

from collections.abc import Callable

from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.problem import Case
from kernelctl.spec.size_range import MAX_SIZE
from kernelctl.tuner.verify.checker import Checker
from kernelctl.tuner.verify.legal_cases import with_tied_sizes
from kernelctl.tuner.verify.ragged_sizes import free_sizes, multiples_of_interest, odd_multiples


def suggest_requirement(checker: Checker, config: Candidate, passed: Case, failed: list[Case]) -> str:
    """Return a condition that holds for the case that passed, and for none of those that failed.

    Each size is varied with those tied to it, first to find what it must be a multiple of, and then how far it may go.
    """
    conditions, sizes = [], free_sizes(passed.manifest)
    for axis in sizes:

        def passes(size: int, axis: str = axis) -> bool | None:
            """Return None for a size that the manifest already forbids."""
            case = with_tied_sizes(passed, config, axis, size, dict.fromkeys(sizes, (1, MAX_SIZE)))
            return checker.check([(case, config)]) == [None] if case else None

        good = int(passed.problem[axis])
        if bad := [size for size in {int(case.problem[axis]) for case in failed} if size != good and not passes(size)]:
            conditions += _conditions(axis, good, bad, passes, config)
    return " and ".join(conditions or [f"{name} == {passed.problem[name]}" for name in sizes])


def _conditions(
    axis: str, good: int, bad: list[int], passes: Callable[[int], bool | None], config: Candidate
) -> list[str]:
    if not (bad := [size for size in bad if passes(size) is False]):
        return []
    for step in multiples_of_interest(good):
        near = [size for size in odd_multiples(step, good - 1) if size > 0 and size != good]
        if any(map(passes, near or [2 * good])) or (step == good and passes(2 * good)):
            break
    else:
        return [f"{axis} == {good}"]
    # A param that has this value is named instead, if a grid relates it to the size.
    grids = [extent.node.variables for launch in config.variant.launches for extent in launch.grid]
    tiles = (name for name, value in config.config.items() if value == step and any({name, axis} <= v for v in grids))
    name = next(tiles, None)
    conditions = [f"{axis} % {name or step} == 0"] if any(size % step for size in bad) else []
    for relation, sign in (("<=", 1), (">=", -1)):
        # Count in steps, away from the good size.
        beyond = [-(-sign * (size - good) // step) for size in bad if sign * (size - good) > 0]
        counts = [count for count in beyond if passes(good + sign * count * step) is False]
        if counts:
            low, high = 0, min(counts)
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if passes(good + sign * middle * step) is False else (middle, high)
            conditions.append(f"{axis} {relation} {good + sign * low * step}")
    return conditions
