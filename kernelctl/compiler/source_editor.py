"""This module edits a snapshot so that the manifest's value of a name wins over the source's, and spares libraries.

A `#define`, a constant or a type alias of that name gets the manifest's value. A directive that would undo the value is
replaced with an #error. Only the preprocessor knows which branches are taken, so no edit has an effect outside its own.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from kernelctl.compiler.declarations import Declaration, find_declarations
from kernelctl.compiler.library_includes import Wrapper, included_by
from kernelctl.compiler.source_lines import Line, in_reading_order, reachable, without_strings
from kernelctl.compiler.sources import Snapshot
from kernelctl.files import digest
from kernelctl.spec.plan import CONSTEXPR

OVERRIDE_ERROR = "the source overrides "

# The files that all see a macro or all do not: an include folder's or a single one, and whether they are a library.
_Group = tuple[str, bool]


class _Edit(NamedTuple):
    """An `_Edit` replaces a span of a file. Its text is made from the value of `name`, and is None for no change."""

    start: int
    end: int
    name: str  # empty for an edit that leaves the cache key as it is
    text: Callable[[str], str | None]


@dataclass
class _Edits:
    """`_Edits` holds all that is done to a snapshot for one set of names, whatever their values."""

    by_file: dict[str, list[_Edit]] = field(default_factory=lambda: defaultdict(list))
    wrappers: list[Wrapper] = field(default_factory=list)
    declared: set[str] = field(default_factory=set)  # the names that the source declares, and that need no macro


class SourceEditor:
    """A `SourceEditor` prepares one snapshot for each config."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._files = {snapshot.name: snapshot.text, **snapshot.headers}
        self._edits: dict[object, _Edits] = {}

    def edited(
        self, defines: Sequence[str], tunables: Collection[str], in_entry: Collection[str]
    ) -> tuple[Snapshot, tuple[str, ...]]:
        """Return the snapshot for a config, and those of its definitions that must still come before the source.

        `tunables` are hidden from libraries. `in_entry` are the names whose values are the entry's template arguments.
        """
        spelled = dict(define.partition("=")[::2] for define in defines)
        if (key := (*spelled, None, *tunables, None, *in_entry)) not in self._edits:
            self._edits[key] = _EditFinder(self._snapshot, self._lines, spelled, tunables, in_entry).edits
        edits, files, changes = self._edits[key], dict(self._files), []
        values = {name.removeprefix(CONSTEXPR): " ".join(value.split()) for name, value in spelled.items()}
        for file, own in edits.by_file.items():
            for start, end, name, make_text in sorted(own, key=lambda edit: -edit.start):
                if (text := make_text(values.get(name, ""))) is not None:
                    lines = b"\n" * files[file].count(b"\n", start, end)
                    files[file] = files[file][:start] + text.encode() + lines + files[file][end:]
                    changes += [(file, start, text)] if name else []
        files |= {wrapper.name: wrapper.text(values) for wrapper in edits.wrappers}
        # The wrappers of the toolkit's headers follow from the snapshot and the definitions, which are both in the key.
        hash_ = digest(repr([self._snapshot.hash, changes])) if changes else self._snapshot.hash
        kept = [each for each in defines if each.partition("=")[0].removeprefix(CONSTEXPR) not in edits.declared]
        main = files.pop(self._snapshot.name)
        return replace(self._snapshot, text=main, headers=files, hash=hash_), tuple(kept)

    @cached_property
    def _lines(self) -> list[Line]:
        return in_reading_order(self._snapshot)


