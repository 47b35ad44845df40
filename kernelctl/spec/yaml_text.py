"""This module reads and writes YAML, with the scalars of version 1.2, no duplicate keys, and a bounded size."""

import math
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from kernelctl.errors import InputError
from kernelctl.files import read_input
from kernelctl.spec.number_lists import ambiguous_comma

MAX_BYTES = 8 << 20
MAX_DEPTH = 32
MAX_ALIASED = 100_000  # values that aliases may add to a file

# PyYAML follows YAML 1.1, where `on` is true, `010` is 8 and `1e-3` is text.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"(?i:true|false)",
    "int": r"[-+]?(0[xX][0-9a-fA-F]{1,16}|[0-9][0-9_]{0,30})",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}
_TAG = "tag:yaml.org,2002:"
_RESOLVERS = {None: [(_TAG + tag, re.compile(f"(?:{form})$")) for tag, form in _SCALARS.items()]}
_MAYBE_GROUPED = re.compile(rb"[0-9](,[0-9]{3}|\.000)")
_POINT_GROUPED = re.compile(r"[1-9][0-9]{0,2}\.000")
_CONFLICT = re.compile(rb"^(<{7}|>{7})( |\r?$)", re.MULTILINE)


class _Loader(yaml.CSafeLoader):
    yaml_implicit_resolvers: ClassVar[Any] = _RESOLVERS  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"duplicate key {key.value!r}", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        return int(node.value.replace("_", ""), 16 if "x" in node.value.lower() else 10)


class _Dumper(yaml.CSafeDumper):
    yaml_implicit_resolvers: ClassVar[Any] = _RESOLVERS  # type: ignore[misc]

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_real(self, value: float) -> yaml.ScalarNode:
        """Write infinity as a number that overflows, since `.inf` would be read back as text."""
        text = repr(value).replace("inf", "1e999")
        return self.represent_scalar(_TAG + "float", text) if math.isinf(value) else self.represent_float(value)


_Loader.add_constructor(_TAG + "int", _Loader.construct_integer)
_Dumper.add_representer(float, _Dumper.represent_real)


def load(path: Path, has_sizes: bool = False) -> Any:
    """Return the value in a YAML file. `has_sizes` says that its numbers are sizes, which people write as 16,384."""
    data = read_input(path, MAX_BYTES)
    if marker := _CONFLICT.search(data):
        line = data.count(b"\n", 0, marker.start()) + 1
        raise InputError(f"{path}: line {line}: merge-conflict marker; keep one side's entries")
    try:
        _check_limits(data)
        if _MAYBE_GROUPED.search(data):
            _check_separators(data, has_sizes)
        return yaml.load(data, _Loader)
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line if error.problem_mark else 0
        # The lines themselves, escaped, since the cause is often a tab or a no-break space there or just above.
        near = b"\n".join(data.splitlines()[max(number - 1, 0) : number + 1]).decode(errors="replace")
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise InputError(f"{path}: line {number + 1}: {problem}, near {near[:120]!r}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path}: not YAML in UTF-8: {str(error).splitlines()[0]}") from None


def line(value: object) -> str:
    """Return a mapping or a list as YAML on one line."""
    return yaml.dump(value, Dumper=_Dumper, default_flow_style=True, sort_keys=False, width=1 << 30).strip()


def block(value: object) -> str:
    """Return a document as YAML in block style, with each list or mapping of scalars on one line."""
    return yaml.dump(value, Dumper=_Dumper, default_flow_style=None, sort_keys=False, width=120, allow_unicode=True)


def pair(key: str, value: object) -> str:
    """Return `key: value` as one line of a block mapping."""
    return f"{scalar(key)}: {line(value) if isinstance(value, list | dict) else scalar(value)}"


def scalar(value: object) -> str:
    """Return a scalar as YAML, quoted only if a block needs it to be."""
    return yaml.dump([value], Dumper=_Dumper, default_flow_style=False, width=1 << 30)[2:].strip()


def _check_separators(data: bytes, has_sizes: bool) -> None:
    """Refuse numbers that may have thousands separators. YAML reads [4,096] as 4 and 96, and 4.000 as 4."""
    runs: list[list[Any]] = []  # plain scalars with nothing but a comma between them
    for event in yaml.parse(data, _Loader):
        if isinstance(event, yaml.ScalarEvent) and not event.style:
            end = runs[-1][-1].end_mark if runs else None
            start: Any = event.start_mark
            if end and (end.line, end.column + 1) == (start.line, start.column):
                runs[-1].append(event)
            else:
                runs.append([event])
    previous = ""
    for run in runs:
        text = ",".join(event.value for event in run)
        problem = ambiguous_comma(text, has_sizes) if len(run) > 1 else None
        if has_sizes and _POINT_GROUPED.fullmatch(text) and previous.lower() != "weight":
            problem = f"the point in {text} may be a thousands separator; write {text.replace('.', '')} or {text[:-4]}"
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=run[0].start_mark)
        previous = run[-1].value


def _check_limits(data: bytes) -> None:
    """Refuse deep nesting, aliases that expand too far and unknown tags, before anything is built from the document."""
    sizes: dict[str | None, int] = {}
    open_nodes: list[tuple[str | None, int]] = []
    total = aliased = 0
    for event in yaml.parse(data, _Loader):
        problem = None
        if isinstance(event, yaml.ScalarEvent):
            total += 1
            sizes[event.anchor] = 1
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, total))
            total += 1
            if len(open_nodes) > MAX_DEPTH:
                problem = f"nested deeper than the limit of {MAX_DEPTH}"
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_nodes.pop()
            sizes[anchor] = total - start
        elif isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 0)
            aliased += sizes.get(event.anchor, 0)
            if any(anchor == event.anchor for anchor, _ in open_nodes):
                problem = f"the alias {event.anchor!r} contains itself"
            elif aliased > MAX_ALIASED:
                problem = f"aliases expand past the limit of {MAX_ALIASED:,} values"
        if (tag := getattr(event, "tag", None)) and not _fits_tag(event, tag):
            problem = f"the tag {tag.replace(_TAG, '!!')} is not supported on this value"
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


def _fits_tag(event: yaml.Event, tag: str) -> bool:
    """Return whether an explicit tag is one of YAML's core types, and the value is of that type."""
    name = tag.removeprefix(_TAG)
    if isinstance(event, yaml.ScalarEvent):
        return name in ("!", "str") or (name in _SCALARS and bool(re.fullmatch(_SCALARS[name], event.value)))
    return name in ("!", "map" if isinstance(event, yaml.MappingStartEvent) else "seq")
