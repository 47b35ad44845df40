"""Tables: the winners of one kernel on one GPU model, one line each."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelctl.errors import InputError
from kernelctl.spec import yaml_text
from kernelctl.spec.document import DocMapping, DocValue
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem, describe
from kernelctl.spec.problem import Case
from kernelctl.spec.size_range import SizeRange, as_written, read_problem_or_range, resized
from kernelctl.spec.target import GpuModel, all_targets

FORMAT = 2  # has ranges and `batch_invariant`; a table with neither is written as format 1
_EVIDENCE = ["us", "noise", "default_us", "tried", "checked", "cubins", "launch", "compiler", "method"]


@dataclass(frozen=True)
class Entry:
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
    launch: str | None = None
    compiler: str | None = None
    method: str | None = None
    partial: bool = False  # chosen from part of the space only, by --fast or --variant
    outdated: str | None = None  # why the manifest no longer has its config; `candidate` is then only a default
    row: Any = None  # of an outdated entry, as it was read
    span: SizeRange | None = None  # all the sizes that it serves, if there are several

    @property
    def estimated(self) -> bool:
        return self.us is None

    @property
    def key(self) -> tuple[int | str, ...]:
        if (span := self.span) is None:
            return (*self.problem.values(), self.sms or 0)
        return (*{**self.problem, span.axis: span.first}.values(), self.sms or 0, span.axis, span.last)

    def bounds(self, name: str) -> tuple[int, int]:
        """The least and the most of a size that it serves."""
        if self.span and self.span.axis == name:
            return self.span.first, self.span.last
        return int(self.problem[name]), int(self.problem[name])

    def serves(self, name: str, size: int | str) -> bool:
        least, most = self.bounds(name)
        return least <= int(size) <= most

    def line(self, manifest: Manifest, axis: str) -> tuple[int | str, ...]:
        """The same for entries that differ only along the axis."""
        return (*resized(manifest, self.problem, axis, 1).values(), self.sms or 0)

    def case(self, manifest: Manifest) -> Case:
        return Case.nominal(manifest, self.problem, self.gpu.capped(self.sms))

    def yields_to(self, other: "Entry") -> bool:
        """An estimate never replaces a measurement, nor a partial result a full one."""
        return bool(self.outdated) or (other.estimated, other.partial) <= (self.estimated, self.partial)

    def __str__(self) -> str:
        return describe({**as_written(self.problem, self.span), **({"sms": self.sms} if self.sms else {})})

    def to_json(self, header: GpuModel) -> dict[str, Any]:
        if self.outdated and self.span:  # another entry may have cut it back
            return {**self.row, "problem": as_written(self.problem, self.span), "at": self.problem[self.span.axis]}
        if self.outdated:
            return dict(self.row)
        row = {
            "problem": as_written(self.problem, self.span),
            "sms": self.sms,
            **self.candidate.to_json(),
            "estimated": self.estimated or None,
            "partial": self.partial or None,
            "at": self.span and self.problem[self.span.axis],
            **{key: getattr(self, key) for key in _EVIDENCE},
            "cubins": list(self.cubins) or None,
            "device": self.gpu.to_json() if self.gpu != header else None,
        }
        return {key: value for key, value in row.items() if value is not None}


@dataclass(frozen=True)
class Table:
    kernel: str
    gpu: GpuModel
    entries: tuple[Entry, ...]
    file: str
    specializes: tuple[str, str] | None = None
    batch_invariant: bool = False

    def to_json(self) -> dict[str, Any]:
        version = FORMAT if self.batch_invariant or any(entry.span for entry in self.entries) else 1
        header = {"format": version, "kernel": self.kernel, "gpu": self.gpu.name, "target": self.gpu.target}
        origin = (
            {"specializes": dict(zip(("kernel", "text"), self.specializes, strict=True))} if self.specializes else {}
        )
        return {
            **header,
            **origin,
            **({"batch_invariant": True} if self.batch_invariant else {}),
            "device": self.gpu.to_json(),
            "entries": [entry.to_json(self.gpu) for entry in self.entries],
        }

    def text(self) -> str:
        document = self.to_json()
        entries = [f"- {yaml_text.line(entry)}" for entry in document.pop("entries")]
        header = [yaml_text.line({key: value})[1:-1] for key, value in document.items()]
        return "\n".join([*header, "entries:", *entries, ""])


def load_table(manifest: Manifest, path: Path, keep_outdated: bool = False) -> Table:
    """An entry whose config the manifest does not have is an error, except to the tuner, which can replace it."""
    table = read_table(manifest, DocValue.read(path), keep_outdated)
    if table.gpu.name != path.parent.name:
        raise InputError(f"{path}: this table is for {table.gpu.name} ({table.gpu.target}), not {path.parent.name}")
    return table


def read_header(document: DocValue) -> tuple[GpuModel, DocMapping]:
    """The GPU, and all the keys, with the entries still unread."""
    document.check_format(FORMAT)
    optional = ["entries", "specializes", "batch_invariant"]
    fields = document.fields(["format", "kernel", "gpu", "target", "device"], optional)
    gpu = GpuModel.from_item(
        fields["gpu"].text().lower(), fields["target"].choice(all_targets(), "target"), fields["device"]
    )
    return gpu, fields


def read_table(manifest: Manifest, document: DocValue, keep_outdated: bool = False) -> Table:
    gpu, fields = read_header(document)
    if (kernel := fields["kernel"].text()).casefold() != manifest.name.casefold():
        raise document.error(f"this table is for the kernel {kernel}, not {manifest.name}")
    is_invariant = "batch_invariant" in fields and fields["batch_invariant"].flag()
    if is_invariant and not manifest.batch_sizes:
        raise fields["batch_invariant"].error(f"the manifest of {manifest.name} has no `batch_sizes`")
    entries: dict[tuple[int | str, ...], Entry] = {}
    for row in fields["entries"].elements():
        entry = _entry(manifest, gpu, row)
        if entry.outdated and not keep_outdated:
            raise InputError(entry.outdated)
        if entries.setdefault(entry.key, entry) is not entry:
            raise row.error(f"a second entry for {entry}")
    return Table(manifest.name, gpu, tuple(entries.values()), document.file, manifest.specializes, is_invariant)


def _entry(manifest: Manifest, gpu: GpuModel, row: DocValue) -> Entry:
    fields = row.fields(["problem", "variant", "config"], ["sms", "estimated", "partial", "at", "device", *_EVIDENCE])
    problem, span = read_problem_or_range(
        manifest, fields["problem"], fields["at"].integer(1) if "at" in fields else None
    )
    if "at" in fields and not span:
        raise fields["at"].error("only an entry for a range has this")
    try:
        variant = manifest.variants[fields["variant"].choice(manifest.variants, "variant")]
        given = fields["config"].fields(optional=variant.params, what="parameter")
        # A param that was added after the entry was written takes its default.
        config = {k: given[k].choice(p.values) if k in given else variant.default[k] for k, p in variant.params.items()}
        outdated = None
    except InputError as error:
        variant = next(iter(manifest.variants.values()))
        config, outdated = dict(variant.default), f"{error} (in the entry for {describe(as_written(problem, span))})"
    if "us" in fields and "estimated" in fields and fields["estimated"].flag():
        raise row.error("an estimated entry cannot have `us`")
    evidence: dict[str, Any] = {key: fields[key].number() for key in ("us", "noise", "default_us") if key in fields}
    evidence |= {key: fields[key].integer(1) for key in ("sms", "tried") if key in fields}
    evidence |= {key: fields[key].text() for key in ("checked", "compiler", "method") if key in fields}
    return Entry(
        problem,
        Candidate(variant, config),
        GpuModel.from_item(gpu.name, gpu.target, fields["device"]) if "device" in fields else gpu,
        cubins=tuple(item.text().lower() for item in fields["cubins"].elements()),
        launch=fields["launch"].text().lower() if "launch" in fields else None,
        partial="partial" in fields and fields["partial"].flag(),
        outdated=outdated,
        row={key: item.value for key, item in fields.items()} if outdated else None,
        span=span,
        **evidence,
    )
