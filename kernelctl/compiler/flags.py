"""This module picks out those of a variant's flags that name headers, so that a snapshot can cover the headers."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from kernelctl.errors import InputError

# NVRTC's spellings, then Clang's. A path follows directly, after `=` or a space, or as the next flag.
_FOLDER = r"-I|--include-path|--include-directory(?:-after)?|--system-include|-isystem|-iquote|-idirafter"
_FILE = r"--pre-include|--?include|--?imacros"
_PATH_FLAG = re.compile(rf"(?:(?P<folder>{_FOLDER})|{_FILE})\s*=?\s*(?P<path>.*)", re.DOTALL)
# These read files that no snapshot holds: more options, precompiled headers, or folders passed to a later stage.
_UNTRACKED = re.compile(
    r"(?:^|[\s,=])(?:@|-optf\b|--?options-file|--?use[-_]pch|-include-pch|--?(?:i?sysroot|iwithprefix|config)\b)"
    r"|^(?:-Xcudafe|-Xclang|-Xpreprocessor|-Wp)\b.*(?:include|[\s,=]-I)"
)


class Flags(NamedTuple):
    """`Flags` holds a variant's flags, sorted by kind and each kind in its order."""

    folders: tuple[str, ...]
    pre_includes: tuple[str, ...]
    options: tuple[str, ...]  # all the others, which go to the compiler as they are
    system_folders: tuple[str, ...] = ()  # those of `folders` that are named as libraries'


def split_flags(flags: Sequence[str]) -> Flags:
    """Return the flags sorted by kind. Raise InputError for one that reads a file that the cache cannot track."""
    folders: list[str] = []
    pre_includes: list[str] = []
    options: list[str] = []
    system_folders: list[str] = []
    remaining = iter(flags)
    for flag in remaining:
        if not flag.lstrip().startswith("-D") and _UNTRACKED.search(flag.strip()):
            raise InputError(
                f"flags: {flag!r} reads files that the cache cannot track; "
                "list options in `flags`, and folders of headers in `include`"
            )
        if not (found := _PATH_FLAG.fullmatch(flag.strip())):
            options.append(flag)
        elif path := found["path"] or next(remaining, "").strip():
            (folders if found["folder"] else pre_includes).append(path)
            system_folders += [path] if "system" in (found["folder"] or "") else []
        else:
            raise InputError(f"flags: {flag!r} needs a path")
    return Flags(tuple(folders), tuple(pre_includes), tuple(options), tuple(system_folders))
