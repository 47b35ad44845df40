"""This module finds a source's kernels, and the constants that each could be tuned by."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from clang.cindex import Cursor, CursorKind, TypeKind

from kernelctl.adopt.cuda.signature import DTYPES, Constant, CudaSignature, Declaration
from kernelctl.adopt.cuda.tokens import Tokens, closing, expand, integer, split, text_of
from kernelctl.adopt.cuda.translation_unit import TranslationUnit, children, file_of, is_invalid
from kernelctl.compiler.sources import MAX_FILE_BYTES
from kernelctl.errors import InputError, unknown
from kernelctl.files import read_input

_FUNCTIONS = (CursorKind.FUNCTION_DECL, CursorKind.FUNCTION_TEMPLATE)
_TYPE_PARAMETERS = (CursorKind.TEMPLATE_TYPE_PARAMETER, CursorKind.TEMPLATE_TEMPLATE_PARAMETER)
_RECORDS = (CursorKind.STRUCT_DECL, CursorKind.CLASS_DECL, CursorKind.CLASS_TEMPLATE)
_ARRAYS = (TypeKind.CONSTANTARRAY, TypeKind.INCOMPLETEARRAY, TypeKind.DEPENDENTSIZEDARRAY)
_QUALIFIER = re.compile(r"\b(?:const|volatile|struct|enum|__restrict__|__restrict|__grid_constant__)\b")
_MAX_ARRAY_MEMBER = 16  # elements


class CudaSource:
    """A `CudaSource` is a parsed file of CUDA C++. Headers that are missing only leave their names unknown."""

    def __init__(
        self, text: str, path: Path = Path("source.cu"), include: Sequence[Path] = (), defines: Sequence[str] = ()
    ) -> None:
        """Parse a text. Its own includes are sought beside `path` and in `include`. `defines` are as for -D."""
        self._path, self._unit = path, TranslationUnit(text, path, include, defines)
        self._functions = [each for each in self._unit.declarations if each.kind in _FUNCTIONS]
        self._variables = {each.spelling: each for each in self._unit.declarations if each.kind == CursorKind.VAR_DECL}
        self._kernels: dict[str, Cursor] = {}
        for function in self._functions:
            if "global" in _annotations(function) and children(function, CursorKind.COMPOUND_STMT):
                self._kernels.setdefault(_qualified_name(function), function)

    @classmethod
    def read(cls, path: Path, include: Sequence[Path] = (), defines: Sequence[str] = ()) -> "CudaSource":
        """Return the parsed contents of a file."""
        return cls(read_input(path, MAX_FILE_BYTES).decode(errors="replace"), path, include, defines)

    def kernels(self) -> dict[str, CudaSignature]:
        """Return the kernels that the source and its headers define, by their qualified names."""
        return {name: self._signature(name) for name in self._kernels}

    def kernel(self, entry: str | None = None) -> CudaSignature:
        """Return the kernel of a name, with or without its namespaces and template arguments, or else the only one."""
        if not self._kernels:
            raise InputError(f"{self._path}: found no definition of a __global__ function")
        if entry is None:
            own = [name for name, cursor in self._kernels.items() if file_of(cursor) == self._unit.main]
            matches = own or list(self._kernels)
        elif (wanted := entry.partition("<")[0].strip().removeprefix("::")) in self._kernels:
            matches = [wanted]
        elif not (matches := [name for name in self._kernels if name.endswith(f"::{wanted}")]):
            raise InputError(f"{self._path}: {unknown('kernel', wanted, self._kernels)}")
        if len(matches) > 1:
            raise InputError(f"{self._path}: choose a kernel with --entry: {', '.join(matches)}")
        return self._signature(matches[0])

    def defining_file(self, kernel: CudaSignature) -> Path | None:
        """Return the file that defines a kernel of this name, or None if the source has no such kernel."""
        return Path(file_of(self._kernels[kernel.name])).resolve() if kernel.name in self._kernels else None

    def tunables(self, kernel: CudaSignature) -> dict[str, Constant]:
        """Return the integer macros and constants that a kernel uses, of those in its own file or under #ifndef."""
        found, home = {}, file_of(self._kernels[kernel.name])
        for name in self.names_used(kernel):
            value = integer(" ".join(self.definition(name) or ""))
            if value is not None and name not in (each.name for each in (*kernel.template, *kernel.parameters)):
                file = file_of(self._unit.macros.get(name) or self._variables[name])
                is_default = name in self._unit.macros and self._is_tested(name, file)
                if is_default or file == home:
                    found[name] = Constant(value, is_default)
        return found

    def unset_switches(self) -> list[str]:
        """Return the names whose value an #if of the file reads although nothing defines them, so that they are 0."""
        names = self._reported(r"'([A-Za-z]\w*)' is not defined, evaluates to 0", self._unit.main)
        return [name for name in names if not self._is_tested(name, self._unit.main)]

    def missing_headers(self) -> list[str]:
        """Return the headers that were not found, which include those of the system and the toolkit."""
        return self._reported(r"'(.+)' file not found.*")

    def is_used_as_value(self, name: str) -> bool:
        """Return whether the source uses a name that it does not declare as a value, not as a type or a function."""
        if name in self._reported(r"(?:unknown type name|no template named) '(\w+)'.*"):
            return False
        files = {self._unit.main, *map(file_of, self._kernels.values())}
        code = [word for file in files for word in self.expanded(self._unit.file_code(file))]
        after = {following for word, following in pairwise(code) if word == name}
        return not any(word in ("(", "::", ".", "->", "[", "=") or word.isidentifier() for word in after - {"for"})

    def type_named(self, name: str) -> Declaration | None:
        """Return what a struct's name or a global alias stands for, or None if the name is neither."""
        return self._declaration(self._unit.types[name]) if name in self._unit.types else None

    def has_constructor(self, type_name: str) -> bool:
        """Return whether one of the source's own structs has a constructor that takes arguments."""
        name = type_name.partition("<")[0].rpartition("::")[2]
        records = (each for each in self._unit.declarations if each.kind in _RECORDS and each.spelling == name)
        members = (member for each in records for member in children(each, CursorKind.CONSTRUCTOR, *_FUNCTIONS))
        constructors = (each for each in members if each.spelling.partition("<")[0] == name)
        return any(children(each, CursorKind.PARM_DECL) for each in constructors)

    def declares_beside(self, kernel: CudaSignature, type_name: str) -> bool:
        """Return whether a kernel's own namespace declares a type."""
        wanted = kernel.name.removesuffix(kernel.short_name) + type_name
        return any(each.spelling == type_name and _qualified_name(each) == wanted for each in self._unit.declarations)

    def constant_arrays(self, kernel: CudaSignature) -> list[tuple[Declaration, int]]:
        """Return each `__constant__` variable that a kernel reads and the host must fill, with its length."""
        cursors = [self._variables[name] for name in self.names_used(kernel) if name in self._variables]
        return [
            (replace(self._declaration(each), name=_qualified_name(each)), _length(each))
            for each in cursors
            if "constant" in _annotations(each) and "=" not in self._unit.code(each)
        ]

    def names_used(self, kernel: CudaSignature) -> list[str]:
        """Return the names in a kernel, and in the macros, constants and functions that it uses."""
        names = dict.fromkeys(self._unit.code(self._kernels[kernel.name]))
        pending = list(names)
        for name in pending:
            macro, variable = self._unit.macro(name), self._variables.get(name)
            cursors = [*self._functions_by_name.get(name, ()), *([variable] if variable else [])]
            words = [*(macro.body if macro else ()), *(word for each in cursors for word in self._unit.code(each))]
            new = dict.fromkeys(word for word in words if word not in names)
            names |= new
            pending += new
        return [name for name in names if name.isidentifier()]

    def definition(self, name: str) -> list[str] | None:
        """Return the tokens that a macro or a global constant stands for, or None if the name is neither."""
        if macro := self._unit.macro(name):
            return macro.body if macro.parameters is None else None
        variable = self._variables.get(name)
        code = self._unit.code(variable) if variable and variable.type.is_const_qualified() else []
        return code[code.index(name) + 2 :] if name in code and code[-1] != name and "=" in code else None

    def expanded(self, tokens: Tokens, keep: Collection[str] = ()) -> list[str]:
        """Return tokens with the source's macros expanded, except those to `keep`."""
        return expand(tokens, lambda name: None if name in keep else self._unit.macro(name))

    def body(self, kernel: CudaSignature, keep: Collection[str] = ()) -> list[str]:
        """Return the tokens of a kernel's body, with macros expanded."""
        code = self.expanded(self._unit.code(self._kernels[kernel.name]), keep)
        return code[code.index("{") :] if "{" in code else []

    def parameters_of(self, function: str) -> list[Declaration]:
        """Return the parameters of the first function of a name, or none if there is no such function."""
        cursors = self._functions_by_name.get(function, [])[:1]
        return [self._declaration(each) for cursor in cursors for each in children(cursor, CursorKind.PARM_DECL)]

    def users(self, kernel: CudaSignature, keep: Collection[str] = ()) -> list[list[str]]:
        """Return the tokens of each function that names a kernel, with macros expanded, and last the whole file's."""
        home = file_of(self._kernels[kernel.name])
        files = {file_of(each) for each in self._functions}
        files = {self._unit.main, *(each for each in files if kernel.short_name.encode() in self._unit.contents(each))}
        hosts = [each for each in self._functions if file_of(each) in files and "global" not in _annotations(each)]
        codes = (self.expanded(self._unit.code(each), keep) for each in hosts)
        whole = [word for file in dict.fromkeys([home, self._unit.main]) for word in self._unit.file_code(file)]
        return [*(code for code in codes if kernel.short_name in code), self.expanded(whole, keep)]

    @cached_property
    def _functions_by_name(self) -> dict[str, list[Cursor]]:
        found: dict[str, list[Cursor]] = {}
        for function in self._functions:
            found.setdefault(function.spelling, []).append(function)
        return found

    def _reported(self, pattern: str, file: str | None = None) -> list[str]:
        """Return what a pattern's group matches in libclang's messages, about one file or all."""
        matches = (re.fullmatch(pattern, text) for where, text in self._unit.messages() if file in (None, where))
        return list(dict.fromkeys(found[1] for found in matches if found))

    def _is_tested(self, macro: str, file: str) -> bool:
        """Return whether a file asks if a macro is defined."""
        return bool(re.search(rb"(?:ifn?def|defined)[\s(]+%s\b" % macro.encode(), self._unit.contents(file)))

    def _signature(self, name: str) -> CudaSignature:
        cursor = self._kernels[name]
        template = children(cursor, *_TYPE_PARAMETERS, CursorKind.TEMPLATE_NON_TYPE_PARAMETER)
        notes = _annotations(cursor)
        return CudaSignature(
            name,
            [self._declaration(each) for each in template],
            [self._declaration(each) for each in children(cursor, CursorKind.PARM_DECL)],
            text_of(split(self.lex(notes["launch_bounds"]))[0]) if notes.get("launch_bounds") else None,
            notes.get("cluster") or None,
        )

    @staticmethod
    def lex(expression: str) -> list[str]:
        """Return the tokens of a short expression that a signature holds as text."""
        return re.findall(r"\d[\w.']*|\w+|::|<<|>>|[<>=!]=|&&|\|\||\S", expression)

    def _declaration(self, cursor: Cursor) -> Declaration:
        code = self._unit.code(cursor)
        if cursor.kind == CursorKind.PARM_DECL and (rest := self._unit.code_after(cursor, 64))[:1] == ["="]:
            code += split(rest[: closing(["(", *rest], 0) - 1])[0]  # libclang leaves out a default that has an error
        equals = code.index("=") if "=" in code else len(code)
        name, default = cursor.spelling, text_of(code[equals + 1 :]) or None
        if cursor.kind in _TYPE_PARAMETERS:
            return Declaration(name, "typename", default=default)
        stars, element = 0, cursor.type
        while True:
            known = element.get_canonical() if "type-parameter" not in element.get_canonical().spelling else element
            if known.kind != TypeKind.POINTER and known.kind not in _ARRAYS:
                break
            stars, element = stars + 1, known.get_pointee() if known.kind == TypeKind.POINTER else known.element_type
        record = known.get_declaration()
        if is_invalid(cursor) or (record.kind != CursorKind.STRUCT_DECL and is_invalid(element.get_declaration())):
            written = [word for word in self.expanded(code[:equals]) if word not in (name, "typedef")]
            spelled = " ".join(_QUALIFIER.sub("", text_of([word for word in written if word != "*"])).split())
            # An error in a default argument also makes a parameter invalid, although its type is known.
            named = (cursor.kind == CursorKind.PARM_DECL and self.type_named(spelled)) or Declaration("", spelled)
            is_const = "const" in " ".join(written).partition("*")[0].split()
            return Declaration(name, named.type, named.stars + written.count("*"), is_const, default, named.members)
        if record.kind == CursorKind.ENUM_DECL and cursor.kind != CursorKind.TEMPLATE_NON_TYPE_PARAMETER:
            known = record.enum_type.get_canonical()
        spelled = " ".join(_QUALIFIER.sub("", known.spelling).split())
        is_const = "const" in cursor.type.get_canonical().spelling.partition("*")[0].split("<")[0].split()
        declaration = Declaration(name, spelled, stars, is_const, default)
        if cursor.kind == CursorKind.FIELD_DECL and cursor.type.kind == TypeKind.CONSTANTARRAY:
            count, item = _length(cursor), replace(declaration, name="", stars=max(stars - 1, 0))
            fits = count <= _MAX_ARRAY_MEMBER and cursor.type.element_type.kind not in _ARRAYS
            return Declaration(name, f"{spelled}[{count}]", members=(item,) * count if fits else None)
        if spelled in DTYPES or record.kind not in (CursorKind.STRUCT_DECL, CursorKind.CLASS_DECL):
            return declaration
        if stars and cursor.kind == CursorKind.FIELD_DECL:  # it may point to its own struct
            return declaration
        fields = children(record, CursorKind.FIELD_DECL) if is_invalid(record) else list(known.get_fields())
        is_plain = not children(record, CursorKind.CXX_BASE_SPECIFIER) and not any(f.is_bitfield() for f in fields)
        return replace(declaration, members=tuple(map(self._declaration, fields)) if fields and is_plain else None)


def _annotations(cursor: Cursor) -> dict[str, str]:
    """Return the CUDA attributes of a declaration, as prelude.h marks them, each with its arguments."""
    words = (each.spelling.partition(" ") for each in children(cursor, CursorKind.ANNOTATE_ATTR))
    return {name: arguments for name, _, arguments in words}


def _qualified_name(cursor: Cursor) -> str:
    names = [cursor.spelling]
    while cursor := cursor.semantic_parent:
        names += [cursor.spelling] if cursor.kind == CursorKind.NAMESPACE and cursor.spelling else []
    return "::".join(reversed(names))


def _length(cursor: Cursor) -> int:
    """Return how many elements a variable has in all its dimensions."""
    length, array = 1, cursor.type.get_canonical()
    while array.kind == TypeKind.CONSTANTARRAY:
        length, array = length * array.element_count, array.element_type
    return length
