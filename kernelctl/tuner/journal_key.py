"""This module lists what a journaled verdict depends on, besides the config."""

import hashlib
import uuid
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import naming_file
from kernelctl.measure.case_data import case_data_of
from kernelctl.spec.manifest.hook_dependencies import hook_dependencies, verification_hooks
from kernelctl.spec.manifest.model import Candidate, Manifest, Variant
from kernelctl.spec.plan import IllegalConfig, make_plan, units_of
from kernelctl.spec.problem import Case

_JUDGING_KEYS = {"tensors", "scalars", "inputs", "reference", "tolerance", "work"}
# Files are read once in each run, which its pool stands for.
_read_in_run: WeakKeyDictionary[CompilerPool, dict[Manifest, list[object]]] = WeakKeyDictionary()


def verification_inputs(case: Case, pool: CompilerPool) -> list[object]:
    """Return all that decides whether an output is right: the inputs, the reference and the tolerance."""
    manifest = case.manifest
    parts: list[object] = [{key: value for key, value in manifest.document.items() if key.lower() in _JUDGING_KEYS}]
    if manifest not in (known := _read_in_run.setdefault(pool, {})):
        known[manifest] = _python_inputs(manifest)
    parts += known[manifest]
    parts += [case.padding] if case.padding else []
    if data := case_data_of(manifest):
        parts.append(data.digest(case.problem))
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


def _python_inputs(manifest: Manifest) -> list[object]:
    """Return the hashes of the hooks, of what they import and of their data, and the versions of their libraries.

    If some import is computed, the result is unique, so no other run shares it.
    """
    parts: list[object] = [_hash(path) for path in manifest.data]
    for hook in verification_hooks(manifest):
        found = hook_dependencies(hook)
        files = found.own_modules | found.other_modules | found.named_files
        parts += [_hash(hook.file), *sorted((name, _hash(path)) for name, path in files.items())]
        parts += sorted(found.libraries.items())
        if not found.is_complete:
            parts.append(uuid.uuid4().hex)
    return parts


def _hash(path: Path) -> str:
    with naming_file(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
