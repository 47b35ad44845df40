"""This module finds the comments in a table's text, so that rewriting the table can keep them."""

import json
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

_LINE_BREAK = re.compile("\r\n|[\n\r\x85\u2028\u2029]")

Owner = tuple[str, int | None]  # a top-level key, and the index of a row if it is one of a list's
END: Owner = ("", None)


@dataclass
class Comments:
    """`Comments` holds the comments of one row or one key of the header."""

    above: list[str] = field(default_factory=list)
    beside: list[str] = field(default_factory=list)


def find_comments(data: bytes) -> dict[Owner, Comments]:
    """Return the comments of valid YAML. One belongs to the row or key that it is in, or else to the next."""
    if b"#" not in data:
        return {}
    text = data.decode(json.detect_encoding(data))
    extents = list(_extents(yaml.compose(text, yaml.CSafeLoader)))
    last_lines = [last for _, _, last in extents]
    found: dict[Owner, Comments] = defaultdict(Comments)
    for number, comment, follows_code in _comments(text):
        index = bisect_left(last_lines, number)
        owner, first, _ = extents[index] if index < len(extents) else (END, number + 1, 0)
        (found[owner].beside if follows_code and first <= number else found[owner].above).append(comment)
    return dict(found)


def _extents(root: Any) -> Iterator[tuple[Owner, int, int]]:
    """Yield each key and row, in order, with its first and last line."""
    last = 0
    for key, value in root.value:
        is_list = isinstance(value, yaml.SequenceNode)
        parts: list[tuple[int | None, Any, Any]] = [(None, key, key if is_list else value)]
        parts += [(index, row, row) for index, row in enumerate(value.value if is_list else ())]
        for index, start, end in parts:
            last = max(last, _last_line(end))  # an alias has the place of its anchor
            yield (key.value.casefold(), index), start.start_mark.line, last


def _last_line(node: yaml.Node) -> int:
    """Return a node's last line. A block's own end mark lies after the comments that follow it."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style and node.value:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return int(node.end_mark.line)


def _comments(text: str) -> Iterator[tuple[int, str, bool]]:
    """Yield each comment's line number and text, and whether code comes before it on the line."""
    code_ends: dict[int, float] = {}  # by line, the column where the last token ends
    for token in yaml.scan(text, yaml.CSafeLoader):
        start, end = token.start_mark, token.end_mark
        code_ends |= dict.fromkeys(range(start.line, end.line), float("inf"))
        code_ends[end.line] = max(code_ends.get(end.line, 0), end.column)
    for number, line in enumerate(_LINE_BREAK.split(text)):
        start = line.find("#", int(min(code_ends.get(number, 0), len(line))))
        if start >= 0:
            yield number, line[start:].rstrip(), bool(line[:start].strip())