class _EditFinder:
    """An `_EditFinder` works out the edits for one set of names."""

    def __init__(
        self,
        snapshot: Snapshot,
        lines: list[Line],
        spelled: Mapping[str, str],
        tunables: Collection[str],
        in_entry: Collection[str],
    ) -> None:
        self.edits = _Edits()
        self._snapshot, self._tunables, self._in_entry = snapshot, tunables, in_entry
        self._files = {snapshot.name: snapshot.text, **snapshot.headers}
        self._macros = {name for name in spelled if not name.startswith(CONSTEXPR)}
        self._lines = list(reachable(lines, self._macros))
        self._by_file: dict[str, list[tuple[Line, bool]]] = defaultdict(list)
        for line, is_certain in self._lines:
            self._by_file[line.file].append((line, is_certain))
        self._code: dict[str, str] = {}
        self._hidden: dict[str, set[_Group]] = {}  # for each tunable, the groups that do not see its macro
        self._all_directives = [line for line in lines if line.keyword]
        for name in spelled:
            self._edit_name(name.removeprefix(CONSTEXPR))
        self._wrap_includes([name for name in tunables if name in self._macros])

    def _edit_name(self, name: str) -> None:
        word = re.compile(rf"\b{re.escape(name)}\b")
        needle = name.encode()
        files = [file for file, text in self._files.items() if needle in text and word.search(self._code_of(file))]
        directives = [line for line in self._all_directives if name in line.text and word.search(line.text)]
        found = [(file, each) for file in files for each in find_declarations(self._code_of(file), name)]
        hidden = self._hide(name, files, directives, found) if name in self._tunables else set()
        spared = hidden & self._snapshot.libraries
        self._edit_directives(name, word, spared)
        needs_macro = any(_needs_macro(line, word) for line in directives if line.file not in spared)
        for file, declaration in found:
            is_parameter = declaration.kind == "parameter"
            if file in self._snapshot.libraries or (is_parameter and name not in self._in_entry):
                continue
            if file in hidden and file in self._snapshot.folders and not is_parameter and name not in self._in_entry:
                self._refuse_declaration(file, declaration, name)
            elif not is_parameter:
                self._edit_declaration(file, declaration, name)
            if not needs_macro and self._is_certain(file, declaration.start):
                self.edits.declared.add(name)

    def _hide(
        self, name: str, files: list[str], directives: list[Line], found: list[tuple[str, Declaration]]
    ) -> set[str]:
        """Hide a tunable from libraries, and from folders that use it for a parameter. Return those files.

        A folder that asks the preprocessor about the name is meant to be configured by it, so that sees the macro.
        """
        snapshot, group = self._snapshot, self._group
        mentioning = {*files, *(line.file for line in directives)}
        groups = {group(file) for file in mentioning if file in snapshot.libraries}
        groups |= {group(file) for file, each in found if each.kind == "parameter" and file != snapshot.name}
        groups -= {group(line.file) for line in directives if line.keyword.startswith(("if", "elif"))}
        users = {file for file in mentioning if group(file) not in groups}
        self._hidden[name] = {each for each in groups if not users & self._reached_from(each)}
        return {file for file in mentioning if group(file) in self._hidden[name]}

    def _group(self, file: str) -> _Group:
        return self._snapshot.folders.get(file, file), file in self._snapshot.libraries

    def _reached_from(self, group: _Group) -> set[str]:
        """Return a group's files and all that they include, which would not see a macro that is hidden from it."""
        reached: set[str] = set()
        pending = [file for file in self._files if self._group(file) == group]
        while pending:
            if (file := pending.pop()) not in reached:
                reached.add(file)
                pending += filter(None, (included_by(line) for line, _ in self._by_file[file]))
        return reached

    def _edit_directives(self, name: str, word: re.Pattern[str], spared: Collection[str]) -> None:
        """Give each #define of the name the manifest's value, and refuse the directives that would undo it."""
        for index, (line, _) in enumerate(self._lines):
            if line.keyword not in ("define", "undef") or not word.match(line.text) or line.file in spared:
                continue
            body, edits = line.text[len(name) :], self.edits.by_file[line.file]
            if line.keyword == "undef":
                if name in self._macros and self._is_used_after(index, word):
                    edits.append(_refusal(line, name, "remove that line, or rename one of the two"))
            elif body[:1].isspace():
                start = line.offset + len(name)
                edits.append(_Edit(start, start + len(body), name, _unless_equal(body)))
            else:  # it is tested with #ifdef, or takes arguments
                refusal = _refusal(
                    line, name, f"it has no value to tune, so put it inside #ifndef {name}, or remove it"
                )
                edits.append(refusal._replace(text=_unless_empty(refusal.text, body)))

    def _is_used_after(self, index: int, word: re.Pattern[str]) -> bool:
        """Return whether a name appears after its #undef, other than to be defined again."""
        lines, undef = self._lines, self._lines[index][0]
        later = self._all_directives[self._all_directives.index(undef) + 1 :]
        upcoming = next((line for line in later if line.keyword != "undef" and word.search(line.text)), None)
        if upcoming and upcoming.keyword != "define":
            return True
        for line, _ in lines[index + 1 :]:
            if line.keyword == "define" and word.match(line.text):
                return False
            if line.keyword != "undef" and word.search(without_strings(line.text)):
                return True
        return False

    def _edit_declaration(self, file: str, declaration: Declaration, name: str) -> None:
        """End the macro where the source declares its name, and make the manifest's value the initialiser."""
        code, start, end = self._code_of(file), declaration.start, declaration.end
        text = f"\n#undef {name}\n#line {self._line_number(file, start)}\n{name} = "
        if declaration.is_auto:
            text += f"(decltype({' '.join(code[start + len(name) : end].split()).removeprefix('=').strip('{}')}))"
        edits = self.edits.by_file[file]
        edits.append(_Edit(start, end, name, lambda value: text + value))
        if declaration.kind == "constant":
            after = code.index(";", end) + 1
            edits.append(_Edit(after, after, name, lambda value: _holds(name, value)))

    def _refuse_declaration(self, file: str, declaration: Declaration, name: str) -> None:
        """Refuse a constant in a folder that also has parameters of its name, which may or may not be a library's."""
        remedy = "if it is a library's, name it with -isystem in `flags`, and otherwise rename one of the two"
        error = f"{OVERRIDE_ERROR}the manifest's {name} in a folder that also has a parameter {name}; {remedy}"
        text = f'\n#line {self._line_number(file, declaration.start)}\n#error "{error}"\n'
        self.edits.by_file[file].append(_Edit(declaration.start, declaration.start, name, _constant(text)))

    def _wrap_includes(self, names: list[str]) -> None:
        """Redirect each #include that leads from a file that sees some of these macros to one that must not."""
        for line in self._all_directives:
            if header := included_by(line):
                is_own = header in self._files
                seen = [name for name in names if self._group(line.file) not in self._hidden[name]]
                if macros := tuple(name for name in seen if not is_own or self._group(header) in self._hidden[name]):
                    wrappers = self.edits.wrappers
                    wrappers.append(Wrapper(len(wrappers), line, self._line_number(line.file, line.offset), macros))
                    text = _constant(f'"{wrappers[-1].name}"' + f" /* {' '.join(macros)} */" * is_own)
                    edit = _Edit(line.offset, line.offset + len(line.text), macros[0] if is_own else "", text)
                    self.edits.by_file[line.file].append(edit)

    def _code_of(self, file: str) -> str:
        """Return a file's text, with all but its reachable code blank."""
        if file not in self._code:
            pieces, end = [], 0
            for line, _ in self._by_file[file]:
                if not line.keyword:
                    pieces += [" " * (line.offset - end), line.text]
                    end = line.offset + len(line.text)
            self._code[file] = without_strings("".join(pieces))
        return self._code[file]

    def _is_certain(self, file: str, offset: int) -> bool:
        """Return whether no #if of a file can leave out the code at an offset."""
        return next(is_certain for line, is_certain in reversed(self._by_file[file]) if line.offset <= offset)

    def _line_number(self, file: str, offset: int) -> int:
        """Return the number of the line at an offset. A source's lines are counted from after its pre-includes."""
        return self._files[file][:offset].rpartition(b"#line 1\n")[2].count(b"\n") + 1


