"""`-o FILE`, for commands whose result is a document."""

import json
from collections.abc import Mapping
from pathlib import Path

import click

from kernelctl.cli.output import note, print_json
from kernelctl.errors import InputError

out = click.option(
    "-o", "--out", type=click.Path(path_type=Path, dir_okay=False), metavar="FILE", help="Write here, not to stdout."
)


def format_of(path: Path, by_suffix: Mapping[str, str]) -> str:
    if path.suffix.lower() not in by_suffix:
        raise InputError(f"{path}: name a --format, or end the name with one of {', '.join(by_suffix)}")
    return by_suffix[path.suffix.lower()]


def deliver(text: str, path: Path | None) -> None:
    if path is None:
        click.echo(text, nl=False)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    note(f"wrote {path}")


def deliver_json(text: str, path: Path | None) -> None:
    """Under --json: a document that is JSON itself, or where the document went."""
    if path:
        deliver(text, path)
    print_json({"file": str(path)} if path else json.loads(text))
