"""This module provides `-o FILE` to the commands whose result is a document."""

import errno
import json
import os
from collections.abc import Mapping
from pathlib import Path

import click

from kernelctl.cli.output import note, print_json, writing_stdout
from kernelctl.errors import InputError, StorageError
from kernelctl.files import write_atomically

out = click.option(
    "-o", "--out", type=click.Path(path_type=Path, dir_okay=False), metavar="FILE", help="Write here, not to stdout."
)


def format_of(path: Path, by_suffix: Mapping[str, str]) -> str:
    """Return the output format that a file's suffix stands for."""
    if path.suffix.lower() not in by_suffix:
        raise InputError(f"{path}: name a --format, or end the name with one of {', '.join(by_suffix)}")
    return by_suffix[path.suffix.lower()]


def deliver(text: str, path: Path | None) -> None:
    """Print a document, or replace the file at `path` with it, whole or not at all."""
    if path is None:
        with writing_stdout():
            click.echo(text, nl=False)
        return
    if os.access(path, os.F_OK) and not os.access(path, os.W_OK) and os.access(path.parent, os.W_OK):
        raise StorageError(errno.EACCES, "the file is read-only", str(path))  # a rename would replace it regardless
    write_atomically(path, text.encode(errors="backslashreplace"))
    note(f"wrote {path}")


def deliver_json(text: str, path: Path | None) -> None:
    """Deliver a JSON document under --json: print the document itself, or write it and print where it went."""
    if path:
        deliver(text, path)
    print_json({"file": str(path)} if path else json.loads(text))
