"""This module defines a table's entry: the config that won a problem or a range, and the evidence for it."""

from dataclasses import dataclass
from typing import Any

from kernelctl.errors import InputError
from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem, describe
from kernelctl.spec.problem import Case
from kernelctl.spec.size_range import SizeRange, as_written, read_problem_or_range, resized
from kernelctl.spec.target import GpuModel

METHOD = "cold-1"  # names the timing method; it changes whenever times or checks stop being comparable with older ones

_EVIDENCE = ["us", "noise", "default_us", "tried", "checked", "cubins", "symbols", "launch", "compiler", "method"]

EntryKey = tuple[int | str, ...]


@dataclass(frozen=True)
class Entry:
    """An `Entry` is one line of a table."""

    problem: Problem  # the one that the evidence is for
    candidate: Candidate
    gpu: GpuModel  # the card that it was tuned on; cards of one model differ in how many clusters they hold
    sms: int | None = None  # the cap that it was tuned under
    us: float | None = None  # None for an estimate
    noise: float | None = None  # as a fraction of `us`
    default_us: float | None = None
    tried: int | None = None
    checked: str | None = None
    cubins: tuple[str, ...] = ()
    symbols: tuple[str, ...] = ()  # of each launch; empty if each cubin has one kernel, so that its hash says which
    launch: str | None = None
    compiler: str | None = None
    method: str | None = None
    partial: bool = False  # chosen from only a part of the space
    outdated: str | None = None  # why the manifest no longer has its config; `candidate` is then only a default
    row: Any = None  # of an outdated entry, as it was read
    size_range: SizeRange | None = None  # all the sizes that it serves, if there are several

    @property
    def estimated(self) -> bool:
        return self.us is None

    @property
    def key(self) -> EntryKey:
        """Return what identifies the entry within its table."""
        if (sizes := self.size_range) is None:
            return (*self.problem.values(), self.sms or 0)
        return (*{**self.problem, sizes.axis: sizes.first}.values(), self.sms or 0, sizes.axis, sizes.last)

    def bounds(self, name: str) -> tuple[int, int]:
        """Return the least and the greatest value of a size that the entry was tuned for."""
        if self.size_range and self.size_range.axis == name:
            return self.size_range.first, self.size_range.last
        return int(self.problem[name]), int(self.problem[name])

    def serves(self, name: str, size: int | str) -> bool:
        least, most = self.bounds(name)
        return least <= int(size) <= most

    def line(self, manifest: Manifest, axis: str) -> EntryKey:
        """Return a key that is the same for all entries that differ only along the axis."""
        return line_key(manifest, self.problem, axis, self.sms)

    def case(self, manifest: Manifest) -> Case:
        return Case.nominal(manifest, self.problem, self.gpu.capped(self.sms))

    def yields_to(self, other: "Entry") -> bool:
        """Return whether the other may replace it. An estimate never replaces a time, nor a partial tune a full one."""
        return bool(self.outdated) or (other.estimated, other.partial) <= (self.estimated, self.partial)

    def __str__(self) -> str:
        return describe({**as_written(self.problem, self.size_range), **({"sms": self.sms} if self.sms else {})})

    def to_json(self, header: GpuModel) -> dict[str, Any]:
        problem = as_written(self.problem, self.size_range)
        at = self.size_range and self.problem[self.size_range.axis]
        if self.outdated:
            return {**self.row, "problem": problem, "at": at} if at else dict(self.row)  # a range may have been cut
        row = {
            "problem": problem,
            "sms": self.sms,
            **self.candidate.to_json(),
            "estimated": self.estimated or None,
            "partial": self.partial or None,
            "at": at,
            **{key: getattr(self, key) for key in _EVIDENCE},
            "cubins": list(self.cubins) or None,
            "symbols": list(self.symbols) or None,
            "device": self.gpu.to_json() if self.gpu != header else None,
        }
        return {key: value for key, value in row.items() if value is not None}


def line_key(manifest: Manifest, problem: Problem, axis: str, sms: int | None) -> EntryKey:
    """Return a key that is the same for all problems that differ only along the axis."""
    return (axis, *resized(manifest, problem, axis, 1).values(), sms or 0)


def read_candidate(manifest: Manifest, variant_name: DocValue, config: DocValue) -> Candidate:
    """Return the config that a row names. A param that was added after the row was written takes its default."""
    variant = manifest.variants[variant_name.choice(manifest.variants, "variant")]
    given = config.fields(optional=variant.params, what="parameter")
    values = {k: given[k].choice(p.values) if k in given else variant.default[k] for k, p in variant.params.items()}
    return Candidate(variant, values)


def read_entry(manifest: Manifest, gpu: GpuModel, row: DocValue) -> Entry:
    """Return the entry in a row of a table. If the manifest no longer has its config, it is marked `outdated`."""
    fields = row.fields(["problem", "variant", "config"], ["sms", "estimated", "partial", "at", "device", *_EVIDENCE])
    at = fields["at"].integer(1) if "at" in fields else None
    problem, size_range = read_problem_or_range(manifest, fields["problem"], at)
    if at and not size_range:
        raise fields["at"].error("only an entry for a range has this")
    try:
        candidate, outdated = read_candidate(manifest, fields["variant"], fields["config"]), None
    except InputError as error:
        variant = next(iter(manifest.variants.values()))
        candidate = Candidate(variant, dict(variant.default))
        outdated = f"{error} (in the entry for {describe(as_written(problem, size_range))})"
    if "us" in fields and "estimated" in fields and fields["estimated"].flag():
        raise row.error("an estimated entry cannot have `us`")
    evidence: dict[str, Any] = {key: fields[key].number() for key in ("us", "noise", "default_us") if key in fields}
    evidence |= {key: fields[key].integer(1) for key in ("sms", "tried") if key in fields}
    evidence |= {key: fields[key].text() for key in ("checked", "compiler", "method") if key in fields}
    return Entry(
        problem,
        candidate,
        GpuModel.from_item(gpu.name, gpu.target, fields["device"]) if "device" in fields else gpu,
        cubins=tuple(item.text().lower() for item in fields["cubins"].elements()),
        symbols=tuple(item.text() for item in fields["symbols"].elements()),
        launch=fields["launch"].text().lower() if "launch" in fields else None,
        partial="partial" in fields and fields["partial"].flag(),
        outdated=outdated,
        row={key: item.value for key, item in fields.items()} if outdated else None,
        size_range=size_range,
        **evidence,
    )
