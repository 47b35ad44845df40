"""This module times the config that an application would run, the default config and the peers, interleaved."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from kernelctl.measure.local_runner import LocalRunner
from kernelctl.measure.results import Fault, Result, Timing
from kernelctl.measure.worker.gpu_worker import CompiledConfig, ConfigOrPeer, PeerWithoutPdl
from kernelctl.measure.worker.rotating_buffers import ProblemTooLarge
from kernelctl.measure.worker.timer import BENCHMARK, BRIEF, IN_MODEL, SamplingPlan, floor_us
from kernelctl.runtime.kernel_store import JitStore, KernelStore
from kernelctl.spec.manifest.model import Hook, Problem
from kernelctl.spec.problem import Case

ROUNDS = 2
# The power limit slows a kernel by about a tenth, from a moment that differs between rounds. If a time drifts by more
# than MAX_DRIFT, it is measured again for UNSTEADY_ROUNDS.
MAX_DRIFT, UNSTEADY_ROUNDS = 0.04, 6
# Where a call takes longer than SHORT_US, a peer that takes DISTANT times as long as another is timed only briefly.
SHORT_US, DISTANT = 20, 1.25
NOT_MULTIPLIED = ("u8", "bool")  # packed weights and masks say nothing of the rate that the tensor cores run at


class _PeerMode(NamedTuple):
    name: str
    pdl: bool


Key = str | _PeerMode  # a config goes by the key of its time in the row


def compare(runner: LocalRunner, store: KernelStore, problem: Problem, sms: int | None, peers: bool) -> dict[str, Any]:
    """Return one problem's row of the results, with chained and in-model times.

    If the kernel could not be timed, the row's `us` is None, and its `error` or `skipped` says why.
    """
    manifest, gpu = store.manifest, runner.card.gpu
    case = Case.nominal(manifest, problem, gpu.capped(sms))
    case.check_contract()
    flops, nbytes = case.work()
    row: dict[str, Any] = {"kernel": manifest.name, "problem": dict(problem), "flops": flops, "bytes": nbytes}
    row["floor_us"] = round(floor_us(case, runner.card, NOT_MULTIPLIED), 3) or None
    row |= {"variant": None, "config": None, "us": None, "noise": None, "default_us": None, "peers": {}}
    row |= {"in_model_us": None, "in_model_noise": None, "peers_in_model": {}}
    if case.is_empty:
        return row | {"skipped": "its outputs are empty"}

    choice, cubins = store.choose(case, gpu, sms)
    untuned = JitStore(manifest, [])
    untuned.lookup.only_defaults()
    default, default_cubins = untuned.choose(case, gpu, sms)
    tuned = CompiledConfig(choice.plan, cubins)
    configs: dict[Key, ConfigOrPeer] = {"us": tuned}
    if default.candidate != choice.candidate:
        configs["default_us"] = CompiledConfig(default.plan, default_cubins)
    if any(step.pdl for step in choice.plan.steps):
        configs["no_pdl_us"] = replace(tuned, pdl=False)
    peer_modes = _peer_modes(runner, manifest.peers if peers else {})
    row |= {**choice.candidate.to_json(), "source": choice.source}
    try:
        distant = _distant(runner, case, configs | peer_modes) if (row["floor_us"] or 0) > SHORT_US else {}
        close = {key: each for key, each in (configs | peer_modes).items() if key not in distant}
        chained = distant | _time_interleaved(runner, case, close, BENCHMARK)
        passed = {key: hook for key, hook in peer_modes.items() if isinstance(chained[key], Timing)}
        in_model = {}
        if isinstance(own := chained["us"], Timing):
            close = {"us": tuned} | {key: hook for key, hook in passed.items() if key not in distant}
            if own.turns == UNSTEADY_ROUNDS:  # these would drift too
                in_model = runner.compare(case, close, UNSTEADY_ROUNDS, IN_MODEL)
            else:
                in_model = _time_interleaved(runner, case, close, IN_MODEL)
            if far := {key: hook for key, hook in passed.items() if key in distant}:
                in_model |= runner.compare(case, far, 1, BRIEF._replace(in_model=True))
    except ProblemTooLarge as error:
        return row | {"skipped": f"too large for the card: {error}"}

    # Whatever fails in either way of timing gets no time in the other.
    faults = {key: result for key, result in (chained | in_model).items() if isinstance(result, Fault)}
    chained, in_model = chained | faults, in_model | faults
    chained.setdefault("default_us", chained["us"])
    row |= {key: _us(chained[key]) for key in ("us", "default_us", "no_pdl_us") if key in chained}
    if isinstance(chosen := chained["us"], Fault):
        row["error"] = f"{chosen.cause}: {chosen.detail}"
    elif isinstance(spaced := in_model["us"], Timing):
        row |= {"noise": round(chosen.noise, 4), "turns": chosen.turns}
        row |= {"in_model_us": _us(spaced), "in_model_noise": round(spaced.noise, 4)}
    timings = [each for each in (*chained.values(), *in_model.values()) if isinstance(each, Timing)]
    if disturbances := [timing.disturbed for timing in timings if timing.disturbed]:
        row["disturbed"] = disturbances[0]
    row |= {"peers": _best_peer_times(chained), "peers_in_model": _best_peer_times(in_model)}
    row["peer_errors"] = {
        key.name: _why_left_out(fault)
        for key, fault in faults.items()
        if isinstance(key, _PeerMode) and key.name not in row["peers"]
    }
    return row


def _peer_modes(runner: LocalRunner, peers: Mapping[str, Hook]) -> dict[Key, ConfigOrPeer]:
    """Return each peer, and a second time without dependent launch if it has a switch for that."""
    modes: dict[Key, ConfigOrPeer] = {}
    for name, hook in peers.items():
        modes[_PeerMode(name, pdl=True)] = hook
        if runner.takes_pdl(hook):
            modes[_PeerMode(name, pdl=False)] = PeerWithoutPdl(hook.file, hook.function)
    return modes


def _distant(runner: LocalRunner, case: Case, configs_or_peers: Mapping[Key, ConfigOrPeer]) -> dict[Key, Result]:
    """Return brief timings of the peers that are far behind another, and of a default far behind the chosen config."""
    results = runner.compare(case, configs_or_peers, 1, BRIEF)
    times = {key: result.us for key, result in results.items() if isinstance(result, Timing)}
    best_peer = min((us for key, us in times.items() if isinstance(key, _PeerMode)), default=0)
    limits: dict[Key, float] = {key: best_peer for key in times if isinstance(key, _PeerMode)}
    limits["default_us"] = times.get("us", math.inf)
    failed = {key: each for key, each in results.items() if isinstance(key, _PeerMode) and key not in times}
    return failed | {key: results[key] for key, limit in limits.items() if times.get(key, 0) > DISTANT * limit}


def _time_interleaved(
    runner: LocalRunner, case: Case, configs_or_peers: Mapping[Key, ConfigOrPeer], sampling: SamplingPlan
) -> dict[Key, Result]:
    """Return the result of each config and peer.

    If the chosen config's time or a peer's drifts, all but the default config are timed again, for more rounds. The
    first rounds are then discarded, because whatever runs first on an idle GPU meets the power limit late.
    """
    results = runner.compare(case, configs_or_peers, ROUNDS, sampling)
    scored = {key: result for key, result in results.items() if isinstance(result, Timing) and key != "default_us"}
    if any(timing.drift > MAX_DRIFT and not timing.disturbed for timing in scored.values()):
        results |= runner.compare(case, {key: configs_or_peers[key] for key in scored}, UNSTEADY_ROUNDS, sampling)
    return results


def _best_peer_times(results: Mapping[Key, Result]) -> dict[str, float]:
    """Return each peer's better time, of those in which its output was right."""
    times: dict[str, float] = {}
    for key, result in results.items():
        if isinstance(key, _PeerMode) and (us := _us(result)):
            times[key.name] = min(us, times.get(key.name, us))
    return times


def _why_left_out(fault: Fault) -> str:
    missing = re.search(r"ModuleNotFoundError: No module named '(.+?)'", fault.detail)
    return f"absent: {missing[1]} is not installed" if missing else fault.detail


def _us(result: Result) -> float | None:
    return round(result.us, 3) if isinstance(result, Timing) else None
