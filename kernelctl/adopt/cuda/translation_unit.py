"""This module runs libclang on a source, and gives the declarations, macros and tokens that it finds.

No system header is read: prelude.h declares what signatures need. So parsing is quick and needs no toolkit, and it goes
on past the names that it does not know.
"""

import ctypes
import os
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from clang import cindex
from clang.cindex import Cursor, CursorKind, SourceLocation, SourceRange, TokenKind

from kernelctl.adopt.cuda.tokens import Macro
from kernelctl.errors import InputError
from kernelctl.files import KERNELS

_PRELUDE = str(Path(__file__).with_name("prelude.h"))
_OPTIONS = [
    *("-x", "cuda", "--cuda-host-only", "-nocudainc", "-nocudalib", "-nostdinc", "-std=c++20", "-include", _PRELUDE),
    *("-Xclang", "-fno-recovery-ast"),  # recovering from errors crashes libclang on some templates
    *("-ferror-limit=0", "-fno-spell-checking", "-Wno-everything", "-Wundef", "-D__CUDA_ARCH__=900"),
]
_KEEP_GOING = 0x200  # CXTranslationUnit_KeepGoing: a missing header is not fatal
_SCOPES = (CursorKind.NAMESPACE, CursorKind.LINKAGE_SPEC, CursorKind.UNEXPOSED_DECL)
_TYPES = (
    CursorKind.TYPEDEF_DECL,
    CursorKind.TYPE_ALIAS_DECL,
    CursorKind.STRUCT_DECL,
    CursorKind.CLASS_DECL,
    CursorKind.CLASS_TEMPLATE,
)
_DIRECTIVE = re.compile(rb"^[ \t]*#(?:.*\\\r?\n)*.*", re.MULTILINE)


class _RangeList(ctypes.Structure):
    _fields_ = (("count", ctypes.c_uint), ("ranges", ctypes.POINTER(SourceRange)))


class _Token(NamedTuple):
    offset: int
    text: str
    is_code: bool  # false in a directive, and in a branch of an #if that is not taken


