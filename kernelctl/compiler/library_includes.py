"""This module keeps the macros of a kernel's tunables out of libraries' headers, where the same names may be in use.

An #include that enters a library is redirected to a wrapper, which undefines the macros and then defines them again.
NVRTC has no `#pragma push_macro`.
"""

import os
from collections.abc import Mapping
from typing import NamedTuple

from kernelctl.compiler.source_lines import Line
from kernelctl.compiler.sources import ROOT


class Wrapper(NamedTuple):
    """A `Wrapper` is a header that does what one #include does, without some macros."""

    number: int
    include: Line
    line_number: int
    macros: tuple[str, ...]

    @property
    def name(self) -> str:
        """Return the header's name in the snapshot."""
        return f"{ROOT}without_tunables/{self.number}"

    def text(self, values: Mapping[str, str]) -> bytes:
        """Return the header's text. An error about the #include names the place where the source has it."""
        before = after = ""
        for macro in self.macros:
            mark = f"KC_HIDDEN_{self.number}_{macro}"
            before += f"#ifdef {macro}\n#undef {macro}\n#define {mark}\n#endif\n"
            after += f"#ifdef {mark}\n#undef {mark}\n#undef {macro}\n#define {macro} {values[macro]}\n#endif\n"
        file = os.fsencode(self.include.file).replace(b"\\", b"\\\\").replace(b'"', b'\\"')
        include = b'#line %d "%s"\n#include %s\n' % (self.line_number, file, self.include.text.encode("latin-1"))
        return before.encode() + include + after.encode()


def included_by(line: Line) -> str | None:
    """Return the name of the header that a line includes, or None if it is no #include, or a macro gives the name."""
    return line.text[1:-1] if line.keyword == "include" and line.text[:1] in ('"', "<") else None
