from pathlib import Path

import click

from kernelctl.adopt.schema import KINDS, schema_text
from kernelctl.cli import destination


@click.command("schema")
@click.argument("kind", type=click.Choice(KINDS, case_sensitive=False))
@destination.out
def command(kind: str, out: Path | None) -> None:
    """Print the JSON Schema of manifests or of workloads, for an editor."""
    destination.deliver(schema_text(kind), out)
