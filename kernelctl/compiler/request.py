"""One compilation: its exact inputs, its cache key, and running it."""

import json
import re
from dataclasses import dataclass
from functools import cached_property

from kernelctl.compiler import cache
from kernelctl.compiler.backends import hiprtc, nvrtc
from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.cubin import Cubin, read_resources
from kernelctl.compiler.sources import ROOT, Snapshot, take_snapshot
from kernelctl.compiler.struct_checks import layout_checks, without_echoes
from kernelctl.files import digest
from kernelctl.spec.plan import CONSTEXPR, CompileUnit
from kernelctl.spec.target import all_targets
from kernelctl.worker import WorkerDied, WorkerTimeout

# Without a seed, names in anonymous namespaces carry the process id. Without --no-cache, NVRTC initialises CUDA.
_ALWAYS = ["--ptxas-options=-v", "--device-as-default-execution-space", "--frandom-seed=1", "--no-cache"]
_HIP_ALWAYS = ["-O3", "-std=c++17", "-fuse-cuid=none"]
_RELEASE = ["-DNDEBUG"]
_DEBUG = ["-DKERNELCTL_DEBUG=1", "-lineinfo"]


def compiler_for(target: str) -> str:
    """Its name and version."""
    return hiprtc.version() if all_targets()[target].vendor == "amd" else nvrtc.version()


@dataclass(frozen=True)
class CompileRequest:
    compiler: str
    sources: Snapshot
    entry: str
    options: tuple[str, ...]
    defines: tuple[str, ...]
    checks: str = ""  # assertions to follow the source

    @cached_property
    def key(self) -> str:
        inputs = [self.compiler, self.sources.hash, self.entry, self.options, self.defines]
        return digest(json.dumps(inputs) + self.checks)

    def run(self) -> Cubin | CompileFailure:
        sources, options = self.sources, list(self.options)
        # Not -D, which would also rewrite the compiler's built-in header, where `mode` or `size` may name a parameter.
        text = f"{''.join(map(_definition, self.defines))}#line 1\n".encode() + sources.text + self.checks.encode()
        is_hip = self.compiler.startswith("hiprtc")
        if is_hip:
            try:
                output = hiprtc.run(text, sources.name.removeprefix(ROOT), sources.headers, self.entry, options)
            except (WorkerDied, WorkerTimeout) as error:
                return CompileFailure(f"the compiler crashed: {error}")
        else:
            options += [f"-I{folder}" for folder in nvrtc.include_folders()]
            output = nvrtc.run(text, sources.name, sources.headers, self.entry, options)
        log = re.sub(r"\S*/comgr-\w+/(input|include)/", "", output.log).replace(ROOT, "")
        result: Cubin | CompileFailure
        if not output.ok:
            result = CompileFailure(self._reason(without_echoes(log)), log)
        elif is_hip:
            result = Cubin(output.cubin, hiprtc.read_resources(output.cubin, output.symbol))
        else:
            result = Cubin(output.cubin, read_resources(output.cubin, output.symbol, log))
        if not re.search(r"out of memory|OUT_OF_MEMORY|BUILTIN_OPERATION", log):  # not the source's fault
            cache.store(self.key, result)
        return result

    def _reason(self, log: str) -> str:
        if failed := re.search(r'static assertion failed(?: with "(.*)"|.*?\': (.*))', log):
            return f"static assertion failed: {failed[1] or failed[2]}"
        errors = [line for line in log.splitlines() if re.search(r"\b(error|fatal)\b *(#[0-9]+(-D)?)?:", line)]
        # An error in the source also loses the entry, which NVRTC reports first.
        first = min(errors, key=lambda line: "__nv_name_map" in line, default=log)
        first = " ".join(first.split())[:300]
        return f"no kernel named {self.entry}: {first.partition('error: ')[2]}" if "__nv_name_map" in first else first


def _definition(define: str) -> str:
    if define.startswith(CONSTEXPR):
        return f"{define};\n"
    return f"#define {' '.join(define.replace('=', ' ', 1).split())}\n"


class RequestBuilder:
    """Turns units into jobs, reading each source once."""

    def __init__(self, debug: bool = False) -> None:
        self._debug = debug
        self._snapshots: dict[tuple[object, ...], Snapshot] = {}

    def __call__(self, unit: CompileUnit) -> CompileRequest:
        key, target = (unit.folder, unit.source, unit.include, unit.headers), all_targets()[unit.target]
        if target.vendor == "amd":
            options = [f"--offload-arch={target.arch}", *_HIP_ALWAYS, *(_DEBUG[:1] if self._debug else _RELEASE)]
        else:
            nvrtc.check_supports(target)
            options = [f"-arch={target.arch}", *_ALWAYS, *(_DEBUG if self._debug else _RELEASE)]
        if key not in self._snapshots:
            # An include folder given as a flag is snapshotted like any other.
            folders = [*unit.include, *(flag[2:].strip() for flag in unit.flags if flag.startswith("-I"))]
            self._snapshots[key] = take_snapshot(
                unit.folder / unit.source, [unit.folder / name for name in folders], dict(unit.headers)
            )
        options += [flag for flag in unit.flags if not flag.startswith("-I")]
        checks = layout_checks(unit.entry, unit.structs)
        return CompileRequest(
            compiler_for(unit.target), self._snapshots[key], unit.entry, tuple(options), unit.defines, checks
        )

    def build(self, unit: CompileUnit) -> Cubin | CompileFailure:
        """From the cache, or compiled in this process."""
        job = self(unit)
        return cache.fetch(job.key) or job.run()
