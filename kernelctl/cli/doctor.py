"""This is `kernelctl doctor`, which checks the machine."""

from dataclasses import asdict
from pathlib import Path

import click

from kernelctl.adopt.doctor import examine
from kernelctl.cli import options
from kernelctl.cli.output import print_json, say
from kernelctl.errors import MachineError
from kernelctl.spec.tables.folders import table_folders

STYLES = {"ok": None, "warning": "yellow", "failed": "red"}


@click.command("doctor")
@options.tables
@click.option("--need-gpu", is_flag=True, help="Fail, instead of warning, where there is no usable GPU.")
@options.as_json
def command(tables: tuple[Path, ...], need_gpu: bool, as_json: bool) -> None:
    """Check the driver, GPU, compiler, headers, cache and tables, and say how to mend each."""
    checks = examine(table_folders(tables, must_exist=False), need_gpu)
    if as_json:
        print_json({"checks": [asdict(check) for check in checks]})
    else:
        for check in checks:
            say(f"{check.status:9}{check.check:9}{check.detail}", STYLES[check.status])
            if check.remedy:
                say(f"{'':18}{check.remedy}")
    if failed := dict.fromkeys(check.check for check in checks if check.status == "failed"):
        raise MachineError(f"these checks failed: {', '.join(failed)}")
