"""Helpers that several test modules use."""

import shutil
from pathlib import Path

import numpy as np
import yaml

from kernelctl.device import host_arrays
from kernelctl.device.context import context_for
from kernelctl.runtime.array import DeviceArray
from kernelctl.spec.document import DocValue
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.entry import Entry
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.problem import Layout
from kernelctl.spec.size_range import read_problem_or_range
from kernelctl.spec.tables.folders import table_path
from kernelctl.spec.tables.writer import TableWriter
from kernelctl.spec.target import find_target

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
TRANSPOSE, PLANTED, ROW_SUMS = (TESTS / "kernels" / name for name in ("transpose", "planted", "row_sums"))
FEATURES = TESTS / "features/kernels"
H100 = find_target("sm90").card


def sizes(**values):
    return [word for name, value in values.items() for word in ("-p", f"{name}={value}")]


def copy_kernel(source, folder="kernel", top=None, **variant):
    """Copy a kernel into the working directory, with keys of the manifest and of its first variant replaced."""
    copy = Path(shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__")))
    if "../epilogue" in (copy / "kernel.yaml").read_text() and not (copy.parent / "epilogue").exists():
        (copy.parent / "epilogue").symlink_to(ROOT / "kernels/epilogue")
    if top or variant:
        manifest = yaml.safe_load((copy / "kernel.yaml").read_text())
        next(iter(manifest["variants"].values())).update(variant)
        (copy / "kernel.yaml").write_text(yaml.safe_dump(manifest | (top or {}), sort_keys=False))
    return copy


def small_transpose(folder="kernel", top=None, **variant):
    """Return a copy of the kernel with four configs."""
    return copy_kernel(TRANSPOSE, folder, top, **{"params": {"TILE": [16, 32], "ROWS": [8], "PAD": [0, 1]}} | variant)


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def entry(manifest, problem, variant=None, gpu=H100, evidence=None, **config):
    chosen = manifest.variants[variant or next(iter(manifest.variants))]
    full, size_range = read_problem_or_range(manifest, DocValue(problem, "test"))
    evidence = {"us": 10.0, "size_range": size_range} | (evidence or {})
    return Entry(full, Candidate(chosen, {**chosen.default, **config}), gpu, **evidence)


def write_table(manifest, entries, folder="tables", batch_invariant=False, rejected=()):
    path = table_path(Path(folder), entries[0].gpu.name, manifest.name)
    TableWriter(manifest, path, entries[0].gpu).merge(entries, batch_invariant, rejected)
    return path


def to_device(values, dtype="f32", strides=None, device=None):
    values = np.asarray(values)
    dense = tuple(int(np.prod(values.shape[axis + 1 :])) for axis in range(values.ndim))
    layout, context = Layout(DTYPES[dtype], values.shape, strides or dense), context_for(device)
    array = DeviceArray(context, layout, 0)
    with context.entered():
        host_arrays.upload(array._address, layout, values)
    return array


def to_host(array):
    with array._context.entered():
        return host_arrays.download(array._address, array._layout)


def rounded(values, dtype):
    return host_arrays.decode(host_arrays.encode(values, DTYPES[dtype]), DTYPES[dtype]).astype("f8")


def random_expression(rng, depth=4):
    """Over x, y and z, with every integer operation."""
    if depth == 0 or rng.random() < 0.15:
        return str(rng.choice(["x", "y", "z", rng.randint(0, 9)]))
    a, b, c = (random_expression(rng, depth - 1) for _ in range(3))
    operator = rng.choice(["+", "-", "*", "//", "%", "**", "<<", ">>", "&", "|", "^", "==", "!=", "<", "<=", ">", ">="])
    forms = [f"({a} {operator} {b})"] * 8 + [f"(-{a})", f"(not {a})", f"abs({a})", f"({a} if {b} else {c})"]
    forms += [f"{rng.choice(['cdiv', 'round_up', 'min', 'max'])}({a}, {b})"] * 2
    forms += [f"(({a} {rng.choice(['and', 'or'])} {b}) != 0)", f"({a} < {b} <= {c})", f"({a} in (1, 2, z))"]
    return rng.choice(forms)
