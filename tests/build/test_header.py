"""The C++ header, compiled with g++ against a driver that records what it is asked to do."""

import itertools
import os
import random
import shutil
import subprocess
import sys
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from support import (
    H100,
    ROOT,
    ROW_SUMS,
    TESTS,
    copy_kernel,
    edit,
    entry,
    random_expression,
    small_transpose,
    write_table,
)
from support.cpp import CUDA_INCLUDE, checksum, compile_cpp, fake_libcuda, implementation

import kernelctl
from kernelctl.build.cpp.text import CppExprWriter, StringTable
from kernelctl.device.context import context_for
from kernelctl.files import KERNELS
from kernelctl.runtime.array import DeviceArray
from kernelctl.spec.document import DocValue
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.expr.parser import SymbolTable
from kernelctl.spec.expr.tree import Undefined
from kernelctl.spec.manifest.model import describe
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Layout
from kernelctl.spec.tables.rejection import Rejection
from kernelctl.spec.target import find_target

WORKSPACE, WORKSPACE_BYTES = 1 << 46, 1 << 40
CARDS = [
    {"name": "NVIDIA H100 80GB HBM3", "capability": [9, 0], "sms": 132, "max_shared": 232448},
    {"name": "NVIDIA H20", "capability": [9, 0], "sms": 78, "max_shared": 232448},
    {"name": "NVIDIA GeForce RTX 3090", "capability": [8, 6], "sms": 82, "max_shared": 101376},
]


def write_tables():
    """Make every kind of entry: this model's, another's, capped, estimated, for another target, and ranges."""
    gemm, row_sums = load_manifest("gemm"), load_manifest(ROW_SUMS)
    plain = {"TILE_M": 128, "TILE_N": 128, "STAGES": 4, "CLUSTER_M": 1, "CLUSTER_N": 1}
    paired = plain | {"CLUSTER_M": 2, "RASTER": "n"}

    def problem(m, n=1024, k=1024):
        return {"m": m, "n": n, "k": k}

    write_table(
        gemm,
        [
            entry(gemm, problem(1), "wgmma_swapped", SPLIT_K=4),
            entry(gemm, problem(16, 512), "wgmma_swapped", SPLIT_K=2),
            entry(gemm, problem(16, 2048, 2048), "mma", SPLIT_K=3),
            entry(gemm, problem(128), **plain, SPLIT_K=3),
            entry(gemm, problem(128), evidence={"sms": 64}, **plain),
            entry(gemm, problem(1024, 2048, 512), **paired),
            entry(gemm, problem(16) | {"dtype": "f16"}, "mma", evidence={"us": None}, SPLIT_K=2),
            entry(gemm, problem(1024) | {"batch": 3, "dtype": "f16", "layout": "tn"}, **paired),
        ],
    )
    other = replace(H100, name="h100-pcie-114sm", sms=114)
    write_table(gemm, [entry(gemm, problem(m, 4096), gpu=other, **paired) for m in (64, 8192)])
    for target in map(find_target, ("sm80", "sm90")):
        generic = replace(target.card, name=target.name)
        # `mma` has a rejection below, so only sm90's estimates are served.
        variant, config = ("mma", {"SPLIT_K": 5}) if target.name == "sm80" else ("wgmma", plain)
        write_table(gemm, [entry(gemm, problem(m, 64), variant, generic, {"us": None}, **config) for m in (8, 20000)])
    ranges = {"9..100": 4, "101..128": 2, "300..2000": 1}
    write_table(gemm, [entry(gemm, problem(m, 2048), "mma", SPLIT_K=split) for m, split in ranges.items()])
    write_table(gemm, [entry(gemm, problem("2..64"), "mma", SPLIT_K=2), entry(gemm, problem(16, "8..500"), "mma")])
    sums = [entry(row_sums, {"m": 100, "biased": b}, BLOCK=128, SPLITS=4) for b in (0, 1)]
    sums += [entry(row_sums, {"m": m, "n": 70}, SPLITS=splits) for m, splits in (("1..50", 1), ("51..900", 2))]
    write_table(row_sums, sums, batch_invariant=True)
    # These configs were wrong somewhere, so they serve only their own entries. The second is wrong along one range.
    wrong = [entry(gemm, problem(5), "wgmma_swapped", SPLIT_K=4), entry(gemm, problem(7), "mma", SPLIT_K=2)]
    rejected = [Rejection(each.problem, each.candidate, "wrong_value") for each in wrong]
    write_table(gemm, [entry(gemm, problem(128), **plain, SPLIT_K=3)], rejected=rejected)
    write_table(row_sums, sums[:1], rejected=[Rejection(sums[0].problem | {"m": 99}, sums[0].candidate, "unwritten")])


