"""Tuning a range of sizes: time each config once, then go wherever the forecast leaves the winner in doubt."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from kernelctl.measure.ring import TooLarge
from kernelctl.spec.manifest import Candidate
from kernelctl.spec.plan import Illegal
from kernelctl.spec.span import resized
from kernelctl.spec.table import Entry
from kernelctl.spec.workload import Task
from kernelctl.tune.forecast import WORTH_A_LOOK, Forecast, Outlook, Piece
from kernelctl.tune.job import OUT_OF_TIME, Admits, Job, Sample, Workshop
from kernelctl.tune.outcome import Check, Outcome
from kernelctl.tune.range_roster import Roster
from kernelctl.tune.range_visits import FINALISTS, MAX_CHECKS, MIN_CHECKS, Visits
from kernelctl.tune.terrain import Mask, Terrain

RIVALS = 12  # configs that are timed at one visit
LANDMARKS = 4  # configs that have been timed before, beside which new ones are
LATE = "the time ran out"
VISITS_PER_DOUBLING = 16  # at most, to settle doubts
SURVEY_SHARE, DOUBT_SHARE, FINAL_SHARE = 0.6, 0.4, 0.7  # of a time budget: each of what is left by then


class RangeJob(Job):
    def __init__(self, shop: Workshop, task: Task, entries: Sequence[Entry]) -> None:
        super().__init__(shop, task)
        assert task.span
        self._span, self._terrain = task.span, Terrain(task.manifest, task.problem, task.span, self.case.gpu)
        self._old = _on_line(task, self.sms, entries)
        incumbents: dict[Candidate, Mask] = {}
        for entry in self._old:
            if entry.span and not entry.estimated:
                incumbents[entry.candidate] = self._terrain.within(entry.span) | incumbents.get(entry.candidate, False)
        self._roster, self._forecast = Roster(self._terrain, shop.settings.subset), Forecast(self._terrain, incumbents)
        self._visits = Visits(shop, task.span.axis, self._terrain, self._roster, self._forecast)
        self._decided: set[tuple[int, Candidate]] = set()  # each met its closest rivals at that point
        self._visits_left = math.ceil(VISITS_PER_DOUBLING * math.log2(2 * task.span.last / task.span.first))
        self._is_restrained = False
        self._roster.admit_all(is_sample=bool(shop.settings.budget))

    def size(self) -> int:
        budget, subset, terrain = self.shop.settings.budget, self.shop.settings.subset, self._terrain
        if not budget:
            return len(self._roster.tops(()))
        return sum(int(min(budget.count, subset.space(terrain.cases[point]).size)) for point in self._roster.rungs())

    def start_compiling(self) -> None:
        started = set()
        for config, top in self._roster.tops(()).items():
            variant = config.variant
            compiled = (variant, *(config.config[name] for name, p in variant.params.items() if p.scope != "runtime"))
            if compiled not in started and (plans := self._roster.plans(top, [config])):
                self.shop.pool.start(plans[config])
                started.add(compiled)

    def survey(self, problems_left: int) -> None:
        """Without a budget, large sizes come first. They take longest, and are settled while the rest compiles."""
        if budget := self.shop.settings.budget:
            ends, rungs = self._share_ends(SURVEY_SHARE, problems_left), self._roster.rungs()
            for index, point in enumerate(rungs):
                if budget.is_spent:
                    self._visits.give_up(max(self._visits.stops, default=-1) + 1, LATE)
                if point < self._roster.reach:
                    self._visits.search(point, time.monotonic() + (ends - time.monotonic()) / (len(rungs) - index))
            return
        while tops := self._roster.tops(self._forecast.tracks):
            if self._forecast.tracks:
                self._settle(start=max(tops.values()) + 1)
            point, configs = self._roster.debut(tops)
            self._visits.visit(point, [*self._rivals(self._outlook(), point)[:LANDMARKS], *configs])

    def tried(self) -> list[Candidate]:
        return self._outlook().configs

    def losses(self, groups: Sequence[Sequence[Candidate]]) -> list[float]:
        """If there is a choice, the groups' favourites first meet at each doubling."""
        roster, budget = self._roster, self.shop.settings.budget
        for point in self._terrain.ladder(1) if sum(map(bool, groups)) > 1 else ():
            if point < roster.reach and not (budget and budget.is_spent):
                parts = ({c: roster.allowed[c] for c in group if c in roster.allowed} for group in groups)
                outlooks = (self._forecast.outlook(part, slice(point, point + 1)) for part in parts)
                self._visits.visit(point, [config for each in outlooks for config in each.rivals(point)[:FINALISTS]])
        outlook = self._outlook()
        return [outlook.loss_with(group) for group in groups]

    def hold(self, admits: Admits) -> None:
        self._is_restrained = True
        self._roster.hold(admits)
        for stop in self._visits.stops.values():
            stop.hold(admits)

    def samples(self) -> list[Sample]:
        """Each piece where it was decided, and the range's two ends."""
        pieces = self._settle()
        shares = {self._evidence(piece): self._forecast.weights[piece.first : piece.last + 1].sum() for piece in pieces}
        samples = []
        for piece in pieces:
            ends = {piece.first, piece.last} & {0, self._roster.reach - 1}
            for point in sorted({self._evidence(piece), *ends}):
                self._visits.visit(point, [piece.config])
                contest, share = self._visits.stop(point).contest, shares.get(point, self._forecast.weights[point])
                if contest and piece.config in contest.ranking():
                    weight = self.task.weight * share / sum(shares.values())
                    samples.append(Sample(contest, piece.config, weight))
        return samples

    def keep(self, kept: Sequence[Candidate], chosen: Sequence[tuple[Candidate, float]]) -> None:
        self._is_restrained = True
        self._roster.keep(kept)
        for point, stop in list(self._visits.stops.items()):
            self._visits.learn(point, [config for config in kept if config in stop.tried])
        while tops := self._roster.tops(self._forecast.tracks):
            point, configs = self._roster.debut(tops)
            self._visits.visit(point, [*self._rivals(self._outlook(), point), *configs])

    def finish(self, problems_left: int) -> Outcome:
        doubts_end = self._share_ends(DOUBT_SHARE, problems_left)
        finals_end, ends = (self._share_ends(share, problems_left) for share in (FINAL_SHARE, 1))
        while True:
            pieces = self._settle(doubts_end, finals_end)
            checks = list(self._check(pieces, ends)) if self.shop.gear else []
            if not any(piece.config in self._roster.faults for piece in pieces):
                return self._outcome(pieces, checks)

    def _outlook(self, start: int = 0) -> Outlook:
        return self._forecast.outlook(self._roster.allowed, slice(start, self._roster.reach))

    def _share_ends(self, share: float, problems_left: int) -> float:
        budget, now = self.shop.settings.budget, time.monotonic()
        return now + share * (budget.ends - now) / problems_left if budget else math.inf

    def _settle(self, doubts_end: float = math.inf, finals_end: float = math.inf, start: int = 0) -> list[Piece]:
        """Pieces, from the point `start` on, whose configs have each been verified and timed within them."""
        while self._visits_left and time.monotonic() < doubts_end:
            outlook = self._outlook(start)
            point = int(outlook.doubts.argmax())
            if outlook.doubts[point] < WORTH_A_LOOK:
                break
            self._visits_left -= 1
            self._visits.visit(point, self._rivals(outlook, point))
        while True:
            outlook = self._outlook(start)
            pieces = outlook.pieces()
            open_pieces = [piece for piece in pieces if (self._evidence(piece), piece.config) not in self._decided]
            if not open_pieces or time.monotonic() > finals_end:
                return [piece for piece in pieces if self._evidence(piece) >= 0]
            for first, last, config in open_pieces:
                point = first + int(outlook.doubts[first : last + 1].argmax())
                if time.monotonic() <= finals_end and point < self._roster.reach:
                    self._visits.visit(point, [config, *self._rivals(outlook, point)], is_final=True)
                    self._decided.add((point, config))

    def _rivals(self, outlook: Outlook, point: int) -> list[Candidate]:
        budget = self.shop.settings.budget
        return outlook.rivals(point)[: int(max(2, min(RIVALS, budget.count if budget else RIVALS)))]

    def _evidence(self, piece: Piece) -> int:
        """The point of the piece where its config was timed best, or -1."""
        timed = [point for point in self._forecast.tracks[piece.config].misses if piece.first <= point <= piece.last]
        return max(timed, key=lambda point: ((point, piece.config) in self._decided, point), default=-1)

    def _check(self, pieces: list[Piece], ends: float) -> Iterator[Check]:
        """The table's config against all that compete, at random sizes that played no part."""
        spans = {self._terrain.covered(piece.first, piece.last): piece.config for piece in pieces}
        count = min(max(round(math.log2(self._span.last / self._span.first) / 3), MIN_CHECKS), MAX_CHECKS)
        # Under a restraint the checks also price it, and that price varies much more with the size.
        for case in self._terrain.untuned(self._visits.stops, MAX_CHECKS if self._is_restrained else count):
            size = int(case.problem[self._span.axis])
            config = next((spans[span] for span in spans if span.first <= size <= span.last), None)
            with suppress(Illegal, TooLarge), self.shop.attending(case):
                if config and time.monotonic() < ends and (check := self._visits.check(case, config, ends)):
                    yield check

    def _outcome(self, pieces: list[Piece], checks: list[Check]) -> Outcome:
        stops = [*self._visits.stops.values(), *self._visits.checked]
        notes = {config: found for stop in stops for config, found in stop.notes().items()}
        outcome = Outcome(self.case, "measured" if self.shop.gear else "estimated", span=self._span, notes=notes)
        outcome.results, outcome.measured = self._roster.faults, sum(stop.measured for stop in stops)
        outcome.pieces, outcome.checks = [self._piece_entry(piece) for piece in pieces], checks
        sizes = [int(self._terrain.sizes[point]) for point, stop in sorted(self._visits.stops.items()) if stop.tried]
        outcome.usage = {"tried": len({config for stop in stops for config in stop.tried}), "sizes": sizes}
        if self._is_restrained and checks:
            outcome.weight, outcome.slowdown = self.task.weight, outcome.loss
        gaps = [self._span]
        for span in (entry.span for entry in outcome.pieces if entry.span):
            gaps = [part for gap in gaps for part in gap.without(span)]
        is_late = bool(self.shop.settings.budget and math.isfinite(self.shop.settings.budget.ends))
        why = self._visits.shortfall or (LATE if is_late and not self._roster.faults else "no config works")
        if not pieces and why == "no config works":
            outcome.status, outcome.reason = "failed", why
        elif not pieces:
            outcome.status, outcome.reason = "skipped", OUT_OF_TIME if why == LATE else why
        elif gaps:
            listed = ", ".join(map(str, gaps[:3])) + (" and more" if len(gaps) > 3 else "")
            outcome.reason = f"no entry for {self._span.axis}={listed}: {why}"
        elif not all(old.yields_to(outcome.pieces[0]) for old in self._old):
            outcome.reason = "the table keeps the ranges that come from a fuller tune"
        return outcome

    def _piece_entry(self, piece: Piece) -> Entry:
        point = self._evidence(piece)
        stop = self._visits.stops[point]
        tried = sum(bool(mask[point]) for c, mask in self._roster.allowed.items() if c in self._forecast.tracks)
        default = self._roster.default_at(point)
        entry = self._entry(stop.case, piece.config, stop.builds[piece.config], tried, stop.results, default)
        return replace(
            entry, span=self._terrain.covered(piece.first, piece.last), partial=entry.partial or self._visits.is_cut
        )


def _on_line(task: Task, sms: int | None, entries: Iterable[Entry]) -> list[Entry]:
    """The ranges that overlap the task's."""
    assert task.span
    axis = task.span.axis
    line = (*resized(task.manifest, task.problem, axis, 1).values(), sms or 0)
    ranges = [e for e in entries if e.span and e.span.axis == axis and e.span.without(task.span) != [e.span]]
    return [entry for entry in ranges if entry.line(task.manifest, axis) == line]
