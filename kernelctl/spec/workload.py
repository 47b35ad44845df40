"""This module turns workload files, built-in names and -p options into tasks, each one problem of one kernel."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from kernelctl.errors import InputError, reading_input, unknown
from kernelctl.files import PROFILES, expand_home
from kernelctl.spec.document import DocValue, match
from kernelctl.spec.manifest.model import Manifest, Problem
from kernelctl.spec.manifest.reader import FILE_NAME, built_in_kernels, find_manifest, load_manifest, read_origin
from kernelctl.spec.manifest.specialize import for_text, specialized
from kernelctl.spec.number_lists import ambiguous_comma
from kernelctl.spec.size_range import SizeRange, SizeRegion, read_problem_and_ranges, resized
from kernelctl.spec.tables.folders import table_files

FORMAT = 1
MAX_PROBLEMS = 10_000
MAX_WEIGHT = 1e18

Loader = Callable[[Path], Manifest]


@dataclass(frozen=True)
class Task:
    """A `Task` is one problem of one kernel, or a range of problems, to tune or to benchmark."""

    manifest: Manifest
    problem: Problem
    sms: int | None = None
    weight: float = 1.0  # how much the problem counts, where several share a config
    size_range: SizeRange | None = None  # a range of one size, of which `problem` has the last
    region: SizeRegion = ()  # in its place, ranges of several sizes


def benchmark_sizes(task: Task) -> list[Task]:
    """Return the task itself or, for a range, tasks at its two ends and the powers of two between.

    For several ranges, the tasks are the combinations of each one's two ends and a power of two in its middle.
    """
    if task.region:
        problems = [task.problem]
        for each in task.region:
            middle = min(max(1 << (each.first * each.last).bit_length() // 2, each.first), each.last)
            values = sorted({each.first, middle, each.last})
            problems = [resized(task.manifest, problem, each.axis, n) for problem in problems for n in values]
        return [replace(task, problem=problem, region=()) for problem in problems]
    if (sizes := task.size_range) is None:
        return [task]
    powers = (1 << bits for bits in range(sizes.first.bit_length(), sizes.last.bit_length()))
    problems = [resized(task.manifest, task.problem, sizes.axis, n) for n in sorted({sizes.first, *powers, sizes.last})]
    return [replace(task, problem=problem, size_range=None) for problem in problems]


def built_in_workloads() -> dict[str, Path]:
    """Return the files of the shipped workloads, by name."""
    return {path.stem: path for path in sorted((PROFILES / "workloads").glob("*.yaml"))}


def resolve_tasks(subjects: Sequence[str], options: Sequence[str] = ()) -> list[Task]:
    """Return the distinct tasks of these kernels and workloads. The weights of repeated ones add up.

    A kernel takes its problems from the -p options. Without any, a built-in kernel stands for its own workload.
    """
    load: Loader = cache(load_manifest)
    tasks: list[Task] = []
    for subject in subjects:
        workload = find_workload(subject)
        if workload and not (options and match(subject, built_in_kernels())):
            if options:
                raise InputError(f"-p applies to kernels, and {subject} is a workload")
            tasks += _read_workload(workload, load)
        else:
            manifest = load(find_manifest(subject).resolve())
            tasks += expand(manifest, parse_options(options), len(tasks))
    _check_names(task.manifest for task in tasks)
    return distinct_tasks(tasks)


def distinct_tasks(tasks: Iterable[Task]) -> list[Task]:
    """Return the tasks without repeats, whose weights add up."""
    distinct: dict[tuple[object, ...], Task] = {}
    for task in tasks:
        key = (task.manifest.name, task.sms, task.size_range, task.region, *task.problem.values())
        distinct[key] = replace(task, weight=task.weight + distinct[key].weight) if key in distinct else task
    return list(distinct.values())


def resolve_kernels(
    subjects: Sequence[str], table_folders: Sequence[Path], known: Sequence[Manifest] = ()
) -> list[Manifest]:
    """Return the kernels that the subjects name or use. With no subjects, return `known` and all that have tables.

    A kernel brings along those of its specialisations that have tables, or are `known`.

    A table does not say where its kernel is, so that is looked for at ./kernels/NAME, at ./NAME and among the built-in.
    """
    load: Loader = cache(load_manifest)
    manifests = [] if subjects else list(known)
    for subject in subjects:
        workload = None if match(subject, built_in_kernels()) else find_workload(subject)
        if workload:
            manifests += [task.manifest for task in _read_workload(workload, load)]
        else:
            manifests.append(load(find_manifest(subject).resolve()))
    named = {manifest.name for manifest in manifests}
    manifests += [each for each in known if each.specializes and each.specializes[0] in named]
    for table in table_files(table_folders):
        by_name = {manifest.name: manifest for manifest in manifests}
        if table.stem in by_name or (subjects and not table.stem.startswith(tuple(f"{name}_" for name in by_name))):
            continue
        document = DocValue.read(table)
        origin = read_origin(document.child("specializes", document.pairs().get("specializes")))
        name = origin[0] if origin else table.stem
        if subjects and name not in by_name:
            continue
        nearby = Path("kernels", name)
        try:
            manifest = by_name.get(name) or load(
                find_manifest(nearby if (nearby / FILE_NAME).is_file() else name).resolve()
            )
        except InputError as error:
            raise InputError(f"{table}: {error}; name the kernels' folders on the command line") from None
        manifests.append(for_text(manifest, origin[1]) if origin else manifest)
    _check_names(manifests)
    return sorted({manifest.name: manifest for manifest in manifests}.values(), key=lambda manifest: manifest.name)


def _check_names(manifests: Iterable[Manifest]) -> None:
    """Refuse two kernels of one name, since tables are found by name."""
    folders: dict[str, Path] = {}
    for manifest in manifests:
        if (other := folders.setdefault(manifest.name, manifest.folder)) != manifest.folder:
            raise InputError(f"{other} and {manifest.folder} are both named {manifest.name}")


def parse_options(options: Sequence[str]) -> DocValue:
    """Return options such as `-p m=1,16 -p n=4096` as the mapping that a workload's row would hold."""
    values: dict[str, list[str]] = {}
    for option in options:
        key, equals, text = option.partition("=")
        if not equals:
            raise InputError(f"-p {option}: expected NAME=VALUE, or NAME=VALUE,VALUE")
        if "(" not in text and (message := ambiguous_comma(text)):
            raise InputError(f"-p {option}: {message}")
        values.setdefault(key.strip(), []).extend(part.strip() for part in _split(text))
    return DocValue({key: parts[0] if len(parts) == 1 else parts for key, parts in values.items()}, "-p")


