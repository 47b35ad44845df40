"""This module checks that configs which are marked as adding alike really give a row the same bits."""

from collections.abc import Iterable
from typing import Any

from kernelctl.errors import KernelctlError
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.problem import Case
from kernelctl.spec.size_range import MAX_SIZE
from kernelctl.tuner.verify.checker import Checker, Trial, case_key
from kernelctl.tuner.verify.legal_cases import Box, can_run
from kernelctl.tuner.verify.ragged_sizes import FALLBACK_REACH, ragged

BASE_BATCH = 19  # enough rows for a change of order to show, and fewer than most tiles have


class RowBits:
    """`RowBits` compares each config with the first that had its order of summation, at a small batch."""

    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._bases: dict[tuple[Any, ...], list[Candidate]] = {}  # by compile-time choices and order
        self._done: set[tuple[Any, ...]] = set()

    def check(self, case: Case, configs: Iterable[Candidate], box: Box) -> None:
        """Compare the configs at the case's batch, at the least and past the largest. Raise if any bits differ."""
        batch_sizes = case.manifest.batch_sizes
        anywhere = dict.fromkeys(batch_sizes, (1, MAX_SIZE))
        for config in (config for config in configs if can_run(case, config)):
            bases = self._bases.setdefault((*case.manifest.choices_key(case.problem), config.order), [])
            bases += [config] * (config not in bases)
            base_config = next(each for each in bases if can_run(case, each))
            base = ragged(case, base_config, dict.fromkeys(batch_sizes, BASE_BATCH), anywhere)
            largest = {name: max(box[name][1], BASE_BATCH) * FALLBACK_REACH for name in batch_sizes if name in box}
            ends = (ragged(case, config, sizes, anywhere) for sizes in (dict.fromkeys(batch_sizes, 1), largest))
            for other in (case, *ends):
                magnitudes = [int(other.problem[name]).bit_length() for name in batch_sizes]
                if (key := (config, *case_key(base), *magnitudes)) not in self._done:
                    self._done.add(key)
                    self._compare((other, config), (base, base_config))

    def _compare(self, one: Trial, other: Trial) -> None:
        batch_sizes = one[0].manifest.batch_sizes
        for larger, smaller in ((one, other), (other, one)):
            if all(int(larger[0].problem[name]) >= int(smaller[0].problem[name]) for name in batch_sizes):
                if fault := self._checker.compare_rows(larger, smaller):
                    raise KernelctlError(
                        f"--batch-invariant: {larger[0]}: {larger[1]} and {smaller[1]} are marked as adding alike, but "
                        f"{fault.detail}; correct `summation` in the manifest. No entry is written"
                    )
                return
