"""This module reads a bundle: an index and cubins, which need no compiler, no sources and no writable disk."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.cubin import Cubin, Resources
from kernelctl.errors import InputError, MachineError, unknown
from kernelctl.files import digest, locked
from kernelctl.runtime.kernel_store import KernelStore
from kernelctl.runtime.select.lookup import Bundled, Lookup
from kernelctl.spec.document import DocValue
from kernelctl.spec.fitted.model import FittedModel
from kernelctl.spec.fitted.storage import read_model
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem, Variant, describe
from kernelctl.spec.manifest.reader import FILE_NAME, load_manifest, read_manifest
from kernelctl.spec.plan import CompileUnit
from kernelctl.spec.tables.table import read_table
from kernelctl.spec.target import GpuModel, find_target

FORMAT = 2
INDEX = "kernelctl-bundle.json"
CUBIN_FILE = re.compile(r"cubins/[0-9a-f]{16}\.cubin")


def contents_hash(index: Mapping[str, Any]) -> str:
    """Return the hash that an index records of the rest of itself."""
    return digest(json.dumps({key: value for key, value in index.items() if key != "sha256"}))


class Bundle:
    """A `Bundle` is read and checked whole when it is opened, so that replacing its files later disturbs nothing."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            with locked(folder, to_read=True):
                self.index, self.files = _read_files(folder)
        except OSError as error:
            raise InputError(f"{folder} is not a whole bundle: {error.filename}: {error.strerror}") from None
        for name, data in self.files.items():
            if digest(data) != self.index["files"][name]:
                raise InputError(f"{folder / name}: truncated or damaged: it does not match its hash")
        self.kernels: dict[str, Any] = self.index["kernels"]

    def name_of(self, kernel: str | Path) -> str:
        """Return the name of a kernel that is given by name or by folder. The folder need not exist."""
        if Path(kernel).name not in self.kernels and (Path(kernel) / FILE_NAME).is_file():
            return load_manifest(kernel).name
        return Path(kernel).name

    def store(self, kernel: str | Path) -> "BundleStore":
        """Return the store that serves one of the bundle's kernels."""
        if (name := self.name_of(kernel)) not in self.kernels:
            raise InputError(f"{self.folder}: {unknown('kernel', name, self.kernels)}")
        return BundleStore(self, name)


