"""This module writes a kernel folder from a T1 file."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelctl.adopt.scaffold import NEEDS_NVCC, WORKLOAD, create, first_fault, without_advice
from kernelctl.adopt.t1.arguments import MODULE
from kernelctl.adopt.t1.manifest import T1File
from kernelctl.errors import InputError
from kernelctl.files import write_atomically
from kernelctl.spec import yaml_text
from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.manifest.reader import FILE_NAME, read_manifest
from kernelctl.spec.plan import IllegalConfig, make_plan
from kernelctl.spec.problem import Case, read_problem
from kernelctl.spec.space import Space, legal_for_some_size
from kernelctl.spec.target import GpuModel

MAX_COUNTED = 100_000  # past this many configs, the launch's own limits are not applied to the count
_NO_SOURCE = '#error "copy the source of the kernel over this file"\n'


@dataclass(frozen=True)
class ImportResult:
    """An `ImportResult` says what `import_t1` wrote, and what the user should know about it."""

    kernel: str
    files: list[Path]
    configs: int
    checked: str | None  # what the table will say; None until there is a reference
    budget: str | None
    notes: list[str]


def import_t1(path: Path, folder: Path, gpu: GpuModel, trust: DocValue | None, unverified: bool) -> ImportResult:
    """Write a kernel folder, or nothing for bad input. `trust` is how the trusted config differs from the default."""
    t1 = T1File(path, folder)
    arguments, variant = t1.arguments, t1.variant()
    if t1.references and (trust or unverified):
        raise InputError(f"{path} has ReferenceArguments, so --trust and --unverified do not apply")
    tolerance = arguments.add_reference(t1.references) if t1.references else arguments.rounding()
    if not (t1.references or trust or unverified):
        arguments.add_missing_reference()
    document = {
        "name": t1.name,
        "problem": t1.problem(),
        **({"require": rules} if (rules := t1.size_rules()) else {}),
        "tensors": arguments.tensors,
        **({"scalars": arguments.scalars} if arguments.scalars else {}),
        "reference": "unverified" if unverified else f"{MODULE}:reference",
        "tolerance": tolerance,
        "variants": {"main": variant},
    }
    manifest = read_manifest(DocValue(document, f"{path}, as a manifest"), None)
    case = Case.nominal(manifest, read_problem(manifest, DocValue({}, str(path))), gpu)
    if case.is_empty:
        raise InputError(f"{path}: every output has a Size of 0")
    space = Space(case)
    configs = space.size if space.size > MAX_COUNTED else sum(1 for _ in space.draw())
    if not configs:
        raise InputError(f"{path}: no config is legal; the default {_why_illegal(case, {})}")
    if reason := _why_illegal(case, {}):
        nearest = legal_for_some_size(manifest, case.problem, gpu)
        legal = next((each.config for each in nearest if not _why_illegal(case, dict(each.config))), None)
        if legal is None:
            raise InputError(f"{path}: no config is legal; the default {reason}")
        changed = ", ".join(f"{k}={v}" for k, v in legal.items() if v != manifest.variants["main"].default[k])
        if "default" in variant or trust:
            t1.notes.append(f"the default {reason}; the manifest's has {changed}")
        variant["default"] = dict(legal)
        manifest = read_manifest(DocValue(document, f"{path}, as a manifest"), None)
        case = Case.nominal(manifest, case.problem, gpu)
    if trust:
        params, given = manifest.variants["main"].params, trust.fields((), variant.get("params", ()), "parameter")
        config = {**manifest.variants["main"].default, **{k: v.choice(params[k].values) for k, v in given.items()}}
        if reason := _why_illegal(case, config):
            raise trust.error(f"that config {reason}")
        document["reference"] = {"trust": config}

    texts = {FILE_NAME: _manifest_text(document), WORKLOAD: f"- {yaml_text.line({'kernel': '.', **case.problem})}\n"}
    texts |= {MODULE: module} if (module := arguments.module()) else {}
    texts |= {} if t1.has_source else {t1.source.name: _NO_SOURCE}
    budget = t1.budget(configs)
    files = create(folder, {**texts, **arguments.data})
    fault = first_fault(folder, gpu, case.problem) if t1.has_source else None
    if fault and NEEDS_NVCC.search(fault) and gpu.target.startswith("sm"):
        t1.notes.append(f"it uses nvcc, since NVRTC cannot build the source: {without_advice(fault)}")
        document["variants"] = {"main": {"compiler": "nvcc", **variant}}
        write_atomically(folder / FILE_NAME, os.fsencode(_manifest_text(document)))
        fault = first_fault(folder, gpu, case.problem)
    if fault:
        t1.notes.append(f"it does not build yet: {fault}")
    checked = "reference" if t1.references else "trusted" if trust else "unverified" if unverified else None
    return ImportResult(t1.name, files, configs, checked, budget, t1.notes)


def _why_illegal(case: Case, config: dict[str, Any]) -> str | None:
    """Return why the default, with these values changed, is illegal, or None if it is legal."""
    variant = case.manifest.variants["main"]
    try:
        make_plan(case, Candidate(variant, {**variant.default, **config}))
    except IllegalConfig as illegal:
        return f"is illegal: {illegal}"
    return None


def _manifest_text(document: dict[str, Any]) -> str:
    """Return a manifest as YAML, with a line for each tensor, param and condition."""

    def lines(mapping: dict[str, Any], indent: str) -> list[str]:
        found = []
        for key, value in mapping.items():
            if value and key in ("problem", "tensors", "scalars", "params", "defines"):
                found += [f"{indent}{key}:", *(f"{indent}  {yaml_text.pair(*pair)}" for pair in value.items())]
            elif key in ("variants", "main"):
                found += [f"{indent}{key}:", *lines(value, indent + "  ")]
            elif key == "require":
                found += [f"{indent}{key}:", *(f"{indent}  - {yaml_text.scalar(rule)}" for rule in value)]
            else:
                found.append(indent + yaml_text.pair(key, value))
        return found

    return "\n".join(["# yaml-language-server: $schema=kernel.schema.json", *lines(document, ""), ""])
