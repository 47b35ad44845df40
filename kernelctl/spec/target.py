"""This module describes targets, which cubins are built for, and GPU models, which tables are tuned on."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from kernelctl.errors import InputError, MachineError, unknown
from kernelctl.files import PROFILES
from kernelctl.spec.document import DocValue
from kernelctl.spec.expr.tree import CLUSTERS, TARGET, Scope

FORMAT = 1
MAX_CLUSTER = 8  # larger clusters are not portable


@dataclass(frozen=True)
class GpuModel:
    """This is a model of GPU, with every fact that a manifest's expressions can ask about it."""

    name: str
    target: str
    sms: int
    max_shared: int  # bytes per block
    clusters: tuple[int, ...]  # how many clusters of 1, 2, ... blocks are resident at one block per SM

    def cap(self, sms: int | None) -> int | None:
        """Return a caller's limit on SMs as tables record it, which is None if it allows the whole GPU."""
        return sms if sms and sms < self.sms else None

    def capped(self, sms: int | None) -> "GpuModel":
        """Return this GPU as a kernel sees it when it may use at most `sms` SMs."""
        if sms is None or sms >= self.sms:
            return self
        if sms < 1:
            raise InputError(f"sms must be at least 1, not {sms}")
        return replace(self, sms=sms, clusters=tuple(min(n, sms // (i + 1)) for i, n in enumerate(self.clusters)))

    @property
    def targets(self) -> tuple[str, ...]:
        """Return the targets whose cubins this GPU runs, its own first."""
        return tuple(filter(None, (self.target, all_targets()[self.target].also_runs)))

    def running(self, usable: Collection[str], tuned: Collection["GpuModel"]) -> "GpuModel":
        """Return this GPU with the target that it runs a kernel as. build/cpp/lookup.h has the same rule.

        Of the usable targets, that is the one that this model was tuned for, or else one that any model was, or else
        its own. `tuned` has the models of the kernel's tables.
        """

        def merit(target: str) -> tuple[bool, bool]:
            names = [model.name for model in tuned if model.target == target]
            return self.name in names, bool(names)

        options = [target for target in self.targets if target in usable]
        return replace(self, target=max(options, key=merit)) if options and options != [self.target] else self

    def scope(self) -> Scope:
        """Return the variables that describe this GPU to expressions."""
        return {TARGET: self.target, "sms": self.sms, "max_shared": self.max_shared, CLUSTERS: self.clusters}

    def to_json(self) -> dict[str, Any]:
        return {"sms": self.sms, "max_shared": self.max_shared, "resident_clusters": list(self.clusters)}

    @staticmethod
    def from_item(name: str, target: str, item: DocValue) -> "GpuModel":
        """Return the model that a `device` mapping in a table or a target's file describes."""
        fields = item.fields(["sms", "max_shared", "resident_clusters"])
        clusters = tuple(count.integer() for count in fields["resident_clusters"].elements())
        return GpuModel(name, target, fields["sms"].integer(1), fields["max_shared"].integer(1), clusters)


@dataclass(frozen=True)
class Target:
    """This is an architecture that cubins are built for, with its limits, as profiles/targets describes it."""

    name: str
    vendor: str  # nvidia or amd
    arch: str  # as the compiler spells it
    capabilities: tuple[str, ...]  # the compute capabilities whose own target this is
    also_runs: str | None  # an older target whose cubins its GPUs can run instead
    aliases: tuple[str, ...]
    threads_per_sm: int
    blocks_per_sm: int
    barriers_per_sm: int  # 0 where barriers do not limit occupancy
    shared_per_sm: int
    pdl: bool  # has programmatic dependent launch
    flops_per_clock: Mapping[str, int]  # dense peak of one SM, by element size in bits
    card: GpuModel  # the model that stands for the target when no other is named
    clock_mhz: int  # of `card`
    bandwidth_gbs: int  # of `card`


def gpu_name(card: str, sms: int) -> str:
    """Return a GPU model's name, such as `h100-80gb-hbm3-132sm`, which also names the folder of its tables."""
    words = [word for word in re.findall(r"[a-z0-9]+", card.lower()) if word not in ("nvidia", "geforce", "tesla")]
    return "-".join([*words, f"{sms}sm"])


@cache
def all_targets() -> dict[str, Target]:
    """Return the targets of every vendor by name, NVIDIA's first."""
    found = [_read_target(DocValue.read(path), path.stem) for path in (PROFILES / "targets").glob("*.yaml")]
    return {target.name: target for target in sorted(found, key=lambda t: (t.vendor == "amd", len(t.name), t.name))}


@cache
def targets() -> dict[str, Target]:
    """Return NVIDIA's targets by name. kernelctl can run on these, and a variant builds for them by default."""
    return {name: target for name, target in all_targets().items() if target.vendor == "nvidia"}


def find_target(spelling: str) -> Target:
    """Return the target that a user names. `sm90`, `sm_90a`, `90`, `9.0`, `compute_90` and `h100` are the same."""
    word = re.sub(r"[\s_.-]", "", spelling.lower())
    number = re.fullmatch(r"(?:sm|compute)?([0-9]+)a?", word)
    for target in all_targets().values():
        if word in (target.name, *target.aliases) or (number and target.name == f"sm{number[1]}"):
            return target
    raise InputError(unknown("target", spelling, [n for t in all_targets().values() for n in (t.name, *t.aliases)]))


def target_of(major: int, minor: int) -> Target:
    """Return the own target of a GPU of this compute capability."""
    for target in targets().values():
        if f"{major}.{minor}" in target.capabilities:
            return target
    raise MachineError(f"this GPU is sm{major}{minor}, and kernelctl builds for {', '.join(targets())}")


def _read_target(document: DocValue, name: str) -> Target:
    document.check_format(FORMAT)
    limits = ["threads_per_sm", "blocks_per_sm", "barriers_per_sm", "shared_per_sm"]
    fields = document.fields(
        ["format", "arch", "capabilities", "aliases", "pdl", "flops_per_clock", "card", *limits],
        ["vendor", "also_runs"],
    )
    card = fields["card"].fields(["name", "clock_mhz", "bandwidth_gbs", "device"])
    gpu = GpuModel.from_item("", name, card["device"])
    return Target(
        name=name,
        vendor=fields["vendor"].choice(["nvidia", "amd"]) if "vendor" in fields else "nvidia",
        arch=fields["arch"].text(),
        capabilities=tuple(item.text() for item in fields["capabilities"].elements()),
        also_runs=fields["also_runs"].text() if "also_runs" in fields else None,
        aliases=tuple(item.text() for item in fields["aliases"].elements()),
        **{limit: fields[limit].integer() for limit in limits},
        pdl=fields["pdl"].flag(),
        flops_per_clock={key: item.integer(1) for key, item in fields["flops_per_clock"].named().items()},
        card=replace(gpu, name=gpu_name(card["name"].text(), gpu.sms)),
        clock_mhz=card["clock_mhz"].integer(1),
        bandwidth_gbs=card["bandwidth_gbs"].integer(1),
    )
