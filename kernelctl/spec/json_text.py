"""This module reads JSON with the same care as YAML: a bounded size, no duplicate keys, and errors that say where."""

import json
from pathlib import Path
from typing import Any

from kernelctl.errors import InputError
from kernelctl.files import read_input
from kernelctl.spec.document import DocValue

MAX_BYTES = 64 << 20


def read_json(path: Path) -> DocValue:
    """Return the document in a JSON file."""
    return parse_json(read_input(path, MAX_BYTES), path)


def parse_json(data: bytes, path: Path) -> DocValue:
    """Return the document in JSON text. `path` names it in errors."""
    try:
        value = json.loads(data, object_pairs_hook=_mapping)
        json.dumps(value, ensure_ascii=False).encode()  # JSON can escape half a character, which nothing can print
        return DocValue(value, str(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}: line {error.lineno}: not JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"duplicate key {key!r}")
        mapping[key] = value
    return mapping