class TranslationUnit:
    """A `TranslationUnit` is a parsed source, with the headers of its own project."""

    def __init__(self, text: str, path: Path, include: Sequence[Path], defines: Sequence[str]) -> None:
        self.main = str(path.absolute())
        data = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")).encode(errors="replace")
        self._contents = {self.main: data}
        self._tokens: dict[str, list[_Token]] = {}
        folders = [path.parent, *include, KERNELS / "include"]
        options = [*_OPTIONS, *(f"-I{each.absolute()}" for each in folders), *(f"-D{each}" for each in defines)]
        flags = _KEEP_GOING | cindex.TranslationUnit.PARSE_DETAILED_PROCESSING_RECORD
        try:
            self._unit = cindex.TranslationUnit.from_source(self.main, options, [(self.main, data)], flags)
        except (cindex.TranslationUnitLoadError, UnicodeError):
            raise InputError(f"{path}: libclang cannot parse this file") from None
        found = list(_outside_functions(self._unit.cursor))
        self.types = {each.spelling: each for each in found if each.kind in _TYPES}
        self.declarations = [each for each in found if file_of(each) not in ("", _PRELUDE)]
        self.macros = {each.spelling: each for each in self.declarations if each.kind == CursorKind.MACRO_DEFINITION}

    def messages(self) -> list[tuple[str, str]]:
        """Return the file and the text of each error and warning."""
        return [(file_of(each), each.spelling) for each in self._unit.diagnostics]

    def contents(self, file: str) -> bytes:
        """Return the bytes of one of the files."""
        if file not in self._contents:
            self._contents[file] = Path(file).read_bytes()
        return self._contents[file]

    def code(self, cursor: Cursor) -> list[str]:
        """Return the tokens of a declaration that reach the compiler, with its macros not expanded."""
        return [token.text for token in self._tokens_in(cursor) if token.is_code]

    def code_after(self, cursor: Cursor, count: int) -> list[str]:
        """Return up to `count` of the tokens that follow a declaration."""
        tokens = self._tokens_of(file_of(cursor))
        start = bisect_left(tokens, (cursor.extent.end.offset,))
        return [token.text for token in tokens[start : start + count] if token.is_code]

    def file_code(self, file: str) -> list[str]:
        """Return the tokens of a whole file that reach the compiler, with its macros not expanded."""
        return [token.text for token in self._tokens_of(file) if token.is_code]

    def macro(self, name: str) -> Macro | None:
        """Return the last definition of a macro, or None if there is none."""
        if name not in self.macros or not (tokens := self._tokens_in(self.macros[name])):
            return None
        body = [token.text for token in tokens[1:]]
        if body[:1] != ["("] or tokens[1].offset != tokens[0].offset + len(name) or ")" not in body:
            return Macro(None, body)
        end = body.index(")")
        return Macro([word for word in body[1:end] if word.isidentifier()], body[end + 1 :])

    def _tokens_in(self, cursor: Cursor) -> list[_Token]:
        tokens, extent = self._tokens_of(file_of(cursor)), cursor.extent
        return tokens[bisect_left(tokens, (extent.start.offset,)) : bisect_left(tokens, (extent.end.offset,))]

    def _tokens_of(self, file: str) -> list[_Token]:
        if file not in self._tokens:
            self._tokens[file] = list(self._tokenize(file)) if file else []
        return self._tokens[file]

    def _tokenize(self, name: str) -> Iterator[_Token]:
        data, file = self.contents(name), self._unit.get_file(name)
        is_code = bytearray(b"\1" * (len(data) + 1))
        skipped = _library().clang_getSkippedRanges(self._unit, file)
        spans = [(each.start.offset, each.end.offset) for each in skipped.contents.ranges[: skipped.contents.count]]
        _library().clang_disposeSourceRangeList(skipped)
        for start, end in [*spans, *(found.span() for found in _DIRECTIVE.finditer(data))]:
            is_code[start:end] = bytes(end - start)
        whole = SourceRange.from_locations(*(SourceLocation.from_offset(self._unit, file, n) for n in (0, len(data))))
        for token in self._unit.get_tokens(extent=whole):
            if token.kind != TokenKind.COMMENT:
                start, end = (extent := token.extent).start.offset, extent.end.offset
                yield _Token(start, re.sub(r"\\\r?\n", "", os.fsdecode(data[start:end])), bool(is_code[start]))


def file_of(item: Any) -> str:
    """Return the name of the file that a cursor or a diagnostic is in, or "" for what is built in."""
    file = item.location.file
    return str(file.name) if file else ""


def is_invalid(cursor: Cursor) -> bool:
    """Return whether a declaration has an error, such as a type that is not known. libclang reads that as `int`."""
    return bool(_library().clang_isInvalidDeclaration(cursor))


def children(cursor: Cursor, *kinds: CursorKind) -> list[Cursor]:
    """Return a cursor's children of these kinds. The bindings raise on asking for a kind that they lack."""
    wanted = {kind.value for kind in kinds}
    return [child for child in cursor.get_children() if child._kind_id in wanted]


def _outside_functions(scope: Cursor) -> Iterator[Cursor]:
    """Yield the functions, variables, types and macros of a scope and of its namespaces."""
    kinds = (CursorKind.FUNCTION_DECL, CursorKind.FUNCTION_TEMPLATE, CursorKind.VAR_DECL, CursorKind.MACRO_DEFINITION)
    for cursor in children(scope, *kinds, *_TYPES, *_SCOPES):
        yield from _outside_functions(cursor) if cursor.kind in _SCOPES else [cursor]


@cache
def _library() -> Any:
    """Return libclang, with the functions declared that its Python bindings leave out."""
    library = cindex.conf.lib
    library.clang_getSkippedRanges.argtypes = [cindex.TranslationUnit, cindex.File]
    library.clang_getSkippedRanges.restype = ctypes.POINTER(_RangeList)
    library.clang_disposeSourceRangeList.restype = None
    library.clang_isInvalidDeclaration.argtypes = [Cursor]
    return library