def _needs_macro(line: Line, word: re.Pattern[str]) -> bool:
    """Return whether a directive depends on the name being a macro, and does not just pass the name on."""
    return line.keyword != "define" or bool(word.match(line.text))


def _holds(name: str, value: str) -> str | None:
    """Return an assertion that a constant's type did not cut a number short, or None if the value is no number."""
    if not re.match(r"-?[0-9]", value):
        return None
    is_integer = value.lstrip("-").isdecimal()
    condition = f"{name} == {value}" if is_integer else f"(decltype({name}))0.5 != 0"
    if is_integer and not 0 <= int(value) < 1 << 63:  # `==` may convert a side to unsigned, which hides a changed sign
        condition += f" && ({name} > 0) == {str(int(value) > 0).lower()}"
    return f' static_assert({condition}, "the source gives {name} a type that cannot hold the tuned value");'


def _constant(text: str) -> Callable[[str], str]:
    return lambda _: text


def _unless_equal(body: str) -> Callable[[str], str | None]:
    return lambda value: None if value == " ".join(body.split()) else f" {value}"


def _unless_empty(make_text: Callable[[str], str | None], body: str) -> Callable[[str], str | None]:
    return lambda value: make_text(value) if value or body else None


def _refusal(line: Line, name: str, remedy: str) -> _Edit:
    error = f'error "{OVERRIDE_ERROR}the manifest\'s {name} with #{line.keyword}; {remedy}"'
    return _Edit(line.keyword_offset, line.keyword_offset + len(line.keyword), name, _constant(error))
