"""Timing what an application would run, the default config and the peers, interleaved."""

from dataclasses import replace
from typing import Any

from kernelctl.measure.results import Fault, Result, Timing
from kernelctl.measure.rig import Rig
from kernelctl.measure.ring import TooLarge
from kernelctl.measure.session import Build, Contestant
from kernelctl.measure.timing import BENCHMARK
from kernelctl.runtime.catalog import Catalog, SourceCatalog
from kernelctl.spec.manifest import Problem
from kernelctl.spec.problem import Case

ROUNDS = 2
MAX_DRIFT, UNSTEADY_ROUNDS = 0.04, 6  # the power limit moves a time by a tenth, at a moment that differs between turns


def compare(rig: Rig, catalog: Catalog, problem: Problem, sms: int | None, peers: bool) -> dict[str, Any]:
    """One row. Its `us` is None, and `error` says why, if the kernel could not be timed."""
    manifest, gpu = catalog.manifest, rig.card.gpu
    case = Case.nominal(manifest, problem, gpu.capped(sms))
    case.check_contract()
    flops, nbytes = case.work()
    row: dict[str, Any] = {"kernel": manifest.name, "problem": dict(problem), "flops": flops, "bytes": nbytes}
    row |= {"variant": None, "config": None, "us": None, "noise": None, "default_us": None, "peers": {}}
    if case.is_empty:
        return row | {"skipped": "its outputs are empty"}

    choice, cubins = catalog.choose(case, gpu, sms)
    default, default_cubins = SourceCatalog(manifest, []).choose(case, gpu, sms)
    tuned = Build(choice.plan, cubins)
    contestants: dict[str, Contestant] = {"us": tuned}
    if default.candidate != choice.candidate:
        contestants["default_us"] = Build(default.plan, default_cubins)
    if any(step.pdl for step in choice.plan.steps):
        contestants["no_pdl_us"] = replace(tuned, pdl=False)
    hooks = manifest.peers if peers else {}
    contestants |= {f"peer {name}": hook for name, hook in hooks.items()}
    row |= {**choice.candidate.to_json(), "source": choice.source}
    try:
        results = _time(rig, case, contestants)
    except TooLarge as error:
        return row | {"skipped": f"too large for the card: {error}"}

    results.setdefault("default_us", results["us"])
    row |= {key: _us(results[key]) for key in ("us", "default_us", "no_pdl_us") if key in results}
    own = results["us"]
    if isinstance(own, Timing):
        row |= {"noise": round(own.noise, 4), "turns": own.turns}
    else:
        row["error"] = f"{own.cause}: {own.detail}"
    if troubles := [each.disturbed for each in results.values() if isinstance(each, Timing) and each.disturbed]:
        row["disturbed"] = troubles[0]
    of_peers = {name: results[f"peer {name}"] for name in hooks}
    row["peers"] = {name: _us(result) for name, result in of_peers.items() if isinstance(result, Timing)}
    row["peer_errors"] = {name: result.detail for name, result in of_peers.items() if isinstance(result, Fault)}
    return row


def _time(rig: Rig, case: Case, contestants: dict[str, Contestant]) -> dict[str, Result]:
    """If the time of any that counts for the score is unsteady, all of those are timed afresh, for longer.

    The first rounds are then thrown away, since whoever goes first on an idle card meets the power limit late.
    """
    results = rig.heat(case, contestants, ROUNDS, BENCHMARK)
    scored = {key: result for key, result in results.items() if isinstance(result, Timing) and key != "default_us"}
    if any(timing.drift > MAX_DRIFT and not timing.disturbed for timing in scored.values()):
        results |= rig.heat(case, {key: contestants[key] for key in scored}, UNSTEADY_ROUNDS, BENCHMARK)
    return results


def _us(result: Result) -> float | None:
    return round(result.us, 3) if isinstance(result, Timing) else None
