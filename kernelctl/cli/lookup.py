"""This is `kernelctl lookup`, which says what a call would run."""

from pathlib import Path

import click

from kernelctl.api.named_gpu import named_or_local_gpu
from kernelctl.cli import options
from kernelctl.cli.output import note, print_json, say
from kernelctl.runtime.loading import open_store
from kernelctl.spec.manifest.model import describe
from kernelctl.spec.tables.folders import table_folders


@click.command("lookup")
@click.argument("kernel")
@options.problem
@options.tables
@click.option("--bundle", type=click.Path(path_type=Path), metavar="DIR", help="Look in a bundle instead of tables.")
@options.target
@options.gpu
@options.sms
@options.as_json
def command(
    kernel: str,
    values: tuple[str, ...],
    tables: tuple[Path, ...],
    bundle: Path | None,
    target: str | None,
    gpu_name: str | None,
    sms: int | None,
    as_json: bool,
) -> None:
    """Say which config of KERNEL a call would run, and why. Needs no GPU."""
    folders = table_folders(tables, must_exist=False)  # opening the store refuses a missing one that it needs
    store = open_store(kernel, tables, bundle)
    task = options.one_task(store.manifest, values)
    if task.manifest.specializes and task.manifest is not store.manifest:
        store = open_store(kernel, tables, bundle, task.manifest.specializes[1])
    known = {table.gpu.name: table.gpu for table in store.tables}
    gpu = known.get(gpu_name or "") or named_or_local_gpu(target, gpu_name, folders, note)
    answer = store.explain(task.problem, gpu, sms)
    if as_json:
        print_json(answer)
        return
    say(f"{answer['variant'] or 'no launch'} {describe(answer['config'] or {})}", "bold")
    say(f"{answer['source']}: {answer['reason']}")
    if "predicted_us" in answer:
        say(f"predicted time: {answer['predicted_us']:g} µs")
        for row in answer["runners_up"]:
            say(f"runner-up: {row['variant']} {describe(row['config'])}: {row['predicted_us']:g} µs")
    if answer["stale"]:
        say(f"stale: {answer['stale_reason']}; `kernelctl tune --stale` refreshes it", "yellow")