def random_call(rng):
    """Return the kernel, its problem, and its tensors as (address, layout)."""
    places, is_tuned = itertools.count(1), rng.random() < 0.1

    def size(*tuned):
        others = [8 * int(2 ** rng.uniform(0, 11)), int(2 ** rng.uniform(-1, 15))]
        return rng.choice(tuned if rng.random() < 0.45 else others)

    def tensor(dtype, *shape):
        offset, pad = rng.choice([0] * 12 + [2, 4, 16]), rng.choice([0] * 12 + [1, 2, 8])
        offset, pad = (0, 0) if is_tuned else (offset, pad)
        strides = (shape[1] + pad, 1) if len(shape) == 2 else (1,)
        return (next(places) << 43) + (rng.randint(1, 999) << 32) + offset, Layout(DTYPES[dtype], shape, strides)

    def stack(batch, dtype, *shape, transposed=False):
        order = slice(None, None, -1 if transposed else 1)
        address, matrix = tensor(dtype, *shape[order])
        return address, Layout(
            matrix.dtype, (batch, *shape), (shape[order][0] * matrix.strides[0], *matrix.strides[order])
        )

    if rng.random() < 0.8:
        m, dtype = size(1, 16, 128, 1024), rng.choice(["bf16"] * 3 + ["f16"])
        n, k = (rng.choice([1024, 1024, size(512, 2048, 4096)]) for _ in range(2))
        n = 64 if rng.random() < 0.1 else n  # where the estimates are
        if is_tuned:  # on an entry, inside a range, or between the estimates
            m, n, k = rng.choice([(1, 1024, 1024), (128, 1024, 1024), (101, 2048, 1024), (4000, 64, 1024)])
        batch, layout = rng.choice([1] * 9 + [3]), "nt"
        if dtype == "f16" and min(m, n, k) > 1:
            layout = rng.choice(["nt", "tn"])
        a, b = (stack(batch, dtype, rows, k, transposed=layout == "tn") for rows in (m, n))
        problem = {"batch": batch, "m": m, "n": n, "k": k, "dtype": dtype, "layout": layout}
        return "gemm", problem, {"a": a, "b": b, "d": stack(batch, dtype, m, n)}
    m, n, biased = size(100), rng.choice([64, rng.randint(1, 90), rng.randint(1, 1100)]), rng.randint(0, 1)
    tensors = {
        "x": tensor("f32", m, n),
        "weights": tensor("f32", n),
        "bias": tensor("f32", m),
        "sums": tensor("f32", m),
    }
    return "row_sums", {"m": m, "n": n, "biased": biased}, tensors if biased else tensors | {"bias": None}


def card_prefix(index):
    card = CARDS[index]
    return " ".join(map(str, [f"{card['name']}:", *card["capability"], card["sms"], card["max_shared"], index + 1]))


def call_line(card, kernel, problem, tensors, stream=7, sms=None, alpha=1.5, workspace_bytes=WORKSPACE_BYTES):
    words = [card_prefix(card), kernel, stream, sms or 0, WORKSPACE, workspace_bytes]
    words += [{"bf16": 0, "f16": 1, "nt": 0, "tn": 2}.get(value, value) for value in problem.values()]
    for name, tensor in tensors.items():
        words += [tensor[0], *tensor[1].strides[: 3 if name in ("a", "b") else -1]] if tensor else [0]
    return " ".join(map(str, [*words, alpha]))


def record_python(fake, monkeypatch):
    """Makes the Python fake write what libcuda.cpp writes, and run nothing."""
    record = []
    monkeypatch.setattr("fake_kernels.run", lambda launch: record.append(launch_text(launch)))
    monkeypatch.setattr(fake, "cuMemsetD8Async", lambda *args: record.append("|set " + " ".join(map(str, args))))
    monkeypatch.setattr(fake, "cuMemcpyDtoDAsync", lambda _, *args: record.append("|copy " + " ".join(map(str, args))))
    monkeypatch.setattr(fake, "cuPointerGetAttribute", lambda *_: 0)

    def launch_text(launch):
        numbers = [checksum(launch.module.image), *launch.grid, *launch.block, *launch.cluster, launch.shared]
        words = [*numbers, int(launch.pdl), launch.stream, *(arg.hex() for arg in launch.args)]
        return f"|{launch.name} " + " ".join(map(str, words))

    return record


