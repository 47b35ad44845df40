"""This module takes a snapshot of a source and of every header that it includes.

The compiler reads the snapshot, not the disk. So the cache key covers exactly the bytes that were compiled, even if a
file is saved during a run, and no path reaches a cubin.
"""

import codecs
import os
import re
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from kernelctl.compiler.standard_headers import NEEDED_BY
from kernelctl.files import KERNELS, digest, read_input

# Every name in a snapshot starts with a folder that does not exist, so that NVRTC finds nothing beside the source.
ROOT = "@/"
MAX_FILE_BYTES = 256 << 20

_GAP = rb"(?:[ \t\f\v]|\\\r?\n|/\*(?:[^*\n]|\*(?!/))*+\*/)*+"  # what may stand between the words of a directive
_DIRECTIVE = rb"^" + _GAP + rb"(?:#|%:)" + _GAP
_INCLUDE = re.compile(
    rb"(?P<before>(?:" + _DIRECTIVE + rb"include(?P<next>_next)?|__has_include[ \t]*\()" + _GAP + rb")"
    rb'(?P<quote>["<])(?P<name>[^">\n\0]+)[">]',
    re.MULTILINE,
)
_COMPUTED_INCLUDE = re.compile(
    rb"(?:"
    + _DIRECTIVE
    + rb"include(?:_next)?\b|^[ \t]*#[ \t]*(?:el)?if\b.*__has_include[ \t]*\()"
    + _GAP
    + rb"[A-Za-z_]",
    re.MULTILINE,
)
_MACRO_LINE = re.compile(_DIRECTIVE + rb"(?:define|include)\b(?!" + _GAP + rb'["<])(?:.*\\\r?\n)*.*', re.MULTILINE)
_PATH_LIKE = re.compile(r'"([^"\n\0]+)"|<([^<>\s\0]+)>|(?<![\w./+-])([\w./+-]+\.[A-Za-z]\w*)')
_LIBRARIES = {"cutlass", "cute", "cub", "thrust", "ATen", "c10", "Eigen", "boost"}  # by the top folder of their headers
_HEADER_SUFFIXES = {".h", ".hh", ".hpp", ".cuh", ".inc", ".inl", ".cu"}


@dataclass(frozen=True)
class Snapshot:
    """A `Snapshot` holds a source and its headers, with each #include rewritten to name one of those headers."""

    name: str
    text: bytes
    headers: dict[str, bytes]
    hash: str  # also covers the toolkit's headers that they include
    paths: Mapping[str, Path] = field(default_factory=dict)  # of the files that were read from the disk, by name
    folders: Mapping[str, str] = field(default_factory=dict)  # for each file that is in an include folder, that folder
    libraries: frozenset[str] = frozenset()  # those of these files that are known to be a library's


@dataclass(frozen=True)
class HeaderSearch:
    """A `HeaderSearch` says where the headers of a source come from."""

    folders: Sequence[Path]  # the user's, searched after the source's own
    toolkit: tuple[Path, ...]  # searched next
    supplied: Mapping[str, str]  # the text of generated headers and stand-ins, used for names found nowhere else
    pre_includes: Sequence[str] = ()  # included before the source's first line
    named_in_macros: Collection[str] = ()  # what `paths_in` finds in the macros that the build defines
    system_folders: Collection[Path] = ()  # those of `folders` that hold libraries


def take_snapshot(source: Path, search: HeaderSearch) -> Snapshot:
    """Return a snapshot of the source. It has the headers of every branch of an #if, taken or not."""
    return _SnapshotBuilder(source, search).build()


def paths_in(macros: Iterable[str]) -> frozenset[str]:
    """Return the words in these macros that may name a header, for an `#include MACRO`."""
    return frozenset("".join(groups) for macro in macros for groups in _PATH_LIKE.findall(macro))