def _read_files(folder: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return the index and its cubins. A reader that could take no lock starts again if a build overtakes it."""
    index = _read_index(folder / INDEX)
    while True:
        try:
            return index, {name: (folder / name).read_bytes() for name in index["files"]}
        except FileNotFoundError:
            index, previous = _read_index(folder / INDEX), index
            if index == previous:
                raise


def _read_index(path: Path) -> dict[str, Any]:
    try:
        index: dict[str, Any] = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise InputError(f"{path}: truncated or damaged; build the bundle again") from None
    DocValue(index, str(path)).check_format(FORMAT)
    if not index or index.get("sha256") != contents_hash(index):
        raise InputError(f"{path}: does not match its hash; build the bundle again")
    fields = DocValue(index, str(path)).fields(["format", "targets", "fast", "kernels", "files", "sha256"])
    if not fields["kernels"].named():
        raise fields["kernels"].expected("at least one kernel")
    for target in fields["targets"].named().values():
        target.fields(["compiler"], ["status"])
    if not isinstance(index["files"], dict) or not all(map(CUBIN_FILE.fullmatch, index["files"])):
        raise fields["files"].error("names a file that is not one of the bundle's cubins")
    return index


def _with_may_alias(manifest: Manifest) -> Manifest:
    """Return a format 1 manifest in which an epilogue's outputs may be its matrix inputs, as they always could."""
    if "fused_expression.cuh" not in dict(manifest.headers):
        return manifest
    outputs = {name: tensor for name, tensor in manifest.tensors.items() if tensor.role == "out"}
    inputs = {name: tensor for name, tensor in manifest.tensors.items() if tensor.role == "in"}
    matrices = tuple(name for name, each in inputs.items() if [size.text for size in each.shape[-2:]] == ["m", "n"])
    allowed = {name: replace(tensor, may_alias=matrices) for name, tensor in outputs.items()}
    return replace(manifest, tensors={**manifest.tensors, **allowed})


class _Coverage(NamedTuple):
    """A `_Coverage` holds the fallbacks and any cost model for one target and one set of compile-time choices."""

    target: str
    choices: Problem
    fallbacks: list[Candidate]
    cost_model: FittedModel | None
    borrows: bool


def _read_coverage(manifest: Manifest, item: DocValue, bundle: Bundle) -> _Coverage:
    fields = item.fields(["target", "choices", "fallbacks"], ["by_cost", "borrows"])
    given = fields["choices"].fields(manifest.choices)
    choices = {name: given[name].choice(manifest.problem[name].choices) for name in manifest.choices}
    fallbacks = []
    for fallback in (each.fields(["variant", "config"]) for each in fields["fallbacks"].elements()):
        variant = manifest.variants[fallback["variant"].choice(manifest.variants)]
        config = fallback["config"].fields(variant.params)
        fallbacks.append(
            Candidate(variant, {name: config[name].choice(p.values) for name, p in variant.params.items()})
        )
    target = fields["target"].choice(bundle.index["targets"])
    model = read_model(manifest, find_target(target).card, fields["by_cost"]) if "by_cost" in fields else None
    if model and model.unusable:
        raise fields["by_cost"].error("does not describe the bundle's manifest; build the bundle again")
    return _Coverage(target, choices, fallbacks, model, "borrows" in fields and fields["borrows"].flag())


def _read_plain(item: DocValue) -> Lookup:
    """Return the lookup of the kernel that a specialised one borrows from."""
    fields = item.fields(["manifest", "tables"])
    manifest = read_manifest(fields["manifest"], None)
    return Lookup(manifest, [read_table(manifest, table) for table in fields["tables"].elements()])


def _read_cubin(item: DocValue, bundle: Bundle) -> Cubin:
    fields = item.fields(["file", "resources"])
    with suppress(KeyError, TypeError):
        resources = Resources.from_json(fields["resources"].pairs())
        numbers = [resources.registers, resources.static_shared, resources.max_threads, *resources.cluster]
        numbers += [resources.barriers, resources.spill_bytes, resources.stack_bytes, *resources.param_sizes]
        if isinstance(resources.symbol, str) and all(isinstance(number, int) and number >= 0 for number in numbers):
            return Cubin(bundle.files[fields["file"].value], resources)
    raise item.error("does not describe one of the bundle's cubins; build the bundle again")


class BundleStore(KernelStore):
    """A `BundleStore` gives one kernel's configs and cubins from a bundle, and never compiles."""

    def __init__(self, bundle: Bundle, name: str) -> None:
        index = DocValue(bundle.index, str(bundle.folder / INDEX))
        kernel = index.child(name, bundle.kernels[name]).fields(["manifest", "tables", "coverage", "units"], ["plain"])
        manifest = read_manifest(kernel["manifest"], None)
        if bundle.index["format"] == 1:
            manifest = _with_may_alias(manifest)
        tables = [read_table(manifest, table) for table in kernel["tables"].elements()]
        bundled = Bundled(
            lambda *key: self._find(*key).fallbacks,
            lambda *key: self._find(*key).cost_model,
            lambda *key: self._find(*key).borrows,
        )
        plain = _read_plain(kernel["plain"]) if "plain" in kernel else None
        super().__init__(manifest, tables, Lookup(manifest, tables, bundled, plain))
        self._bundle = bundle
        self._coverage = [_read_coverage(manifest, each, bundle) for each in kernel["coverage"].elements()]
        units = kernel["units"]
        self._cubins = {label: _read_cubin(units.child(label, unit), bundle) for label, unit in units.pairs().items()}
        if bundle.index["fast"]:
            self._warn("fast", f"{bundle.folder} was built with --fast, so its configs are not the tuned ones")

    def usable_targets(self, gpu: GpuModel) -> set[str]:
        return {covered.target for covered in self._coverage}

    def compiler(self, target: str, variant: Variant) -> str:
        used = str(self._bundle.index["targets"][target]["compiler"]).split(", ")
        return next((name for name in used if name.startswith(variant.compiler)), used[0])

    def cubin(self, unit: CompileUnit) -> Cubin | CompileFailure:
        return self._cubins.get(unit.label) or CompileFailure("the bundle has no cubin for it")

    def choices(self, gpu: GpuModel, given: Problem) -> list[Problem]:
        return [covered.choices for covered in self._covered(gpu) if given.items() <= covered.choices.items()]

    def _find(self, problem: Problem, gpu: GpuModel) -> _Coverage:
        choices = self.manifest.choices_of(problem)
        for covered in self._covered(gpu):
            if covered.choices == choices:
                return covered
        row = ", ".join(f"{key}: {value}" for key, value in {"kernel": self.manifest.name, **problem}.items())
        raise InputError(
            f"{self._bundle.folder} has no {self.manifest.name} with {describe(choices)} for {gpu.target}; put "
            f"`- {{{row}}}` in a workload and run `kernelctl build --workload WORKLOAD --target {gpu.target}`"
        )

    def _covered(self, gpu: GpuModel) -> list[_Coverage]:
        found = [covered for covered in self._coverage if covered.target == gpu.target]
        if not found:
            built = ", ".join(dict.fromkeys(covered.target for covered in self._coverage))
            raise MachineError(
                f"{self._bundle.folder} has {self.manifest.name} for {built}, and this GPU is {gpu.target}; "
                f"run `kernelctl build --target {gpu.target}`"
            )
        return found
