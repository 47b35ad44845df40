"""This is `kernelctl schema`, which prints a JSON Schema for editors."""

from pathlib import Path

import click

from kernelctl.adopt.schema import KINDS, schema_text
from kernelctl.cli import destination, options


@click.command("schema")
@click.argument("kind", type=click.Choice(KINDS, case_sensitive=False))
@destination.out
@options.as_json
def command(kind: str, out: Path | None, as_json: bool) -> None:
    """Print the JSON Schema of manifests or of workloads, for an editor."""
    deliver = destination.deliver_json if as_json else destination.deliver
    deliver(schema_text(kind), out)
