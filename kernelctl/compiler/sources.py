"""A snapshot of a source and all that it includes.

The compiler reads the snapshot, not the disk. So the cache key covers exactly the bytes that were compiled, even if a
file is saved mid-run, and no path reaches a cubin.
"""

import codecs
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kernelctl.compiler.backends import nvrtc
from kernelctl.compiler.standard_headers import NEEDED_BY, STAND_INS
from kernelctl.errors import InputError
from kernelctl.files import KERNELS, digest

# Every name in a snapshot starts with a folder that does not exist, so that NVRTC finds nothing beside the source.
ROOT = "@/"
_INCLUDE = re.compile(rb'(^[ \t]*#[ \t]*include[ \t]*|__has_include[ \t]*\([ \t]*)(["<])([^">\n]+)[">]', re.MULTILINE)
_COMPUTED = re.compile(rb"^[ \t]*#[ \t]*include[ \t]+[A-Za-z_]", re.MULTILINE)
_HEADER_SUFFIXES = {".h", ".hh", ".hpp", ".cuh", ".inc", ".inl", ".cu"}


@dataclass(frozen=True)
class Snapshot:
    name: str
    text: bytes
    headers: dict[str, bytes]
    hash: str


def take_snapshot(source: Path, include: Sequence[Path], generated: Mapping[str, str]) -> Snapshot:
    roots = [folder.resolve() for folder in (source.parent, *include, KERNELS / "include")]
    names: dict[Path, str] = {}
    pending: list[Path] = []
    files: dict[str, bytes] = {}
    toolkit_headers: set[Path] = set()

    def name_of(path: Path) -> str:
        if path not in names:
            # The innermost root names a file, so that the name is the same wherever the project lies.
            inside = [path.relative_to(root) for root in roots if path.is_relative_to(root)]
            name = ROOT + str(min(inside, key=lambda relative: len(relative.parts), default=path.name))
            names[path] = f"{name}~{len(names)}" if name in names.values() else name
            pending.append(path)
        return names[path]

    def redirect(found: re.Match[bytes], beside: Path) -> bytes:
        spelled = os.fsdecode(found[3])
        if path := _locate(spelled, [beside, *roots] if found[2] == b'"' else roots):
            return found[1] + b'"' + name_of(path).encode() + b'"'
        if path := _locate(spelled, nvrtc.include_folders()):
            toolkit_headers.add(path)
            files.update({name: STAND_INS[name].encode() for name in NEEDED_BY.get(spelled, ())})
        elif (supplied := generated.get(spelled, STAND_INS.get(spelled))) is not None:
            name = f"{ROOT}supplied/{spelled}"
            files[name] = _INCLUDE.sub(lambda inner: redirect(inner, beside), supplied.encode())
            return found[1] + b'"' + name.encode() + b'"'
        return found[0]

    main = name_of(source.resolve())
    has_all = False
    while pending:
        path = pending.pop(0)
        text = _read(path)
        files[names[path]] = _INCLUDE.sub(lambda found: redirect(found, path.parent), text)  # noqa: B023
        if not has_all and _COMPUTED.search(text):
            # `#include MACRO` may name any header, so all go in, under the names that the macro would give.
            has_all = True
            for root in reversed(roots):
                for header in sorted(p for p in root.rglob("*") if p.suffix in _HEADER_SUFFIXES and p != source):
                    files[str(header.relative_to(root))] = f'#include "{name_of(header.resolve())}"\n'.encode()

    hashes = [f"{name} {digest(text)}" for name, text in sorted(files.items())]
    hashes += sorted(_toolkit_hash(header) for header in toolkit_headers)
    return Snapshot(main, files.pop(main), files, digest("\n".join(hashes)))


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _locate(name: str, folders: Sequence[Path]) -> Path | None:
    return next(((folder / name).resolve() for folder in folders if (folder / name).is_file()), None)


@cache
def _toolkit_header(path: Path) -> tuple[str, list[Path]]:
    text = _read(path)
    folders = [path.parent, *nvrtc.include_folders()]
    return digest(text), [found for _, _, name in _INCLUDE.findall(text) if (found := _locate(name.decode(), folders))]


@cache
def _toolkit_hash(header: Path) -> str:
    hashes: dict[Path, str] = {}
    pending = [header]
    while pending:
        if (path := pending.pop()) not in hashes:
            hashes[path], included = _toolkit_header(path)
            pending += included
    return digest(" ".join(sorted(hashes.values())))