class _SnapshotBuilder:
    """A `_SnapshotBuilder` follows the includes of one source, and reads each file once."""

    def __init__(self, source: Path, search: HeaderSearch) -> None:
        self._source, self._search = source, search
        self._roots = [_resolve(folder) for folder in (source.parent, *search.folders, KERNELS / "include")]
        self._names: dict[Path, str] = {}
        self._unread: deque[Path] = deque()
        self._files: dict[str, bytes] = {}
        self._toolkit_headers: set[Path] = set()

    def build(self) -> Snapshot:
        main = self._add(_resolve(self._source))
        computing: list[Path] = []  # the folders of the files that have an `#include MACRO`
        words = set(self._search.named_in_macros)
        while self._unread:
            path = self._unread.popleft()
            text = re.sub(rb"\r(?!\n)", b"\n", _read(path))
            if self._names[path] == main and self._search.pre_includes:
                text = (
                    b"".join(b'#include "%s"\n' % os.fsencode(n) for n in self._search.pre_includes)
                    + b"#line 1\n"
                    + text
                )
            self._files[self._names[path]] = self._redirect_includes(text, path.parent)
            words |= paths_in(map(os.fsdecode, _MACRO_LINE.findall(text)))
            if _COMPUTED_INCLUDE.search(text):
                if not computing:
                    self._add_every_header()
                computing.append(path.parent)
            if computing and not self._unread:
                self._add_named_headers(words, list(dict.fromkeys([*computing, *self._roots])))

        hashes = [f"{name} {digest(text)}" for name, text in sorted(self._files.items())]
        hashes += sorted(_toolkit_hash(header, self._search.toolkit) for header in self._toolkit_headers)
        paths = {name: path for path, name in self._names.items()}
        text = self._files.pop(main)
        return Snapshot(main, text, self._files, digest(os.fsencode("\n".join(hashes))), paths, *self._origins(main))

    def _origins(self, main: str) -> tuple[dict[str, str], frozenset[str]]:
        """Return the include folder of each header that is in one, and the headers that are libraries'."""
        folders, libraries = {}, set()
        system = set(map(_resolve, self._search.system_folders))
        for path, name in self._names.items():
            root = max(filter(path.is_relative_to, self._roots), key=lambda each: len(each.parts), default=None)
            if name == main or not root:
                continue
            if root in system or path.relative_to(root).parts[0] in _LIBRARIES:
                libraries.add(name)
            if name in libraries or root not in (self._roots[0], self._roots[-1]):
                folders[name] = str(root)
        return folders, frozenset(libraries)

    def _add(self, path: Path) -> str:
        """Queue a file to be read, if it is new, and return its name in the snapshot."""
        if path not in self._names:
            # The innermost root names a file, so that the name is the same wherever the project lies.
            inside = [path.relative_to(root) for root in self._roots if path.is_relative_to(root)]
            name = ROOT + str(min(inside, key=lambda relative: len(relative.parts), default=path.name))
            self._names[path] = f"{name}~{len(self._names)}" if name in self._names.values() else name
            self._unread.append(path)
        return self._names[path]

    def _redirect_includes(self, text: bytes, folder: Path) -> bytes:
        """Return the text of a file in this folder, with its includes naming the snapshot's headers."""

        def redirect(found: re.Match[bytes]) -> bytes:
            folders = [folder, *self._roots] if found["quote"] == b'"' else self._roots
            if found["next"]:
                own = max((i for i, root in enumerate(self._roots[:-1]) if folder.is_relative_to(root)), default=-1)
                folders = self._roots[own + 1 :]
            name = self._add_header(os.fsdecode(found["name"]), folders, folder)
            return (
                b'%s"%s"' % (found["before"].replace(b"include_next", b"include"), os.fsencode(name))
                if name
                else found[0]
            )

        return _INCLUDE.sub(redirect, text)

    def _add_header(self, spelled: str, folders: Sequence[Path], includer: Path) -> str | None:
        """Return the snapshot's name for a header, or None if it is the toolkit's or does not exist."""
        supplied = self._search.supplied
        if path := _locate(spelled, folders):
            return self._add(path)
        if path := _locate(spelled, self._search.toolkit):
            self._toolkit_headers.add(path)
            self._files |= {name: supplied[name].encode() for name in NEEDED_BY.get(spelled, ()) if name in supplied}
        elif spelled in supplied:
            name = f"{ROOT}supplied/{spelled}"
            self._files[name] = self._redirect_includes(supplied[spelled].encode(), includer)
            return name
        return None

    def _add_every_header(self) -> None:
        """Add all the headers under the roots, by their relative names, since `#include MACRO` may name any."""
        for root in reversed(self._roots):
            for header in sorted(root.rglob("*")):
                if header.suffix in _HEADER_SUFFIXES and header != self._source and os.path.isfile(header):  # noqa: PTH113
                    self._add_alias(str(header.relative_to(root)), self._add(_resolve(header)))

    def _add_named_headers(self, words: set[str], folders: Sequence[Path]) -> None:
        """Add the files that macros name, whatever their suffix and wherever they are."""
        for word in sorted(words - self._files.keys()):
            if name := self._add_header(word, folders, folders[0]):
                self._add_alias(word, name)

    def _add_alias(self, spelled: str, name: str) -> None:
        self._files[spelled] = b'#include "%s"\n' % os.fsencode(name)


def _read(path: Path) -> bytes:
    return read_input(path, MAX_FILE_BYTES).removeprefix(codecs.BOM_UTF8)


def _resolve(path: Path) -> Path:
    """Return a path without links. Unlike Path.resolve(), this leaves a loop of links for the reader to report."""
    return Path(os.path.realpath(path))


def _locate(name: str, folders: Sequence[Path]) -> Path | None:
    """Return the first file of this name in the folders. Path.is_file() would raise for a name that is too long."""
    return next((_resolve(folder / name) for folder in folders if os.path.isfile(folder / name)), None)  # noqa: PTH113


@cache
def _toolkit_header(path: Path, toolkit: tuple[Path, ...]) -> tuple[str, list[Path]]:
    """Return the hash of one of the toolkit's headers, and the headers that it includes."""
    text = _read(path)
    names = [os.fsdecode(found["name"]) for found in _INCLUDE.finditer(text)]
    return digest(text), [found for name in names if (found := _locate(name, [path.parent, *toolkit]))]


@cache
def _toolkit_hash(header: Path, toolkit: tuple[Path, ...]) -> str:
    """Return the hash of one of the toolkit's headers and of all that it includes."""
    hashes: dict[Path, str] = {}
    pending = [header]
    while pending:
        if (path := pending.pop()) not in hashes:
            hashes[path], included = _toolkit_header(path, toolkit)
            pending += included
    return digest(" ".join(sorted(hashes.values())))
