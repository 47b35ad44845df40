"""This module times the config that an application would run, the default config and the peers, interleaved."""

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
# The power limit slows a kernel by about a tenth, from a moment that differs between rounds. If a time drifts by more
# than MAX_DRIFT, it is measured again for UNSTEADY_ROUNDS.
MAX_DRIFT, UNSTEADY_ROUNDS = 0.04, 6


def compare(runner: LocalRunner, store: KernelStore, problem: Problem, sms: int | None, peers: bool) -> dict[str, Any]:
    """Return one problem's row of the results.

    If the kernel could not be timed, the row's `us` is None, and its `error` or `skipped` says why.
    """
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
        results = _time_interleaved(runner, case, configs_or_peers)
    except ProblemTooLarge as error:
        return row | {"skipped": f"too large for the card: {error}"}

    results.setdefault("default_us", results["us"])
    row |= {key: _us(results[key]) for key in ("us", "default_us", "no_pdl_us") if key in results}
    chosen = results["us"]
    if isinstance(chosen, Timing):
        row |= {"noise": round(chosen.noise, 4), "turns": chosen.turns}
    else:
        row["error"] = f"{chosen.cause}: {chosen.detail}"
    if disturbances := [each.disturbed for each in results.values() if isinstance(each, Timing) and each.disturbed]:
        row["disturbed"] = disturbances[0]
    peer_results = {name: results[f"peer {name}"] for name in hooks}
    row["peers"] = {name: _us(result) for name, result in peer_results.items() if isinstance(result, Timing)}
    row["peer_errors"] = {name: result.detail for name, result in peer_results.items() if isinstance(result, Fault)}
    return row


def _time_interleaved(runner: LocalRunner, case: Case, configs_or_peers: dict[str, ConfigOrPeer]) -> dict[str, Result]:
    """Return the result of each config and peer.

    If the chosen config's time or a peer's drifts, all but the default config are timed again, for more rounds. The
    first rounds are then discarded, because whatever runs first on an idle GPU meets the power limit late.
    """
    results = runner.compare(case, configs_or_peers, ROUNDS, BENCHMARK)
    scored = {key: result for key, result in results.items() if isinstance(result, Timing) and key != "default_us"}
    if any(timing.drift > MAX_DRIFT and not timing.disturbed for timing in scored.values()):
        results |= runner.compare(case, {key: configs_or_peers[key] for key in scored}, UNSTEADY_ROUNDS, BENCHMARK)
    return results


def _us(result: Result) -> float | None:
    return round(result.us, 3) if isinstance(result, Timing) else None
