"""This module is the `kernelctl build` command."""

from dataclasses import asdict
from pathlib import Path

import click

from kernelctl.build.bundled_kernel import PlainKernel, compile_all, gather, select_tables, with_shared_targets
from kernelctl.build.check import CheckReport, describe_finding, gpus_to_cover
from kernelctl.build.cpp.header import check_namespace
from kernelctl.build.writer import write_bundle
from kernelctl.cli import compile_options, options
from kernelctl.cli.output import note, print_json, say
from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import InputError, KernelctlError
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.tables.folders import SHIPPED, find_gpu, find_tables, is_shipped, table_folders
from kernelctl.spec.target import find_target
from kernelctl.spec.workload import resolve_kernels, resolve_tasks
from kernelctl.wording import counted


@click.command("build")
@click.argument("kernels", nargs=-1, metavar="[KERNEL]...")
@options.tables
@click.option(
    "--target", "targets", multiple=True, metavar="SM", help="May be repeated.  [default: those of the tables]"
)
@click.option("--gpu", "gpus", multiple=True, metavar="NAME", help="Only this GPU model's tables; may be repeated.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), metavar="DIR", help="Where the bundle goes.")
@click.option("--namespace", default="kernelctl", show_default=True, help="Of the C++ header.")
@click.option("--workload", "workloads", multiple=True, metavar="FILE", help="Also build its compile-time choices.")
@click.option("--check", is_flag=True, help="Fail if an entry's cubin or launch is not the one that was measured.")
@click.option(
    "--require-measured", is_flag=True, help="Fail if a problem of the workload is not measured and verified."
)
@options.fast
@options.jobs
@compile_options.compile_deadline
@options.as_json
def command(
    kernels: tuple[str, ...],
    tables: tuple[Path, ...],
    targets: tuple[str, ...],
    gpus: tuple[str, ...],
    out: Path | None,
    namespace: str,
    workloads: tuple[str, ...],
    check: bool,
    require_measured: bool,
    fast: bool,
    jobs: int | None,
    compile_deadline: float | None,
    as_json: bool,
) -> None:
    """Compile the configs that the tables name into a bundle for Python and C++. Needs no GPU.

    With no KERNEL, builds every kernel that the tables or the workloads name.
    """
    check = check or require_measured
    if not out and not check:
        raise InputError("give --out DIR for the bundle, or --check")
    if require_measured and not workloads:
        raise InputError("--require-measured needs --workload")
    if fast and check:
        raise InputError("--fast does not build the configs that were measured, so it cannot be checked")
    check_namespace(namespace)
    folders = table_folders(tables)
    tasks = resolve_tasks(workloads)
    own_folders = [folder for folder in folders if folder != SHIPPED] or folders
    manifests = resolve_kernels(kernels, own_folders, known=[task.manifest for task in tasks])
    if not manifests:
        raise InputError(f"there are no tables in {', '.join(map(str, own_folders))}; name a kernel and a --target")
    wanted = [find_target(name) for option in targets for name in option.split(",")]
    models = [find_gpu(name, wanted[0] if len(wanted) == 1 else None, folders) for name in gpus]
    named_targets = [target.name for target in wanted] or [model.target for model in models]
    model_names = [model.name for model in models]

    findings, bundle = CheckReport(), []
    with CompilerPool(jobs, deadline=compile_deadline) as pool:
        for manifest in manifests:
            base = load_manifest(manifest.folder) if manifest.specializes else None
            of_plain = find_tables(base, folders) if base else []
            all_tables = find_tables(manifest, folders, of_plain)
            shared_targets = with_shared_targets(manifest, all_tables, named_targets) if wanted else named_targets
            used = select_tables(all_tables, shared_targets, model_names)
            plain = PlainKernel(base, select_tables(of_plain, shared_targets, model_names)) if base else None
            tuned = used or (plain.tables if plain else [])
            its_targets = list(dict.fromkeys(shared_targets or [table.gpu.target for table in tuned]))
            if not its_targets:
                raise InputError(f"{manifest.name} has no tables; --target builds its default configs")
            if not kernels and not any(map(manifest.variants_for, its_targets)):
                note(f"leaving out {manifest.name}, which has no variant for {', '.join(its_targets)}", "yellow")
                continue
            its_tasks = [task for task in tasks if task.manifest.name == manifest.name]
            if not fast:
                findings.add_tables(manifest, used, pool)
            if require_measured:
                findings.add_workload(manifest, used, gpus_to_cover(used, its_targets, model_names), its_tasks)
            asked = [task.problem for task in its_tasks]
            problems = asked + [entry.problem for table in all_tables for entry in table.all_entries]
            # Borrowing for all of the shipped tables' types and layouts would make a bundle several times larger.
            asked += [entry.problem for table in all_tables if not is_shipped(table) for entry in table.all_entries]
            bundle.append(gather(manifest, used, its_targets, problems, fast, asked, plain))
        if not bundle:
            raise InputError(f"no kernel has a variant for {', '.join(named_targets)}")
        compile_all(bundle, pool)

    failed = check and bool(findings.stale or findings.unmeasured)
    if out and not failed:
        write_bundle(out, bundle, namespace, fast)
    cubins = {cubin.hash: cubin for kernel in bundle for cubin in kernel.cubins.values()}
    built_for = list(dict.fromkeys(covered.target for kernel in bundle for covered in kernel.coverage))
    for finding in findings.stale:
        note(f"{'stale' if check else 'warning: stale'}: {describe_finding(finding)}", "yellow")
    for finding in findings.unmeasured:
        note(f"not measured: {describe_finding(finding)}", "yellow")
    for text in dict.fromkeys(text for cubin in cubins.values() for text in cubin.resources.notes):
        note(f"compiler note: {text}", "yellow")
    if as_json:
        built = {
            "kernels": [kernel.manifest.name for kernel in bundle],
            "targets": built_for,
            "cubins": len(cubins),
        }
        written = {"bundle": str(out) if out and not failed else None, "fast": fast}
        print_json({"ok": not failed, **written, **built, **asdict(findings)})
    else:
        if not fast:
            fitted = f", and {counted(findings.selectors, 'fitted selector')}" * bool(findings.selectors)
            estimated = counted(findings.estimated, "estimated entry", "estimated entries")
            counts = f"{findings.measured:,} measured and {estimated}{fitted}"
            say(f"{counts}; {len(findings.stale)} stale")
        if out and not failed:
            say(
                f"Wrote {counted(len(cubins), 'cubin')} for {', '.join(built_for)} to {out}"
                + (" (a --fast build)" if fast else "")
            )
    if failed:
        advice = "`kernelctl tune --stale` refreshes stale entries" if findings.stale else "tune the workload on a GPU"
        raise KernelctlError(f"{len(findings.stale)} stale, {len(findings.unmeasured)} not measured; {advice}")
