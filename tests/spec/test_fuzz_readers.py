"""Each reader gives a result or a clear error for damaged copies of the project's samples. See support/fuzzing.py."""

import gzip
import json
from contextlib import suppress
from pathlib import Path

import pytest
from support import H100, PLANTED, ROOT, ROW_SUMS, TRANSPOSE, small_transpose
from support.epilogues import EVERY_FORM, NO_D
from support.expressions import parse
from support.fuzzing import fuzz, mutate_bytes, mutate_document, mutate_text

from kernelctl.bench.results_reader import load_run
from kernelctl.errors import InputError
from kernelctl.runtime.bundle import INDEX, Bundle, contents_hash
from kernelctl.runtime.kernel_store import JitStore
from kernelctl.spec import yaml_text
from kernelctl.spec.document import DocValue
from kernelctl.spec.expr.tree import Undefined
from kernelctl.spec.manifest.reader import built_in_kernels, find_manifest, load_manifest, read_manifest
from kernelctl.spec.manifest.specialize import for_text
from kernelctl.spec.problem import Case, read_problem
from kernelctl.spec.space import defaults, plan_or_reason
from kernelctl.spec.tables.folders import SHIPPED
from kernelctl.spec.tables.table import load_table, read_table
from kernelctl.spec.tables.writer import TableWriter
from kernelctl.spec.workload import benchmark_sizes, resolve_tasks
from kernelctl.tuner.search.recorded_space import read_recorded_space
from kernelctl.tuner.search.replay import replay

SMALL_KERNELS = [TRANSPOSE, ROW_SUMS, PLANTED, ROOT / "docs/examples/split_k"]
EXPRESSIONS = [
    b"cdiv(x, 16) * round_up(y, 8) // max(z, 1) % 7 if dtype == 'f16' else sizeof(dtype) << 2",
    b"0 < x <= y and not z in (1, 2, 4) or x ** 2 - abs(-y) & 255 >= min(x, z) ^ 3",
    b"sqrt(x * y) / log2(z + 1.5) + 1e3",
]


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return Path(name)


def test_fuzz_expressions():
    def read(text):
        expression = parse(text.decode(errors="replace"), "int", "real")
        for x, y, z in [(0, 0, 0), (3, 100, 7), (2**62, 2**40, 2**62)]:
            with suppress(Undefined):  # each caller adds its place to this error
                expression({"x": x, "y": y, "z": z, "dtype": "f16"})

    fuzz(read, EXPRESSIONS, mutate_text, 1000)


def test_fuzz_epilogues():
    gemm = load_manifest("gemm")
    samples = [EVERY_FORM, NO_D, "bias: row; clamp(gelu_tanh(acc + bias), -1.5, 6) ** 2"]
    fuzz(lambda text: for_text(gemm, text.decode(errors="replace")), [*map(str.encode, samples)], mutate_text, 150)


def plan_defaults(manifest):
    """Evaluate the manifest for one problem, as `lookup` would."""
    sizes = {name: key.choices[0] if key.choices else 128 for name, key in manifest.problem.items() if not key.default}
    case = Case.nominal(manifest, read_problem(manifest, DocValue(sizes, "problem")), H100)
    case.work()
    return [plan_or_reason(case, candidate) for candidate in defaults(manifest, H100.target)]


def test_fuzz_the_text_of_manifests():
    samples = [(folder / "kernel.yaml").read_bytes() for folder in SMALL_KERNELS]
    fuzz(lambda text: plan_defaults(read_manifest(DocValue.read(saved("k", text)), None)), samples, mutate_text, 300)


@pytest.mark.parametrize(("kernels", "cases"), [(SMALL_KERNELS, 200), (built_in_kernels(), 60)], ids=["small", "ours"])
def test_fuzz_the_values_of_manifests(kernels, cases):
    for kernel in kernels:
        path = find_manifest(kernel)

        def read(document, folder=path.parent):
            plan_defaults(read_manifest(DocValue(document, "kernel.yaml"), folder))

        fuzz(read, [yaml_text.load(path)], mutate_document, cases / 3)


@pytest.mark.parametrize("as_text", [False, True])
def test_fuzz_tables(as_text):
    gemm, table = load_manifest("gemm"), yaml_text.load(SHIPPED / H100.name / "gemm.yaml")
    first, second, *_, ranged = table.pop("entries")
    rejected = {key: second[key] for key in ("problem", "variant", "config")} | {"cause": "wrong_value"}
    lines = [yaml_text.pair(key, value) for key, value in table.items()]
    lines += ["# above", "entries:", f"- {yaml_text.line(first)}  # beside", f"- {yaml_text.line(ranged)}"]
    lines += ["rejected:", f"- {yaml_text.line(rejected)}", "# last"]
    added = read_table(gemm, DocValue(table | {"entries": [second]}, "table")).entries
    Path(H100.name).mkdir()
    path = saved(f"{H100.name}/gemm.yaml", "\n".join(lines).encode())

    def read(content):
        """Look up in the table, and then add to it, which must leave one that can be read."""
        writer = TableWriter(gemm, saved(path, content), H100)
        lookup = JitStore(gemm, [writer.read()]).lookup
        with suppress(InputError):
            next(lookup.selections(Case.nominal(gemm, added[0].problem | {"m": 77}, H100), H100, None), None)
        writer.merge(added)
        try:
            load_table(gemm, path, keep_outdated=True)
        except InputError as error:
            raise AssertionError(f"what was written cannot be read: {error}") from None

    fuzz(
        read, [path.read_bytes() if as_text else yaml_text.load(path)], mutate_text if as_text else mutate_document, 150
    )


