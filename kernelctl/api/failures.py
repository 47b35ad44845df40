"""This module describes what failed in a run, each failure with the `kernelctl run` command that repeats it."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kernelctl.api.case_file import save_case_data
from kernelctl.api.tune import TuneRun
from kernelctl.errors import KernelctlError
from kernelctl.files import KERNELS
from kernelctl.measure.case_data import case_data_of
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.padding import describe_padded
from kernelctl.spec.problem import Case
from kernelctl.tuner.job import OUT_OF_TIME
from kernelctl.tuner.result import TuneResult
from kernelctl.tuner.table_update import TableUpdate
from kernelctl.tuner.verify.verifier import Failure
from kernelctl.wording import agreeing, counted

MAX_EXAMPLES = 3  # of each cause of failure


def run_command(run: TuneRun, failure: Failure) -> str:
    """Return the shell command that repeats a failure. The caller's own data is saved for it."""
    case, config, fault = failure
    manifest, problem = case.manifest, dict(case.problem)
    if manifest.specializes:
        problem[next(iter(problem))] = manifest.specializes[1]
    words = ["kernelctl", "run", _kernel_argument(manifest)]
    words += [word for name, value in problem.items() for word in ("-p", f"{name}={value}")]
    words += ["--variant", config.variant.name] * (len(manifest.variants) > 1)
    words += ["--config", ",".join(f"{name}={value}" for name, value in config.config.items())] * bool(config.config)
    words += ["--pad", ",".join(f"{name}={count}" for name, count in case.padding.items())] * bool(case.padding)
    words += ["--sms", str(case.gpu.sms)] * (case.gpu.sms != run.gpu.sms)
    words += ["--debug"] * run.options.debug
    words += ["--deadline", f"{run.options.deadline:g}"] * (fault.cause == "timeout")
    if fault.cause in ("compile_error", "resources"):
        words += ["--no-launch", "--target", run.gpu.target]
    elif path := save_case_data(case):
        words += ["--data", str(path)]
    return shlex.join(words)


def failures_of(run: TuneRun, result: TuneResult) -> Iterator[Failure]:
    """Yield a result's failures, each at the case where it happened."""
    manifest, has_many_sizes = result.case.manifest, bool(result.size_range or result.region)
    found = next(table.findings for table in run.tables if table.manifest is manifest)
    later = {each.config: each.case for each in (*found.refuted, *found.untuned) if has_many_sizes or each.case.padding}
    problems = {each.candidate: each.problem for each in found.rejected if has_many_sizes}
    for config, fault in result.faults.items():
        case = later.get(config) or result.failed_at.get(config)
        yield Failure(
            case or Case.nominal(manifest, problems.get(config, result.case.problem), result.case.gpu), config, fault
        )


def describe_failures(runs: Sequence[TuneRun]) -> list[str]:
    """Return lines that count the failed configs by cause, with a few examples of each."""
    groups: dict[str, dict[str, tuple[TuneRun, Failure]]] = defaultdict(dict)
    notes: dict[str, str] = {}
    for run, result in [(each, result) for each in runs for result in each.results]:
        name = result.case.manifest.name
        for failure in failures_of(run, result):
            groups[failure.fault.cause].setdefault(f"{name} {failure.config}", (run, failure))
        for config, texts in result.notes.items():
            notes.setdefault(f"{name} {config}", "; ".join(texts))
    lines = []
    for cause, examples in groups.items():
        lines.append(f"{cause}: {counted(len(examples), 'config')}")
        for label, (run, failure) in list(examples.items())[:MAX_EXAMPLES]:
            lines += [f"  {label}: {failure.fault.detail}", f"    {run_command(run, failure)}"]
    if notes:
        lines.append(f"compiler note: {counted(len(notes), 'config')}")
        lines += [f"  {label}: {text}" for label, text in list(notes.items())[:MAX_EXAMPLES]]
    return lines


