"""This module prints the summary at the end of `tune`."""

from kernelctl.api.tune import TuneRun
from kernelctl.cli.output import print_table, say
from kernelctl.report.figures import microseconds, rate, speed_up
from kernelctl.spec.tables.verified import verified_path
from kernelctl.tuner.result import TuneResult, restriction_costs
from kernelctl.wording import agreeing, counted


def summarise(run: TuneRun) -> None:
    """Print the winners, what any restriction costs, and which tables changed."""
    results, is_capped, rows = run.results, bool(run.options.max_kernels), []
    for result in results:
        if entry := result.entry:
            figures = (microseconds(entry.us) or "estimated", rate(*result.case.work(), entry.us))
            counts = (result.usage["occupancy"], entry.tried, len(result.faults))
            rows.append([result.case, entry.candidate, *figures, speed_up(entry.default_us, entry.us), *counts])
    if rows:
        print_table(["problem", "winner", "µs", "rate", "vs default", "blocks/SM", "tried", "failed"], rows, 2)
    for result in results:
        if result.segments:
            _summarise_range(result)
        if result.selector:
            say(str(result), "bold")
            say("\n".join(result.selector.summary()))
    for kernel, cost in restriction_costs(results).items():
        mean, worst = cost["slowdown"] - 1, cost["worst"] - 1
        kept = [counted(cost["configs"], "config")] * is_capped
        kept += ["one order of summation"] * any(e.batch_invariant and e.case.manifest.name == kernel for e in results)
        say(f"{kernel}: keeping to {' and '.join(kept)} costs {mean:.1%} on average and {worst:.1%} at worst")
    for manifest in dict.fromkeys(result.case.manifest for result in results if result.status == "measured"):
        if manifest.checked != "reference":
            say(f"{manifest.name} has no reference, so its entries say `checked: {manifest.checked}`", "yellow")
    written = {result.table for result in results}
    for table in run.tables:
        if table.changed or table.path in written:
            say(f"{'Wrote' if table.changed else 'No change to'} {table.path}")
        if table.has_new_records:
            say(f"Wrote {verified_path(table.path)}")
    for path in dict.fromkeys(result.table for result in results if result.selector and result.changed):
        say(f"Wrote {path}")


def _summarise_range(result: TuneResult) -> None:
    assert result.size_range
    axis, usage = result.size_range.axis, result.usage
    rows = [[e.size_range, e.candidate, microseconds(e.us) or "estimated", e.problem[axis]] for e in result.segments]
    say(str(result), "bold")
    print_table([axis, "winner", "µs", f"at {axis}"], rows, 2)
    entries = counted(len(rows), "entry", "entries")
    say(f"{entries}, from {counted(usage['tried'], 'config')} and {counted(len(usage['sizes']), 'size')}")
    if result.loss and result.worst:
        sizes = ", ".join(str(check.size) for check in result.checks)
        mean, worst = result.loss - 1, result.worst - 1
        they_lose = agreeing(len(rows), "it loses", "they lose")
        say(f"At the untuned {axis}={sizes} {they_lose} {mean:.1%} on average and {worst:.1%} at worst")
    elif result.status == "measured":
        say("No untuned size was checked")