def replay(lines, threads=1):
    command = ["./replay", str(threads)]
    return subprocess.run(
        command, input="\n".join(lines), capture_output=True, text=True, check=True
    ).stdout.splitlines()


def test_cpp_and_python_choose_and_launch_alike(cli, fake, monkeypatch):
    write_tables()
    options = ["--tables", "tables", "--target", "sm90,sm80,sm86", "--namespace", "engine::kernels", "--out", "bundle"]
    cli("build", "gemm", ROW_SUMS, *options)
    sources = [implementation("ENGINE_KERNELS"), *fake_libcuda(), TESTS / "fake/replay_calls.cpp"]
    compile_cpp("-pthread", "-fsanitize=undefined", "-fno-sanitize-recover", *sources, "-o", "replay")

    rng, record = random.Random(0), record_python(fake, monkeypatch)
    kernels = {name: kernelctl.load(name, bundle="bundle") for name in ("gemm", "row_sums")}
    lines, expected = [], []
    warnings.simplefilter("ignore", RuntimeWarning)
    for card, count in enumerate((6000, 2500, 1500)):
        vars(fake.settings).update(CARDS[card])
        fake.primaries[0] += 10**6
        fake.stack[:] = [fake.primaries[0]]  # each card has a context of its own, as in the C++ fake
        context = context_for()
        workspace = DeviceArray(context, Layout(DTYPES["u8"], (WORKSPACE_BYTES,), (1,)), 7, WORKSPACE)
        for _ in range(round(count * float(os.environ.get("TESTS_FUZZ_SCALE", "1")))):
            (name, problem, tensors), sms = random_call(rng), rng.choice([None, None, None, 64, 1, 200])
            lines.append(call_line(card, name, problem, tensors, sms=sms))
            arrays = {key: tensor and DeviceArray(context, tensor[1], 7, tensor[0]) for key, tensor in tensors.items()}
            extra = {"alpha": 1.5, "biased": problem["biased"]} if name == "row_sums" else {}
            try:
                kernels[name](**arrays, **extra, stream=7, sms=sms, workspace=workspace)
            except kernelctl.InputError:
                expected.append(None)
            else:
                plain = all(not t or (t[0] % 256 == 0 and t[1].span == t[1].count) for t in tensors.values())
                said = kernels[name].explain(**problem, sms=sms) if plain and record else None
                expected.append(
                    (said and f"{said['source']} {said['variant']} {describe(said['config'])}", "".join(record))
                )
            record.clear()

    order = rng.sample(range(len(lines)), len(lines))
    for index, found in zip(order, replay([lines[index] for index in order], threads=4), strict=True):
        if expected[index] is None:
            assert found.startswith("error 1 "), lines[index]
        else:
            choice, bar, launches = found.partition("|")
            assert bar + launches == expected[index][1], (lines[index], found[:200])
            assert expected[index][0] in (None, choice), lines[index]
    sources = [each[0].split()[0] for each in expected if each and each[0]]
    assert min(map(sources.count, ["exact", "neighbour", "borrowed", "estimate", "default"])) >= 30, Counter(sources)
    assert 30 <= expected.count(None) <= len(expected) // 5

    # Errors are values.
    split = next(
        line for line, each in zip(lines, expected, strict=True) if each and "|set" in each[1] and " gemm " in line
    )
    problem = {"batch": 1, "m": 8, "n": 8, "k": 8, "dtype": "bf16", "layout": "nt"}
    tensors = {name: (ord(name) << 32, Layout(DTYPES["bf16"], (1, 8, 8), (64, 8, 1))) for name in "abd"}
    good = call_line(0, "gemm", problem, tensors)
    assert replay(
        [
            good.replace(card_prefix(0), "NVIDIA B200: 10 0 148 232448 9"),
            good.replace(card_prefix(0), card_prefix(0)[:-1] + "0"),
            call_line(0, "gemm", problem, tensors, stream=666),
            call_line(0, "gemm", problem | {"dtype": 5}, tensors),
            call_line(0, "gemm", problem | {"k": -1}, tensors),
            call_line(0, "gemm", problem, tensors | {"b": (0, tensors["b"][1])}),
        ]
    ) == [
        "error 3 0 gemm is built for sm80 sm86 sm90, and this GPU is sm100",
        "error 6 201 cuCtxGetId",
        "error 6 1 cuLaunchKernelEx",
        "error 1 0 gemm: dtype is not one of its choices",
        "error 1 0 gemm: k is not set, or is negative",
        "error 1 0 gemm: b is null or misaligned, or has an impossible shape or stride",
    ]
    assert replay([split.replace(str(WORKSPACE_BYTES), "100")])[0].startswith("error 5 0 the workspace must have")
    sums = next(line for line, each in zip(lines, expected, strict=True) if each and each[1] and " row_sums " in line)
    bare_split, bare_sums = (line.replace(f"{WORKSPACE} {WORKSPACE_BYTES}", "0 0") for line in (split, sums))
    before, without, after, refused = replay([split, bare_split, split, bare_sums])
    assert (without.count("|"), "|set" in without, after) == (1, False, before), "one launch that needs no workspace"
    assert refused.startswith("error 5 0 the workspace must have")
    loaded = f"{card_prefix(0)} loaded"
    status, before, *_, after = replay([f"{card_prefix(0)} preload", loaded, *lines[:300], loaded])
    assert (status, after) == ("ok", before)


