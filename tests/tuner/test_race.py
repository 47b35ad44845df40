"""These tests cover the choice of a winner among configs that have been screened."""

from types import SimpleNamespace

import pytest
from support import TRANSPOSE, entry

from kernelctl.measure.results import Fault, Timing
from kernelctl.measure.worker.timer import FINAL, SEMIFINAL
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.tuner.evaluators.measuring import MeasuringEvaluator
from kernelctl.tuner.evaluators.race import choose

KERNEL = load_manifest(TRANSPOSE)
A, B, C = (entry(KERNEL, {"m": 1, "n": 1}, ROWS=rows).candidate for rows in (2, 4, 8))


def screened(configs, runner):
    """Return an evaluator in which all the configs have taken the same time so far."""
    no_journal = SimpleNamespace(read=lambda *_: None, write=lambda *_: None)
    evaluator = MeasuringEvaluator(None, None, {}, runner, no_journal)
    evaluator.compiled, evaluator.results = dict.fromkeys(configs), dict.fromkeys(configs, steady(100))
    return evaluator


def steady(us, spread=0.0):
    return Timing(tuple(us * (1 + spread * step) for step in (-1, 0, 1) * 9))


def test_the_incumbent_and_then_the_default_stay_unless_beaten_beyond_noise():
    assert choose({A: steady(100), B: steady(100.4), C: steady(100.4)}, [C, B]) == C
    assert choose({A: steady(100), B: steady(100.4), C: steady(102)}, [C, B]) == B
    assert choose({A: steady(100), B: steady(102)}, [B]) == A
    assert choose({A: steady(100, 0.02), B: steady(102, 0.02)}, [B]) == B
    assert choose({A: steady(100, 0.5), B: steady(104, 0.5)}, [B]) == A


def test_a_near_tie_goes_to_the_first_in_the_manifest():
    assert choose({A: steady(100.3), B: steady(100)}, []) == A
    assert choose({A: steady(101), B: steady(100)}, []) == B


@pytest.mark.parametrize("stage", [SEMIFINAL, FINAL])
def test_a_default_that_is_wrong_only_once_cannot_win(stage):
    field = [entry(KERNEL, {"m": 1, "n": 1}, ROWS=rows, PAD=pad).candidate for rows in (2, 4, 8) for pad in (0, 1)]
    default, failures = field[0], [Fault("wrong_value", "a race")]

    def compare(case, builds, rounds, sampling):
        flaky = {default: failures.pop()} if sampling is stage and failures else {}
        return dict.fromkeys(builds, steady(100)) | flaky

    runner = SimpleNamespace(compare=compare)
    assert screened(field, runner).winner(default, None, field) in field[1:]


def test_turns_that_disagree_widen_the_margin_however_steady_each_is():
    def turns(*levels):
        return Timing(tuple(level for level in levels for _ in range(9)), turns=len(levels))

    assert choose({A: turns(100, 100, 100), B: turns(102, 102, 102)}, [B], B) == A
    assert choose({A: turns(100, 100, 104), B: turns(102, 102, 102)}, [B], B) == B


@pytest.mark.parametrize(("final", "rematch", "winner"), [(99, None, B), (97, 99.5, B), (97, 97, A)])
def test_an_incumbent_goes_only_when_it_is_clearly_beaten_twice(final, rematch, winner):
    times = [final, rematch]
    runner = SimpleNamespace(compare=lambda *_: {A: steady(times.pop(0)), B: steady(100)})
    assert screened((A, B), runner).winner(None, B, [A, B]) == winner