def _split(text: str) -> list[str]:
    """Split text at the commas that are not in parentheses."""
    parts, start, depth = [], 0, 0
    for index, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if character == "," and depth <= 0:
            parts.append(text[start:index])
            start = index + 1
    return [*parts, text[start:]]


def expand(manifest: Manifest, item: DocValue, so_far: int = 0) -> list[Task]:
    """Return a task for each combination of a row's lists. `so_far` tasks already count towards the limit."""
    lists = {key: value if isinstance(value, list) else [value] for key, value in item.pairs().items()}
    for key, values in lists.items():
        if not values:
            raise item.child(key, values).error("there must be at least one value")
    if so_far + math.prod(map(len, lists.values())) > MAX_PROBLEMS:
        raise item.error(f"more than the limit of {MAX_PROBLEMS:,} problems")
    rows = (dict(zip(lists, row, strict=True)) for row in itertools.product(*lists.values()))
    pairs = (specialized(manifest, item.holding(row)) for row in rows)
    read = ((its_own, *read_problem_and_ranges(its_own, values)) for its_own, values in pairs)
    return [
        Task(its_own, problem, size_range=ranges[0]) if len(ranges) == 1 else Task(its_own, problem, region=ranges)
        for its_own, problem, ranges in read
    ]


@reading_input()
def find_workload(subject: str) -> Path | None:
    """Return the workload file that the subject names, or None if it names a kernel."""
    path = expand_home(subject)
    if path.name == FILE_NAME or (path / FILE_NAME).is_file():
        return None
    if path.is_file() or path.suffix.lower() in (".yaml", ".yml"):
        return path
    if name := match(subject, built_in_workloads()):
        return built_in_workloads()[name]
    if len(path.parts) == 1 and not path.exists() and not match(subject, built_in_kernels()):
        raise InputError(unknown("kernel or workload", subject, {*built_in_kernels(), *built_in_workloads()}))
    return None


@reading_input()
def _read_workload(path: Path, load: Loader) -> list[Task]:
    """Return the tasks of a file that holds a list of rows, or the keys `format` and `problems`."""
    rows = DocValue.read(path, has_sizes=True)
    if isinstance(rows.value, dict) and not match("kernel", rows.value):
        rows.check_format(FORMAT)
        rows = rows.fields(["format", "problems"])["problems"]
    tasks: list[Task] = []
    for row in rows.elements():
        key = match("kernel", row.pairs())
        if key is None:
            raise row.error("missing key 'kernel'")
        kernel = row.child(key, row.value[key])
        name = kernel.text()
        try:
            found = find_manifest(name, path.parent)
        except InputError as error:
            # A folder is relative to the workload file or, failing that, to the working directory.
            if not (Path(name) / FILE_NAME).is_file():
                raise kernel.error(str(error)) from None
            found = Path(name) / FILE_NAME
        manifest = load(found.resolve())
        weight_key, sms_key = (None if match(k, manifest.problem) else match(k, row.value) for k in ("weight", "sms"))
        weight = _weight(row.child(weight_key, row.value[weight_key])) if weight_key else 1.0
        sms = row.child(sms_key, row.value[sms_key]).integer(1) if sms_key else None
        values = row.holding({k: v for k, v in row.value.items() if k not in (key, weight_key or key, sms_key or key)})
        tasks += [replace(task, weight=weight, sms=sms) for task in expand(manifest, values, len(tasks))]
    if not tasks:
        raise rows.error("the workload has no problems")
    return tasks


def _weight(item: DocValue) -> float:
    if not 0 < (weight := item.number()) <= MAX_WEIGHT:
        raise item.expected(f"a weight above 0 and at most {MAX_WEIGHT:g}")
    return weight
