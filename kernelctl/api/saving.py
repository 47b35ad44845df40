"""This module saves a defined kernel as a folder and tables that stand on their own."""

import json
import os
import re
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from kernelctl.api.manifest_files import PathKind, map_paths
from kernelctl.compiler.request import RequestBuilder, compiler_for
from kernelctl.errors import InputError, KernelctlError, reading_input
from kernelctl.files import KERNELS, digest, write_atomically
from kernelctl.runtime.entry_check import check_entry
from kernelctl.runtime.kernel_store import KernelStore
from kernelctl.runtime.verified_check import describe_config
from kernelctl.spec import yaml_text
from kernelctl.spec.document import IDENTIFIER, DocValue
from kernelctl.spec.manifest.hook_dependencies import hook_dependencies
from kernelctl.spec.manifest.model import Candidate, Hook, Manifest, Variant
from kernelctl.spec.manifest.reader import FILE_NAME, load_manifest
from kernelctl.spec.plan import units_of
from kernelctl.spec.tables.folders import folder_to_write, table_path
from kernelctl.spec.tables.rejection import Rejection
from kernelctl.spec.tables.table import Table, load_table, read_table
from kernelctl.spec.tables.verified import VerifiedConfig, read_verified, verified_path
from kernelctl.spec.tables.writer import TableWriter
from kernelctl.wording import agreeing, counted

RECORD = ".saved.json"  # the hash of each file that `save` wrote, so that it never replaces another
RECORD_FORMAT = 1
_NO_REFERENCE = '''def reference():
    """Take the inputs by name, as NumPy arrays, and return a dict of the outputs."""
    raise NotImplementedError(
        "every winner of this kernel was wrong at some size, so none can stand in for its reference; "
        "write one here, or pass one to kernelctl.tune"
    )
'''


def save_kernel(store: KernelStore, folder: Path, tables: Path | None, name: str | None) -> list[Path]:
    """Write a kernel's folder and tables, and return the files. Whatever is refused, is refused before any write."""
    name = name or re.sub(r"[ .-]", "_", folder.resolve().name)
    if not IDENTIFIER.fullmatch(name):
        raise InputError(f"{folder}: the folder names the kernel, so it needs letters, digits and underscores")
    earlier = _earlier_save(folder)
    with tempfile.TemporaryDirectory() as trial:
        _write(Path(trial), _files(store.manifest, list(store.tables), name))
        manifest = load_manifest(trial)
        renamed = [read_table(manifest, DocValue(t.to_json() | {"kernel": name}, t.file)) for t in store.tables]
        _check_current(manifest, renamed)
        own = list({table.gpu.name: table for table in reversed(renamed)}.values())
        writers = [TableWriter(manifest, table_path(folder_to_write(tables), t.gpu.name, name), t.gpu) for t in own]
        tuned_into = {Path(table.file).resolve() for table in store.tables}
        for writer in writers:
            if os.path.lexists(writer.path) and not earlier and writer.path.resolve() not in tuned_into:
                raise InputError(f"{writer.path} is the table of another kernel named {name}; nothing was written")
        saved = [
            _still_true(writer.read(), table, folder, manifest) for writer, table in zip(writers, own, strict=True)
        ]
    files = _files(store.manifest, [*store.tables, *saved], name)
    for relative, data in files.items():
        if os.path.lexists(path := folder / relative) and _hash(path) not in (digest(data), earlier.get(relative)):
            raise InputError(f"{path} already exists, and is not as `save` wrote it; nothing was written")

    changed = {relative: data for relative, data in files.items() if _hash(folder / relative) != digest(data)}
    written = earlier | {relative: digest(data) for relative, data in changed.items()}
    _write(folder, changed | {RECORD: json.dumps({"format": RECORD_FORMAT, "files": written}, indent=1).encode()})
    for writer, table, kept in zip(writers, own, saved, strict=True):
        cleared = [each for each in writer.read().rejected if each not in kept.rejected]
        writer.merge(table.entries, table.batch_invariant, table.rejected, cleared)
        for model in reversed(table.models):
            writer.add_model(model, table.batch_invariant)
        writer.add_verified(read_verified(manifest, Path(table.file)).values())
        _warn_if_stale(folder, writer.path)
    records = filter(Path.exists, (verified_path(writer.path) for writer in writers))
    return [*(folder / relative for relative in files), *records, *(writer.path for writer in writers)]


def _files(manifest: Manifest, tables: list[Table], name: str) -> dict[str, bytes]:
    """Return the contents of the saved folder, by relative path."""
    named: dict[PathKind, list[Path]] = {"source": [], "include": [], "hook": []}

    def note(path: str, kind: PathKind) -> str:
        named[kind].append(Path(path).resolve())
        return path

    map_paths(manifest.document, note)
    code = {*named["source"], *_headers(manifest)}
    copies = _Layout(named["source"], named["include"], code)
    places = {path: copies.place(path) for path in code}
    for hook in named["hook"]:
        modules = hook_dependencies(Hook(hook, "")).own_modules.values()
        places |= {path: path.relative_to(hook.parent) for path in (hook, *modules) if path.is_relative_to(hook.parent)}
    with reading_input():
        files = {str(place): path.read_bytes() for path, place in sorted(places.items())}
    if len(files) < len(places):
        raise InputError(f"{manifest.name}: two of its files have the same name, so they cannot share a folder")

    def moved(path: str, kind: PathKind) -> str:
        place = copies.place(Path(path).resolve()) if kind == "include" else places[Path(path).resolve()]
        return str(place) if any(Path(each).is_relative_to(place) for each in files) else "."

    document = map_paths(manifest.document, moved) | {"name": name}
    entries = [entry for table in tables for entry in table.all_entries if entry.checked == "reference"]
    if entries and isinstance(manifest.reference, Candidate):
        wrong = {each.candidate for table in tables for each in table.rejected}
        if trusted := next((entry.candidate for entry in entries if entry.candidate not in wrong), None):
            document["reference"] = {"variant": trusted.variant.name, "trust": dict(trusted.config)}
        else:
            document["reference"], files["reference.py"] = "reference.py:reference", _NO_REFERENCE.encode()
    return files | {FILE_NAME: yaml_text.block(document).encode()}


