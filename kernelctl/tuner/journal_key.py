"""This module lists what a journaled verdict depends on, besides the config."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.pool import CompilerPool
from kernelctl.files import digest
from kernelctl.spec.manifest.model import Candidate, Hook, Variant
from kernelctl.spec.plan import IllegalConfig, make_plan, units_of
from kernelctl.spec.problem import Case

_JUDGING_KEYS = {"tensors", "scalars", "inputs", "reference", "tolerance", "work"}


def verification_inputs(case: Case, pool: CompilerPool) -> list[object]:
    """All that decides whether an output is right: inputs, reference and tolerance."""
    manifest = case.manifest
    parts: list[object] = [{key: value for key, value in manifest.document.items() if key.lower() in _JUDGING_KEYS}]
    hooks = [manifest.inputs, manifest.reference, *(tensor.fill for tensor in manifest.tensors.values())]
    parts += _python_hashes(hook.file for hook in hooks if isinstance(hook, Hook))
    reference = manifest.reference
    if isinstance(reference, Candidate):
        with suppress(IllegalConfig):
            parts.append(make_plan(case, reference).hash)
    if isinstance(reference, Variant | Candidate):
        judge = Candidate(reference, {}) if isinstance(reference, Variant) else reference
        for unit in units_of(manifest, judge, case.problem, case.gpu.target):
            built = pool.build(unit)
            parts.append(built.hash if isinstance(built, Cubin) else built.reason)
    return parts


def _python_hashes(files: Iterable[Path]) -> list[str]:
    """Of the files, and of the modules beside them that they mention."""
    hashes: dict[Path, str] = {}
    pending = list(files)
    while pending:
        if (file := pending.pop()) not in hashes:
            text = file.read_bytes()
            hashes[file] = digest(text)
            imports = b" ".join(re.findall(rb"^\s*(?:from|import) .*", text, re.MULTILINE)).decode(errors="replace")
            pending += [path for path in file.parent.glob("*.py") if path.stem in re.findall(r"\w+", imports)]
    return sorted(hashes.values())
