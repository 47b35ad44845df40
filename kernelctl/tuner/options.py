"""This module defines the options of a tuning run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kernelctl.measure.local_runner import DEADLINE


@dataclass(frozen=True)
class TuneOptions:
    """`TuneOptions` has a field for each option of `kernelctl tune`, with the same name and meaning."""

    tables: Path | None = None
    timing: Literal["gpu", "model", "auto"] = "gpu"
    target: str | None = None
    gpu: str | None = None
    fast: bool = False
    variants: tuple[str, ...] = ()
    budget: str | None = None  # a count such as "50", or a time such as "5m"
    max_kernels: int | None = None
    batch_invariant: bool = False
    fresh: bool = False
    stale: bool = False
    thorough: bool = False
    deadline: float = DEADLINE
    compile_deadline: float | None = None
    devices: str | None = None
    cluster: str | None = None
    allow_unencrypted: bool = False
    sms: int | None = None
    jobs: int | None = None
    debug: bool = False