def _headers(manifest: Manifest) -> set[Path]:
    """Return the files that the kernel's sources include, but for the toolkit's and kernelctl's own."""
    references = [each for each in (manifest.reference, manifest.peer_reference) if isinstance(each, Variant)]
    choices, requests = {name: manifest.problem[name].choices[0] for name in manifest.choices}, RequestBuilder()
    return {
        path
        for variant in (*manifest.variants.values(), *references)
        for unit in units_of(manifest, Candidate(variant, variant.default), choices, variant.targets[0])
        for path in requests(unit).sources.paths.values()
        if not path.is_relative_to(KERNELS / "include")
    }


class _Layout:
    """A `_Layout` says where each source and header goes in a saved folder, so that every #include still finds it."""

    def __init__(self, sources: list[Path], includes: list[Path], files: Iterable[Path]) -> None:
        homes = [source.parent for source in sources]
        apart = [each for each in dict.fromkeys(includes) if not any(home.is_relative_to(each) for home in homes)]
        near = [file.parent for file in files if not any(map(file.is_relative_to, apart))]
        self._base = Path(os.path.commonpath([*homes, *near, *(each for each in includes if each not in apart)]))
        outside = [each for each in apart if not each.is_relative_to(self._base)]
        self._outside = {each: Path(f"include{index or ''}") for index, each in enumerate(outside)}

    def place(self, path: Path) -> Path:
        """Return the place of a file or an include folder, relative to the saved folder."""
        root = min(filter(path.is_relative_to, self._outside), key=lambda each: len(each.parts), default=self._base)
        return self._outside.get(root, Path()) / path.relative_to(root)


def _check_current(manifest: Manifest, tables: list[Table]) -> None:
    """Raise an error unless the copied sources build to the cubins that were timed."""
    requests = RequestBuilder()
    for entry in (entry for table in tables for entry in table.all_entries):
        if fault := check_entry(manifest, entry, requests.build, compiler_for).fault:
            raise KernelctlError(
                f"{manifest.name}: the winner for {entry} no longer holds: {fault}. If a source was edited after "
                "tuning, tune again; nothing was written"
            )


def _warn_if_stale(folder: Path, path: Path) -> None:
    """Warn if a table has entries from an earlier save that the saved sources no longer build."""
    manifest, requests = load_manifest(folder / FILE_NAME), RequestBuilder()
    entries = load_table(manifest, path, keep_outdated=True).entries
    if stale := [entry for entry in entries if check_entry(manifest, entry, requests.build, compiler_for).fault]:
        which = counted(len(stale), "earlier entry is stale:", "earlier entries are stale, such as")
        them = agreeing(len(stale), "it", "them")
        message = f"{path}: {which} {stale[0]}; tune {them} again, or delete {them}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def _earlier_save(folder: Path) -> dict[str, str]:
    """Return the hashes of the files that earlier saves wrote into a folder."""
    if not os.path.lexists(folder / RECORD):
        return {}
    record = DocValue.read(folder / RECORD)
    record.check_format(RECORD_FORMAT)
    return record.fields(["format", "files"])["files"].pairs()


def _hash(path: Path) -> str:
    with suppress(OSError):
        return digest(path.read_bytes()) if path.is_file() else ""
    return ""


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    for relative, data in files.items():
        write_atomically(folder / relative, data)


def _still_true(old: Table, new: Table, folder: Path, manifest: Manifest) -> Table:
    """Return those entries and rejections of a saved table that hold for the manifest which is about to be saved.

    A rejection goes if its config has changed or has now passed there, unless an old entry still has that config.
    """
    requests, keys = RequestBuilder(), {entry.key for entry in new.entries}
    left = [entry for entry in old.entries if entry.key not in keys]
    passed = [(entry.candidate, entry.problem) for entry in new.entries]

    @cache
    def saved_manifest() -> Manifest:
        return load_manifest(folder / FILE_NAME)

    def build_of(rejection: Rejection, of: Manifest) -> VerifiedConfig | None:
        config = Candidate(of.variants[rejection.candidate.variant.name], rejection.candidate.config)
        return describe_config(of, config, rejection.problem, old.gpu.target, False, requests.build)

    def holds(each: Rejection) -> bool:
        if any(entry.candidate == each.candidate for entry in left):
            return True
        if each.cause == "no_reference" or (not each.padding and (each.candidate, each.problem) in passed):
            return False
        with suppress(InputError, KeyError):  # the saved folder may be gone, or be of another variant or other params
            return build_of(each, saved_manifest()) == build_of(each, manifest)
        return True

    fresh = tuple(each for each in left if not check_entry(manifest, each, requests.build, compiler_for).fault)
    return replace(old, entries=fresh, rejected=tuple(filter(holds, old.rejected)), models=())
