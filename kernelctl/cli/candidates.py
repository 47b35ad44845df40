"""This is `kernelctl candidates`, which lists a problem's configs and says why any is rejected."""

from collections import Counter
from contextlib import nullcontext
from typing import Any

import click

from kernelctl.api.named_gpu import named_or_local_gpu
from kernelctl.cli import compile_options, options
from kernelctl.cli.output import note, print_json, print_table, say
from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import InputError, KernelctlError
from kernelctl.spec.manifest.model import describe
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Case
from kernelctl.spec.tables.folders import table_folders
from kernelctl.tuner.candidates import SpaceFilter, describe_candidates
from kernelctl.tuner.driver_occupancy import use_driver_occupancy
from kernelctl.wording import counted, share

MAX_LISTED = 100  # a space with more combinations has its rejections summed up by reason
MAX_LOGS = 10  # different logs of the compiler that are shown without --all
_USAGE = {"registers": "registers", "shared_bytes": "shared", "spill_bytes": "spills", "occupancy": "blocks/SM"}


@click.command("candidates")
@click.argument("kernel")
@options.problem
@options.target
@options.gpu
@click.option("--compile", "compile_them", is_flag=True, help="Also compile, for registers, spills and occupancy.")
@click.option("--all", "list_all", is_flag=True, help="List every rejected config and log, however many.")
@options.fast
@options.variants
@options.sms
@options.jobs
@compile_options.compile_deadline
@options.debug
@options.as_json
def command(
    kernel: str,
    values: tuple[str, ...],
    target: str | None,
    gpu_name: str | None,
    compile_them: bool,
    list_all: bool,
    fast: bool,
    variants: tuple[str, ...],
    sms: int | None,
    jobs: int | None,
    compile_deadline: float | None,
    debug: bool,
    as_json: bool,
) -> None:
    """List every config of KERNEL for one problem, and why any is rejected. Needs no GPU."""
    task = options.one_task(load_manifest(kernel), values)
    gpu = named_or_local_gpu(target, gpu_name, table_folders(), note)
    case = Case.nominal(task.manifest, task.problem, gpu.capped(sms))
    case.check_contract()
    subset = SpaceFilter(fast, variants)
    with CompilerPool(jobs, debug, compile_deadline) if compile_them else nullcontext() as pool:
        rows = list(describe_candidates(case, subset, pool))
        if pool and not target and not gpu_name:
            use_driver_occupancy(case, rows, pool)
    if as_json:
        print_json(rows)
    else:
        _show(case, rows, compile_them, list_all or len(rows) <= MAX_LISTED)
        _show_logs(rows, None if list_all else MAX_LOGS)
    if case.is_empty:
        raise InputError(f"{case}: its outputs are empty, so nothing is ever launched")
    subset.plans(case)  # an empty space is an error, once its reasons have been shown
    if compile_them and not any("registers" in row for row in rows):
        raise KernelctlError(f"{case}: no config compiles")


def _show_logs(rows: list[dict[str, Any]], limit: int | None) -> None:
    """Print the compiler's whole log of each failure, once for all the configs that have the same log."""
    sharing: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        if row.get("log"):
            sharing.setdefault(row["log"], []).append(row)
    for log, (first, *others) in list(sharing.items())[:limit]:
        more = f" and {len(others)} more" if others else ""
        say(f"\nThe compiler's log for {first['variant']} {describe(first['config'])}{more}:", "bold")
        say(log.rstrip())
    if limit and len(sharing) > limit:
        say(f"\n--all shows {counted(len(sharing) - limit, 'more log')}.")


def _show(case: Case, rows: list[dict[str, Any]], with_usage: bool, with_rejected: bool) -> None:
    """Print a row for each config. Without `with_rejected`, the rejected ones are counted by reason instead."""
    usage = _USAGE if with_usage else {}
    listed = [row for row in rows if with_rejected or row["status"] == "ok"]
    remarks = ["; ".join([row["reason"] or "ok", *row.get("notes", [])]) for row in listed]
    print_table(
        ["variant", "config", "status", *usage.values()],
        (
            [r["variant"], describe(r["config"]), text, *map(r.get, usage)]
            for r, text in zip(listed, remarks, strict=True)
        ),
        text_columns=3,
    )
    rejections = Counter(row["reason"] for row in rows if row["reason"])
    if not with_rejected:
        say("\nRejected (--all lists each):")
        for reason, count in rejections.most_common():
            say(f"{count:7}  {reason}")
    left = len(rows) - rejections.total()
    say(f"\n{case} on {case.gpu.name}: {share(left, len(rows), 'config', 'remains', 'remain')}")