def test_expressions_mean_the_same_in_cpp():
    rng, names = random.Random(1), SymbolTable()
    for name in "xyz":
        names.declare(name)
    exprs = [names.parse(DocValue(random_expression(rng), "test")) for _ in range(300)]
    edges = [0, 1, -1, 2, -7, 63, 64, 2**31, 2**62, 2**63 - 1, -(2**63)]
    scopes = [
        {name: rng.choice([rng.choice(edges), rng.randint(-40, 40), rng.randint(1, 9)]) for name in "xyz"}
        for _ in range(40)
    ]
    cpp = CppExprWriter({name: name for name in "xyz"}, StringTable())
    body = "".join(
        f'{{ Arithmetic s; const Int v = {cpp(e)}; s.undefined ? std::puts("-") : std::printf("%ld\\n", v); }}\n'
        for e in exprs
    )
    Path("main.cpp").write_text(
        "#include <algorithm>\n#include <cmath>\n#include <cstdint>\n#include <cstdio>\n"
        + (ROOT / "kernelctl/build/cpp/arithmetic.h").read_text()
        + f'int main() {{ for (Int x, y, z; std::scanf("%ld %ld %ld", &x, &y, &z) == 3;) {{ {body} }} }}'
    )
    compile_cpp("-w", "-fsanitize=undefined", "-fno-sanitize-recover", "main.cpp", "-o", "main")

    def in_python(expr, scope):
        try:
            return str(int(expr(dict(scope))))
        except Undefined:
            return "-"

    given = " ".join(str(value) for scope in scopes for value in scope.values())
    found = subprocess.run(["./main"], input=given, capture_output=True, text=True, check=True).stdout.split()
    assert found == [in_python(expr, scope) for scope in scopes for expr in exprs]


def test_signatures_survive_a_retune_and_cubins_stay_in_one_translation_unit(cli):
    kernel, declarations = small_transpose(), []
    for tile in (16, 32):
        write_table(load_manifest(kernel), [entry(load_manifest(kernel), {"m": tile, "n": 9}, TILE=tile, PAD=0)])
        cli("build", kernel, "--tables", "tables", "--out", "bundle")
        declarations.append(Path("bundle/kernelctl.h").read_text().partition("#if defined(KERNELCTL_IMPL")[0])
    assert declarations[0] == declarations[1]
    Path("user.cpp").write_text('#include "kernelctl.h"\n#include "kernelctl.h"\nauto address = kernelctl::transpose;')
    compile_cpp("-c", "user.cpp", implementation())
    assert [b"\x7fELF" in Path(name).read_bytes()[4:] for name in ("user.o", "implementation.o")] == [False, True]


def test_a_manifests_text_stays_text(cli):
    message = 'a "quote", a \\ and */ ??/ é\n#error not code'
    top = {
        "name": "new",
        "problem": {"m": "int", "n": "int", "mode": ["default", "unsigned int"]},
        "require": [{"m > 0": message}],
    }
    kernel = small_transpose(
        top=top,
        require=[{"ROWS <= TILE * SCALE": message}],
        params={"TILE": [32], "ROWS": [8], "PAD": [1], "SCALE": [0.5, 1]},
    )
    cli("build", kernel, "--target", "sm80", "--out", "bundle")
    compile_cpp("-c", implementation())
    assert message.encode() in Path("implementation.o").read_bytes()
    assert (
        "not a C++ namespace"
        in cli("build", kernel, "--target", "sm80", "--out", "b", "--namespace", "a;b", status=2).stderr
    )


