"""Reading a bundle: an index and cubins, which need no compiler, no sources and no writable disk."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.cubin import Cubin, Resources
from kernelctl.errors import InputError, MachineError, unknown
from kernelctl.files import digest, locked
from kernelctl.runtime.kernel_store import KernelStore
from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.model import Candidate, Problem, describe
from kernelctl.spec.manifest.reader import FILE_NAME, load_manifest, read_manifest
from kernelctl.spec.plan import CompileUnit
from kernelctl.spec.tables.table import read_table
from kernelctl.spec.target import GpuModel

FORMAT = 1
INDEX = "kernelctl-bundle.json"


def contents_hash(index: Mapping[str, Any]) -> str:
    return digest(json.dumps({key: value for key, value in index.items() if key != "sha256"}))


class Bundle:
    def __init__(self, folder: Path) -> None:
        """Reads and checks it all now, so that replacing the bundle later disturbs nothing."""
        self.folder = folder
        try:
            with locked(folder, to_read=True):
                self.index = _read_index(folder / INDEX)
                self.files = {name: (folder / name).read_bytes() for name in self.index["files"]}
        except OSError as error:
            raise InputError(f"{folder} is not a whole bundle: {error.filename}: {error.strerror}") from None
        for name, data in self.files.items():
            if digest(data) != self.index["files"][name]:
                raise InputError(f"{folder / name}: truncated or damaged: it does not match its hash")
        self.kernels: dict[str, Any] = self.index["kernels"]

    def name_of(self, kernel: str | Path) -> str:
        """A kernel may be given by its folder, even where the sources are not installed."""
        if Path(kernel).name not in self.kernels and (Path(kernel) / FILE_NAME).is_file():
            return load_manifest(kernel).name
        return Path(kernel).name

    def store(self, kernel: str | Path) -> "BundleStore":
        if (name := self.name_of(kernel)) not in self.kernels:
            raise InputError(f"{self.folder}: {unknown('kernel', name, self.kernels)}")
        return BundleStore(self, self.kernels[name])


def _read_index(path: Path) -> dict[str, Any]:
    try:
        index: dict[str, Any] = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise InputError(f"{path}: truncated or damaged; build the bundle again") from None
    DocValue(index, str(path)).check_format(FORMAT)
    if not index or index.get("sha256") != contents_hash(index):
        raise InputError(f"{path}: does not match its hash; build the bundle again")
    return index


class BundleStore(KernelStore):
    def __init__(self, bundle: Bundle, kernel: Mapping[str, Any]) -> None:
        file = str(bundle.folder / INDEX)
        manifest = read_manifest(DocValue(kernel["manifest"], file), None)
        super().__init__(manifest, [read_table(manifest, DocValue(table, file)) for table in kernel["tables"]])
        self._bundle, self._coverage = bundle, kernel["coverage"]
        self._cubins = {
            label: Cubin(bundle.files[unit["file"]], Resources.from_json(unit["resources"]))
            for label, unit in kernel["units"].items()
        }
        if bundle.index["fast"]:
            self._warn("fast", f"{bundle.folder} was built with --fast, so its configs are not the tuned ones")

    def compiler(self, target: str) -> str:
        return str(self._bundle.index["targets"][target]["compiler"])

    def cubin(self, unit: CompileUnit) -> Cubin | CompileFailure:
        return self._cubins.get(unit.label) or CompileFailure("the bundle has no cubin for it")

    def choices(self, gpu: GpuModel, given: Problem) -> list[Problem]:
        return [covered["choices"] for covered in self._covered(gpu) if given.items() <= covered["choices"].items()]

    def fallbacks(self, problem: Problem, gpu: GpuModel) -> list[Candidate]:
        choices = self.manifest.choices_of(problem)
        for covered in self._covered(gpu):
            if covered["choices"] == choices:
                return [Candidate(self.manifest.variants[c["variant"]], c["config"]) for c in covered["fallbacks"]]
        row = ", ".join(f"{key}: {value}" for key, value in {"kernel": self.manifest.name, **problem}.items())
        raise InputError(
            f"{self._bundle.folder} has no {self.manifest.name} with {describe(choices)} for {gpu.target}; put "
            f"`- {{{row}}}` in a workload and run `kernelctl build --workload WORKLOAD --target {gpu.target}`"
        )

    def _covered(self, gpu: GpuModel) -> list[Any]:
        found = [covered for covered in self._coverage if covered["target"] == gpu.target]
        if not found:
            built = ", ".join(dict.fromkeys(covered["target"] for covered in self._coverage))
            raise MachineError(
                f"{self._bundle.folder} has {self.manifest.name} for {built}, and this GPU is {gpu.target}; "
                f"run `kernelctl build --target {gpu.target}`"
            )
        return found