def describe_findings(run: TuneRun, table: TableUpdate) -> list[str]:
    """Return lines that say which configs were wrong at sizes that were not tuned, and what follows from that."""
    found, lines, has_data = table.findings, [], bool(case_data_of(table.manifest))
    for variant in dict.fromkeys(failure.config.variant.name for failure in found.untuned):
        own = [failure for failure in found.untuned if failure.config.variant.name == variant]
        they = agreeing(len(own), "it", "they")
        lines.append(
            f"{table.manifest.name}: {counted(len(own), 'config')} of the variant {variant} failed at sizes that were "
            f"not tuned, so {they} will serve only the problems that {they} won:"
        )
        for failure in own[:MAX_EXAMPLES]:
            lines.append(f"  {_describe_failure(failure)}")
            if not (has_data and failure.fault.cause == "no_reference"):
                lines.append(f"    {run_command(run, failure)}")
        if (rule := found.requirements.get(variant)) and has_data:
            lines.append(
                f"  Mend the kernel or the reference, or add `require={rule!r}`, and tune again. If inputs derived "
                "from yours are not valid at other sizes, pass `inputs` as a function of the sizes."
            )
        elif rule:
            lines.append(
                f"  Mend the kernel, or add `require: {rule}` to the variant. Then run `kernelctl tune --stale`."
            )
    if found.refuted:
        lines.append(f"{table.manifest.name}: these failures keep configs even from the problems that they won:")
        for failure in found.refuted[:MAX_EXAMPLES]:
            lines += [f"  {_describe_failure(failure)}", f"    {run_command(run, failure)}"]
        is_padded = any(each.case.padding for each in found.refuted)
        advice = ", or allow only the strides that it handles" * is_padded
        lines.append(f"  Mend the kernel{advice}. Then tune again, which also tries its other configs.")
    for config in dict.fromkeys(found.unchecked):
        lines.append(
            f"{table.manifest.name}: the fallback {config} was not verified, as no problem was found that it can run "
            "here. If calls can reach it, tune such a problem."
        )
    if cleared := {each.candidate for each in found.cleared} - {each.candidate for each in found.rejected}:
        configs, are = counted(len(cleared), "config"), agreeing(len(cleared), "is", "are")
        lines.append(f"{table.manifest.name}: {configs} that failed in an earlier run {are} served again")
    return lines


def describe_problems(runs: Sequence[TuneRun]) -> list[str]:
    """Return the lines about all that failed, at the tuned sizes and at others."""
    return describe_failures(runs) + [line for run in runs for t in run.tables for line in describe_findings(run, t)]


def runs_to_json(runs: Sequence[TuneRun]) -> dict[str, Any]:
    """Return what `tune --json` prints. Each failed config has the `command` that repeats its failure."""
    values = []
    for run in runs:
        values.append(value := run.to_json())
        untuned = (failure for table in run.tables for failure in table.findings.untuned)
        pairs = list(zip(value["rejected"], untuned, strict=True))
        for row, result in zip(value["rows"], run.results, strict=True):
            failed = (each for each in row["candidates"] if each["status"] == "failed")
            pairs += zip(failed, failures_of(run, result), strict=True)
        for row, failure in pairs:
            row["command"] = run_command(run, failure)
    return values[0] | ({"other_gpus": values[1:]} if values[1:] else {})


def raise_unless_tuned(runs: Sequence[TuneRun], details: Sequence[str] = ()) -> None:
    """Raise KernelctlError if some problem has no config that works, or the budget ran out before it."""
    results, budget = [result for run in runs for result in run.results], runs[0].options.budget
    if failed := [str(result) for result in results if result.status == "failed"]:
        message = f"no config works for {', '.join(failed)}" + " within the budget" * bool(budget)
        raise KernelctlError("\n".join([message, *details]))
    if late := sum(result.reason == OUT_OF_TIME for result in results):
        raise KernelctlError(
            f"--budget {budget} ran out with {late} of {counted(len(results), 'problem')} left untuned"
        )


def _describe_failure(failure: Failure) -> str:
    case, config, fault = failure
    return f"{config} at {describe_padded(case.problem, case.padding)}: {fault.cause}: {fault.detail}"


def _kernel_argument(manifest: Manifest) -> str:
    """Return a built-in kernel's name, or the shortest path to any other's folder."""
    folder, here = manifest.folder, Path.cwd()
    if folder.parent == KERNELS and not Path(folder.name).exists():
        return folder.name
    relative = str(folder.relative_to(here)) if folder.is_relative_to(here) else str(folder)
    return f"./{relative}" if relative.startswith(("-", "~")) else relative