def test_the_shipped_tables_are_current_and_their_header_compiles(cli):
    promised = "gemm fp8 grouped attention quant w8a8 epilogue llama3_8b deepseek_v3".split()  # noqa: SIM905
    workloads = (f"--workload={name}" for name in promised)
    report = cli("build", "--check", "--require-measured", *workloads, "--out", "bundle", "--json").json
    assert report["measured"] > 0
    assert {"gemm", "gemm_fp8", "gemm_grouped", "gemm_w8a8", "moe", "quantize_fp8"} <= set(report["kernels"])
    compile_cpp("-fsyntax-only", implementation())
    on_h200 = (f"--workload={name}" for name in ("gemm", "fp8", "quant", "attention", "epilogue"))
    cli("build", "--require-measured", *on_h200, "--gpu", "h200-132sm")


def configure_example(*options):
    script = Path("kernelctl").absolute()
    script.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m kernelctl "$@"\n')
    script.chmod(0o755)
    command = [
        "cmake",
        "-GUnix Makefiles",
        "-S",
        ROOT / "docs/examples/cmake",
        "-B",
        "build",
        f"-DKERNELCTL={script}",
        f"-DCUDA_INCLUDE={CUDA_INCLUDE}",
    ]
    subprocess.run([*command, *options], check=True, capture_output=True)


def build_example(only_bundle=False):
    bundle_rule = ["-f", "CMakeFiles/gemm_example.dir/build.make", "bundle/kernelctl.h"]
    command = ["make", "-C", "build", "-j2", *(bundle_rule if only_bundle else [])]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_the_cmake_example_rebuilds_only_when_a_source_or_table_changed():
    kernel = copy_kernel(KERNELS / "gemm").absolute()
    table = write_table(load_manifest(kernel), [entry(load_manifest(kernel), {"m": 8, "n": 8, "k": 8})]).absolute()
    subprocess.run(["ar", "rc", "libempty.a"], check=True)  # the example is linked here, but never run
    unresolved = [
        f"-DCUDA_DRIVER={Path.cwd()}/libempty.a",
        "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--unresolved-symbols=ignore-all",
    ]
    configure_example(
        f"-DKERNEL={kernel}", f"-DKERNEL_SHARED={KERNELS / 'include'}", f"-DTABLES={table.parents[1]}", *unresolved
    )
    assert "Building the kernel bundle" in build_example()
    assert "Building" not in build_example()
    edit(table, "us: 10.0", "us: 11.0")
    assert "Building the kernel bundle" in build_example(only_bundle=True)
    assert "Building" not in build_example(only_bundle=True)
    os.utime(kernel / "simt.cu")
    assert "Building the kernel bundle" in build_example(only_bundle=True)


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_the_cmake_example_follows_every_kind_of_file_that_a_build_reads():
    names = ["own/kernel.yaml", "own/tile.h", "include/gemm/rules.yaml", "include/math.hpp", "epilogue/specialize.py"]
    names += ["tables/gpu/own.selectors.json", "tables/gpu/own.verified.json", "tables/gpu/own.yaml"]
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    configure_example(f"-DKERNEL={Path.cwd()}/own", f"-DTABLES={Path.cwd()}/tables", "-DCUDA_DRIVER=unused")
    Path("kernelctl").write_text("#!/bin/sh\nmkdir -p bundle && touch bundle/kernelctl.h\n")

    def is_built_again():
        subprocess.run(["make", "-C", "build", "cmake_check_build_system"], check=True, capture_output=True)
        return "Building the kernel bundle" in build_example(only_bundle=True)

    assert is_built_again()
    for name in [*names, "kernelctl"]:
        assert not is_built_again()
        os.utime(name)
        assert is_built_again(), name
    Path("tables/gpu/own.selectors.json").unlink()
    assert is_built_again()
    Path("epilogue/__pycache__").mkdir()
    Path("epilogue/__pycache__/specialize.pyc").touch()
    assert not is_built_again()


@pytest.mark.gpu
def test_the_cmake_example_runs():
    if context_for().card.gpu.target != "sm90":
        pytest.skip("the example builds for sm90")
    configure_example()
    build_example()
    assert subprocess.run(["build/gemm_example"], capture_output=True, text=True).stdout.endswith(
        ": 0 wrong elements\n"
    )