@pytest.mark.parametrize("as_text", [False, True])
def test_fuzz_workloads(as_text):
    small_transpose("mine")
    rows = [
        {"kernel": "mine", "m": [1, 16], "n": "8..64", "weight": 2.5, "sms": 100},
        {"kernel": "./mine", "m": 8, "n": 8},
    ]
    samples = [rows, {"format": 1, "problems": rows}, yaml_text.load(ROOT / "profiles/workloads/quickstart.yaml")]

    def read(content):
        for task in resolve_tasks([str(saved("work.yaml", content))]):
            for each in benchmark_sizes(task)[:2]:
                Case.nominal(each.manifest, each.problem, H100.capped(each.sms)).work()

    texts = [yaml_text.line(sample).encode() for sample in samples]
    fuzz(read, texts if as_text else samples, mutate_text if as_text else mutate_document, 150)


def test_fuzz_problem_options():
    def read(text):
        return resolve_tasks([str(TRANSPOSE)], text.decode(errors="surrogateescape").split("|"))

    fuzz(read, [b"m=1,16,128|n=64..4096", b"M = 1_024 | n=8|n=9"], mutate_text, 200)


def test_fuzz_recorded_spaces():
    def read(content):
        space = read_recorded_space(saved("space", content))
        json.dumps(space.best() / space.best(replay(space, 3, 0, 1)), allow_nan=False)

    t4 = json.loads((ROOT / "docs/examples/t1/filter_h100.t4.json").read_text())
    t4["results"] = t4["results"][:5]
    cache = {"tune_params_keys": ["x"], "cache": {str(x): {"x": x, "time": x / 3} for x in range(1, 6)}}
    csv = b"".join(gzip.decompress(next(ROOT.glob("tests/benchmarks/spaces/*")).read_bytes()).splitlines(True)[:6])
    fuzz(read, [t4, cache], mutate_document, 200)
    fuzz(read, [json.dumps(t4).encode(), csv], mutate_text, 200)
    fuzz(read, [gzip.compress(csv, mtime=0)], mutate_bytes, 50)


def test_fuzz_benchmark_results():
    results = json.loads((ROOT / "docs/results/gemm.json").read_text())
    fuzz(lambda each: load_run(saved("r", each)), [results | {"rows": results["rows"][:2]}], mutate_document, 200)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_fuzz_bundles(cli):
    cli(
        "tune", small_transpose(), "-p", "m=8,64", "-p", "n=8", "--timing", "model", "--target", "sm90", "--tables", "t"
    )
    cli("build", "kernel", "--tables", "t", "--out", "bundle")
    index, [cubin, *_] = Path("bundle", INDEX).read_bytes(), sorted(Path("bundle/cubins").iterdir())

    def read(path, content):
        saved(path, content)
        store = Bundle(Path("bundle")).store("transpose")
        list(store.choices(H100, {}))
        return [store.explain({"m": m, "n": 8}, H100, None) for m in (8, 1000)]

    def read_with_its_hash(edited):
        """Stand in for a tool that edits the index, since the hash catches all accidents."""
        read(Path("bundle", INDEX), edited | {"sha256": contents_hash(edited)} if isinstance(edited, dict) else edited)

    image = cubin.read_bytes()
    fuzz(lambda data: read(cubin, data), [image], mutate_bytes, 20)
    cubin.write_bytes(image)
    fuzz(lambda data: read(Path("bundle", INDEX), data), [index], mutate_text, 100)
    fuzz(read_with_its_hash, [json.loads(index)], mutate_document, 200)


@pytest.mark.parametrize("text", ["!!timestamp x", "!!int [1]", "!!bool maybe", "!!map [1]", "!!set {a}", "!mine 1"])
def test_a_tag_that_does_not_fit_is_refused(text):
    with pytest.raises(InputError, match=r"line 1: the tag .* is not supported"):
        yaml_text.load(saved("file", f"key: {text}".encode()))


def test_core_tags_are_read_and_any_number_survives_writing():
    value = yaml_text.load(saved("file", b"[!!str 1, !!float 2, !!seq [1e999, -1e999], 1e-7, 1e22]"))
    assert value == ["1", 2.0, [float("inf"), float("-inf")], 1e-7, 1e22]
    assert yaml_text.load(saved("file", yaml_text.line(value).encode())) == value


@pytest.mark.parametrize("kernel", ["x" * 300, "~nobody-here/kernel"])
def test_a_path_that_cannot_exist_is_bad_input(kernel):
    for subject in (kernel, saved("work.yaml", [{"kernel": kernel}]).name):
        with pytest.raises(InputError, match=kernel[:10]):
            resolve_tasks([subject])
