"""Timing what an application would run, the default config and the peers, interleaved."""

from dataclasses import replace
from typing import Any

from kernelctl.measure.local_runner import LocalRunner
from kernelctl.measure.results import Fault, Result, Timing
from kernelctl.measure.worker.gpu_worker import CompiledConfig, ConfigOrPeer
from kernelctl.measure.worker.rotating_buffers import ProblemTooLarge
from kernelctl.measure.worker.timer import BENCHMARK
from kernelctl.runtime.kernel_store import JitStore, KernelStore
from kernelctl.spec.manifest.model import Problem
from kernelctl.spec.problem import Case

ROUNDS = 2
MAX_DRIFT, UNSTEADY_ROUNDS = 0.04, 6  # the power limit moves a time by a tenth, at a moment that differs between turns


def compare(runner: LocalRunner, store: KernelStore, problem: Problem, sms: int | None, peers: bool) -> dict[str, Any]:
    """One row. Its `us` is None, and `error` says why, if the kernel could not be timed."""
    manifest, gpu = store.manifest, runner.card.gpu
    case = Case.nominal(manifest, problem, gpu.capped(sms))
    case.check_contract()
    flops, nbytes = case.work()
    row: dict[str, Any] = {"kernel": manifest.name, "problem": dict(problem), "flops": flops, "bytes": nbytes}
    row |= {"variant": None, "config": None, "us": None, "noise": None, "default_us": None, "peers": {}}
    if case.is_empty:
        return row | {"skipped": "its outputs are empty"}

    choice, cubins = store.choose(case, gpu, sms)
    default, default_cubins = JitStore(manifest, []).choose(case, gpu, sms)
    tuned = CompiledConfig(choice.plan, cubins)
    configs_or_peers: dict[str, ConfigOrPeer] = {"us": tuned}
    if default.candidate != choice.candidate:
        configs_or_peers["default_us"] = CompiledConfig(default.plan, default_cubins)
    if any(step.pdl for step in choice.plan.steps):
        configs_or_peers["no_pdl_us"] = replace(tuned, pdl=False)
    hooks = manifest.peers if peers else {}
    configs_or_peers |= {f"peer {name}": hook for name, hook in hooks.items()}
    row |= {**choice.candidate.to_json(), "source": choice.source}
    try:
        results = _time(runner, case, configs_or_peers)
    except ProblemTooLarge as error:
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


def _time(runner: LocalRunner, case: Case, configs_or_peers: dict[str, ConfigOrPeer]) -> dict[str, Result]:
    """If the time of any that counts for the score is unsteady, all of those are timed afresh, for longer.

    The first rounds are then thrown away, since whoever goes first on an idle card meets the power limit late.
    """
    results = runner.heat(case, configs_or_peers, ROUNDS, BENCHMARK)
    scored = {key: result for key, result in results.items() if isinstance(result, Timing) and key != "default_us"}
    if any(timing.drift > MAX_DRIFT and not timing.disturbed for timing in scored.values()):
        results |= runner.heat(case, {key: configs_or_peers[key] for key in scored}, UNSTEADY_ROUNDS, BENCHMARK)
    return results


def _us(result: Result) -> float | None:
    return round(result.us, 3) if isinstance(result, Timing) else None
