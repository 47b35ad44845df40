"""This is `kernelctl run`, which launches one config once, in this process, for a person or a tool to look at."""

import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from kernelctl.api.case_file import dump_bytes, load_case_data
from kernelctl.api.chosen_config import read_config, read_pairs
from kernelctl.api.named_gpu import named_or_local_gpu
from kernelctl.cli import compile_options, options
from kernelctl.cli.numbers import Number
from kernelctl.cli.output import note, print_json, print_table, say
from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.inspection import build_with_lines, ptx_of, sass_of
from kernelctl.compiler.occupancy import final_plan
from kernelctl.device import tools
from kernelctl.device.context import context_for
from kernelctl.errors import InputError, KernelctlError
from kernelctl.files import write_atomically
from kernelctl.measure.case_data import NO_ARRAYS
from kernelctl.measure.results import Fault
from kernelctl.measure.single_launch import SingleLaunch
from kernelctl.measure.worker.gpu_worker import CompiledConfig
from kernelctl.runtime.loading import store_for
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.padding import paddable, read_padding, with_padding
from kernelctl.spec.plan import IllegalConfig, Plan, make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.tables.folders import table_folders
from kernelctl.spec.target import all_targets
from kernelctl.tuner.candidates import resource_usage
from kernelctl.wording import agreeing, share

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("run")
@click.argument("kernel")
@options.problem
@click.option("--config", "params", multiple=True, metavar="NAME=VALUE[,...]", help="Params; the others take defaults.")
@click.option("--variant", metavar="NAME", help="[default: the first that has those params]")
@click.option(
    "--pad", "pads", multiple=True, metavar="TENSOR=N[,...]", help="Add N unused elements to a tensor's rows."
)
@options.tables
@options.sms
@click.option("--data", type=_FILE, help="An .npz file of inputs, and of outputs as NAME_expected.")
@click.option("--dump", type=_FILE, help="Save the inputs, the outputs and the expected outputs as an .npz file.")
@click.option("--ptx", type=_FILE, help="Write the PTX here.")
@click.option("--sass", type=_FILE, help="Write the SASS here, with the source's line numbers.")
@options.debug
@click.option("-G", "--device-debug", is_flag=True, help="Compile without optimisation, so cuda-gdb shows variables.")
@click.option("--no-check", is_flag=True, help="Do not run the reference.")
@click.option("--no-guards", is_flag=True, help="Allocate each tensor at its exact size, as under compute-sanitizer.")
@click.option("--no-launch", is_flag=True, help="Only compile. Needs no GPU.")
@click.option("--target", metavar="SM", help="With --no-launch, the target to compile for.")
@click.option(
    "--deadline", type=Number(0, 86400, min_open=True), help="Seconds that the launch may take.  [default: any]"
)
@compile_options.compile_deadline
@options.as_json
def command(
    kernel: str,
    values: tuple[str, ...],
    params: tuple[str, ...],
    variant: str | None,
    pads: tuple[str, ...],
    tables: tuple[Path, ...],
    sms: int | None,
    target: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Launch one config of KERNEL once, and show where its output differs from the reference.

    The launch is in this process, and has line numbers, so the command works under ncu, compute-sanitizer and
    cuda-gdb. With no --config or --variant, it launches what a call would.
    """
    if target and not given["no_launch"]:
        raise InputError("--target needs --no-launch, since a launch is for this machine's GPU")
    if given["no_launch"] and given["dump"]:
        raise InputError("--dump needs a launch, so --no-launch does not apply")
    task = options.one_task(load_manifest(kernel), values)
    gpu = named_or_local_gpu(target, None, [], note) if given["no_launch"] else context_for().card.gpu
    if all_targets()[gpu.target].vendor != "nvidia":
        raise InputError(f"`run` is for NVIDIA's targets; `kernelctl candidates` compiles for {gpu.target}")
    store = store_for(task.manifest, [] if params or variant else table_folders(tables))
    gpu = gpu if target else store.as_run(gpu)
    case = Case.nominal(task.manifest, task.problem, gpu.capped(sms))
    plain, case = case, with_padding(case, read_padding(case.manifest, read_pairs("--pad", pads)))
    if fixed := [n for n in case.padding if n not in paddable(plain) or case.layouts[n] == plain.layouts[n]]:
        raise InputError(f"--pad: {fixed[0]} has no stride of `any` that leaves room for padding")
    case.check_contract()
    if case.is_empty:
        raise InputError(f"{case}: its outputs are empty, so nothing is ever launched")
    if params or variant:
        config = read_config(case, variant, params)
    else:
        config = next(store.lookup.selections(case, gpu, sms)).candidate
    try:
        plan = make_plan(case, config)
    except IllegalConfig as illegal:
        raise InputError(f"{case}: {config} is not legal: {illegal}") from None

    report: dict[str, Any] = {"kernel": case.manifest.name, "problem": dict(case.problem), **config.to_json()}
    note(f"{case}: {config}", "bold")
    built = _compile(case, plan, given)
    fault = built if isinstance(built, Fault) else None
    outputs: list[dict[str, Any]] = []
    if isinstance(built, CompiledConfig):
        report |= resource_usage(built)
        _show_launches(built)
        if not given["no_launch"]:
            fault, outputs = _launch(case, built, given)
    if as_json:
        print_json(
            report
            | {"ok": not fault, "cause": fault and fault.cause, "reason": fault and fault.detail, "outputs": outputs}
        )
    else:
        for output in outputs:
            _show_output(output)
    if fault:
        raise KernelctlError(f"{fault.cause}: {fault.detail}")


def _compile(case: Case, plan: Plan, given: dict[str, Any]) -> CompiledConfig | Fault:
    """Compile a plan with line numbers, and write the listings that were asked for."""
    cubins: list[Cubin] = []
    for step in plan.steps:
        built = build_with_lines(step.unit, given["debug"], given["device_debug"], given["compile_deadline"])
        if isinstance(built, CompileFailure):
            note(built.log.strip())
            return Fault("compile_error", built.reason)
        cubins.append(built)
    for option, listing in (("ptx", ptx_of), ("sass", sass_of)):
        if path := given[option]:
            write_atomically(path, b"\n".join(map(listing, {cubin.hash: cubin for cubin in cubins}.values())))
            note(f"Wrote {path}")
    final = final_plan(plan, cubins, case.gpu)
    return Fault("resources", final) if isinstance(final, str) else CompiledConfig(final, cubins)


def _launch(case: Case, config: CompiledConfig, given: dict[str, Any]) -> tuple[Fault | None, list[dict[str, Any]]]:
    """Launch a config, and return its fault, and a description of each output that has a reference."""
    arrays, scalars = load_case_data(given["data"], case) if given["data"] else (NO_ARRAYS, {})
    arrays, manifest = arrays._replace(expected={}) if given["no_check"] else arrays, case.manifest
    tested = {name: replace(each, test=scalars.get(name, each.test)) for name, each in manifest.scalars.items()}
    reference = None if given["no_check"] or arrays.expected else manifest.reference
    case = replace(case, manifest=replace(manifest, scalars=tested, reference=reference))
    if is_checked := bool(reference or arrays.expected):
        note(f"Checking against {given['data'] if arrays.expected else f'the {manifest.checked}'}")
    launch = SingleLaunch(case, arrays)
    fault = launch.run(
        config, not (given["no_guards"] or tools.is_sanitized()), partial(_interruptible, given["deadline"])
    )
    if fault and fault.cause in ("crash", "launch_error"):
        return fault, []
    outputs = [launch.output(name) for name in case.outputs]
    if path := given["dump"]:
        write_atomically(path, dump_bytes(case, launch.inputs(), outputs, is_checked))
        note(f"Wrote {path}")
    if not is_checked:
        note("No values were compared")
    return fault, [output.to_json() for output in outputs if is_checked]


@contextmanager
def _interruptible(deadline: float | None) -> Iterator[None]:
    """Let Ctrl-C or a deadline end the process while it waits in the driver, where Python hears no signal."""
    context = click.get_current_context()

    def give_up() -> None:
        message = f"timeout: no result within {deadline:g} s"
        note(f"error: {message}", "red")
        if context.meta["json_is_owed"]:
            with context.scope(cleanup=False):
                print_json({"error": message})
        os._exit(KernelctlError.exit_status)

    timer = threading.Timer(deadline or threading.TIMEOUT_MAX, give_up)
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)


def _show_launches(config: CompiledConfig) -> None:
    def by(extents: Sequence[int]) -> str:
        return "x".join(map(str, extents))

    for step, cubin in zip(config.plan.steps, config.cubins, strict=True):
        used = cubin.resources
        note(
            f"{step.unit.entry}: grid {by(step.grid)}, block {by(step.block)}, {used.registers} registers, "
            f"{step.shared + used.static_shared} bytes of shared memory, {used.spill_bytes} bytes spilled"
        )


def _show_output(output: dict[str, Any]) -> None:
    name, error = output["name"], output["largest_error"]
    largest = (
        "" if error is None or output["differ"] == output["unwritten"] > 0 else f"; the largest error is {error:.3g}"
    )
    if not output["differ"]:
        passing = agreeing(output["elements"], "its 1 element passes", f"all {output['elements']} elements pass")
        say(f"{name}: {passing}{largest}")
        return
    were = agreeing(output["unwritten"], "was", "were")
    unwritten = f", of which {output['unwritten']} {were} not written" * bool(output["unwritten"])
    differing = share(output["differ"], output["elements"], "element", "differs", "differ")
    say(f"{name}: {differing}{unwritten}{largest}", "bold")
    for axis, (extent, runs) in enumerate(zip(output["shape"], output["axes"], strict=True)):
        say(f"  along axis {axis}, of {extent}: {runs}")
    rows = [[f"{name}{each['index']}", each["got"] or "not written", each["expected"]] for each in output["first"]]
    print_table(["element", "got", "expected"], rows, 1)
