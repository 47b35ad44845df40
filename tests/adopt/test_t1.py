"""`kernelctl import`, and tuning against a trusted config or against nothing."""

import json
import random
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from support import H100, PLANTED, ROOT, copy_kernel, edit
from support.schemas import validator

from kernelctl.adopt.t1.expressions import ExpressionTranslator, read_list
from kernelctl.adopt.t1.generators import numpy_expression
from kernelctl.cli import main
from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.request import RequestBuilder
from kernelctl.spec import yaml_text
from kernelctl.spec.document import DocValue
from kernelctl.spec.expr.parser import SymbolTable
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.space import Space
from kernelctl.spec.workload import resolve_tasks

EXAMPLE = ROOT / "docs/examples/t1"
N = 2000


def vector(name, access, **keys):
    return {"Name": name, "Type": "float", "MemoryType": "Vector", "AccessType": access, "Size": N} | keys


ARGUMENTS = [vector("y", "WriteOnly"), vector("x", "ReadOnly")]
ARGUMENTS += [{"Name": "n", "Type": "int32", "MemoryType": "Scalar", "FillValue": N}]


def t1(params=None, conditions=(), **kernel):
    """Write a T1 file, by default of the planted kernel."""
    shutil.copy(PLANTED / "planted.cu", ".")
    params = params or {"FAULT": "['wrong', 'after', 'none']"}
    space = {"TuningParameters": [{"Name": name, "Values": values} for name, values in params.items()]}
    space["Conditions"] = [{"Expression": text, "Parameters": []} for text in conditions]
    usual = {"Language": "CUDA", "KernelName": "planted<Fault::FAULT>", "KernelFile": "planted.cu"}
    usual |= {"LocalSize": {"X": "1024"}, "GlobalSize": {"X": "2"}, "GlobalSizeType": "CUDA", "Arguments": ARGUMENTS}
    Path("t1.json").write_text(json.dumps({"ConfigurationSpace": space, "KernelSpecification": usual | kernel}))
    return "t1.json"


def imported(file, *options, status=0):
    args = ["import", str(file), "--out", "k", "--json", *options]
    result = CliRunner().invoke(main, args, catch_exceptions=False)
    assert (result.exit_code, Path("k").exists()) == (status, status == 0), result.output
    return result.stderr if status else json.loads(result.stdout)


def case():
    [task] = resolve_tasks(["k/workload.yaml"])
    return Case.nominal(task.manifest, task.problem, H100)


def step(**config):
    variant = (its := case()).manifest.variants["main"]
    return make_plan(its, Candidate(variant, {**variant.default, **config})).steps[0]


def image(**config):
    built = RequestBuilder().build(step(**config).unit)
    assert not isinstance(built, CompileFailure), built.log
    return built.image


def tuned(cli):
    """Return what became of each config, and how the table says that the winner was checked."""
    [row] = cli("tune", "k/workload.yaml", "--tables", "tables", "--json").json["rows"]
    [entry] = yaml_text.load(Path(row["table"]))["entries"]
    return {each["config"].get("FAULT"): each.get("cause", "ok") for each in row["candidates"]}, entry["checked"]


@pytest.mark.public_spaces
def test_the_sample_has_exactly_the_configs_of_its_recorded_space(public_spaces):
    made = imported(public_spaces / "sample_T1_input.json")
    assert (made["configs"], made["checked"]) == (4362, None)
    assert "convolution_milo.cu: no such file" in made["warnings"][0]
    recorded = np.genfromtxt(public_spaces / "convolution_milo_A100.csv.gz", delimiter=",", skip_header=1)
    configs = {tuple(candidate.config.values())[:7] for candidate, _ in Space(case()).draw()}
    assert configs == set(map(tuple, recorded[:, :7].astype(int).tolist()))
    launch = step(block_size_x=48, block_size_y=2, tile_size_x=3, tile_size_y=4)
    assert (launch.grid, launch.block) == ((29, 512, 1), (48, 2, 1))
    assert launch.constants == (("d_filter", "d_filter", 900),)
    assert case().layouts["input_image"].shape == (4110 * 4110,)


def test_the_example_builds_from_its_source_where_it_is():
    made = imported(EXAMPLE / "filter.json", "--trust", "use_shared=1")
    assert (made["configs"], made["checked"], made["warnings"]) == (60, "trusted", [])
    assert not list(Path("k").glob("*.cu"))
    assert case().manifest.reference.config["use_shared"] == 1
    assert step(tile_size_x=4).grid == (8, 256, 1)
    validator("manifest").validate(yaml_text.load(Path("k/kernel.yaml")))


def test_a_scalar_that_equals_the_problem_size_cannot_change_without_it():
    imported(t1(ProblemSize=[N], GridDivX=["1024"]), "--unverified")

    def status(*values):
        options = [word for value in values for word in ("-p", value)]
        return CliRunner().invoke(main, ["candidates", "k", "--target", "sm90", *options]).exit_code

    assert [status(), status("n=500"), status("n=500", "problem_size_x=500")] == [0, 2, 0]


def test_an_unroll_factor_of_0_is_as_if_the_pragma_were_not_there():
    imported(Path(shutil.copytree(EXAMPLE, "t1")) / "filter.json")
    rolled, free = image(loop_unroll_factor_taps=1), image(loop_unroll_factor_taps=0)
    edit("t1/filter.cu", "#pragma unroll loop_unroll_factor_taps", "")
    assert rolled != free == image(loop_unroll_factor_taps=0)


def test_kernel_tuners_macros_reach_the_source():
    Path("f.cu").write_text("""
    #include <stdint.h>
    static_assert(kernel_tuner == 1 && block_size_x == 64 && block_size_y == 1 && block_size_z == 1, "");
    static_assert(grid_size_x == 11 && grid_size_y == 7 && grid_size_z == 1 && lambda == 3 && EXTRA == 5, "");
    __global__ void f(real* y, float* x, int32_t n) { register int i = threadIdx.x; y[i] = x[n]; }
    """)
    params = {"block_size_x": "[64]", "lambda": "[3]", "tile": "[3]", "real": "['float']"}
    keys = {"ProblemSize": [N, 7], "GridDivX": ["block_size_x*tile"], "CompilerOptions": ["-std=c++11", "-DEXTRA=5"]}
    made = imported(t1(params, KernelName="f", KernelFile="f.cu", LocalSize=None, **keys))
    assert (made["warnings"], step().grid) == ([], (11, 7, 1))
    assert image()
    validator("manifest").validate(yaml_text.load(Path("k/kernel.yaml")))


def test_a_global_size_may_count_threads_and_local_arguments_are_shared_memory():
    local = {"Type": "double", "MemoryType": "Local", "Size": "threads / 2"}
    keys = {"GlobalSizeType": "OpenCL", "GlobalSize": {"X": 1000, "Y": "3"}, "LocalSize": {"X": "threads"}}
    imported(t1({"threads": "[64]", "FAULT": "['none']"}, Arguments=[*ARGUMENTS, local], SharedMemory=16, **keys))
    assert (step().grid, step().shared, len(step().args)) == ((16, 3, 1), 272, 3)


def test_without_a_reference_the_user_must_choose(cli):
    imported(t1())
    assert "name a config to trust" in cli("tune", "k/workload.yaml", "--tables", "tables", status=2).stderr
    assert not Path("tables").exists()


def test_configs_are_checked_against_a_trusted_one_and_the_table_names_it(any_cli):
    imported(t1(), "--trust", "FAULT=none")
    edit("k/kernel.yaml", "{y: {relative: 0.0001, of_scale: 0.0001}}", "exact")
    assert tuned(any_cli) == ({"wrong": "wrong_value", "after": "write_after", "none": "ok"}, "trusted main FAULT=none")
    edit("k/kernel.yaml", "trust: {FAULT: none}", "trust: {FAULT: wrong}")
    assert tuned(any_cli) == (
        {"wrong": "ok", "after": "write_after", "none": "wrong_value"},
        "trusted main FAULT=wrong",
    )


def test_unverified_tuning_still_refuses_stray_writes_and_the_table_says_so(any_cli):
    imported(t1(), "--unverified")
    assert tuned(any_cli) == ({"wrong": "ok", "after": "write_after", "none": "ok"}, "unverified")
    assert "`checked: unverified`" in any_cli("tune", "k/workload.yaml", "--tables", "tables").stdout
    check = ["build", "k", "--tables", "tables", "--check", "--workload", "k/workload.yaml", "--require-measured"]
    assert "unverified" in any_cli(*check, status=1).stderr


def test_a_trusted_config_that_writes_nothing_vouches_for_nothing(any_cli):
    Path("idle.cu").write_text("__global__ void idle(float* y, float* x, int n) {}")
    imported(t1(KernelName="idle", KernelFile="idle.cu"), "--trust", "default")
    assert "can vouch for nothing" in any_cli("tune", "k/workload.yaml", status=2).stderr


def test_a_files_own_reference_and_data_are_used(any_cli):
    x = np.random.default_rng(0).normal(size=N).astype("f4")
    x.tofile("x.raw")
    (2 * x).tofile("y.raw")
    arguments = [ARGUMENTS[0], vector("x", "ReadOnly", FillType="BinaryRaw", DataSource="x.raw"), ARGUMENTS[2]]
    expected = {"TargetName": "y", "FillType": "BinaryRaw", "DataSource": "y.raw", "ValidationThreshold": 0}
    file = t1(Arguments=arguments, ReferenceArguments=[expected])
    assert "do not apply" in imported(file, "--unverified", status=2)
    imported(file)
    assert tuned(any_cli) == ({"wrong": "wrong_value", "after": "write_after", "none": "ok"}, "reference")


@pytest.mark.parametrize(("threshold", "verdict"), [(0.02, "wrong_value"), (0.02 * N, "ok")])
def test_an_absolute_difference_bounds_the_sum_of_the_errors(any_cli, threshold, verdict):
    arguments = [ARGUMENTS[0], vector("x", "ReadOnly", FillType="Generator", DataSource="i % 7"), ARGUMENTS[2]]
    expected = {"TargetName": "y", "FillType": "Generator", "DataSource": "2 * (i % 7) + 0.01"}
    expected |= {"ValidationMethod": "AbsoluteDifference", "ValidationThreshold": threshold}
    assert not imported(t1({"FAULT": "['none']"}, Arguments=arguments, ReferenceArguments=[expected]))["warnings"]
    [row] = any_cli("tune", "k/workload.yaml", "--json", status=int(verdict != "ok")).json["rows"]
    assert [each.get("cause", "ok") for each in row["candidates"]] == [verdict]


@pytest.mark.parametrize("text", ["3", "-i / 4", "1 + i // 4 * 0.5 if i % 4 < 3 else max(i, 9) ** 2", "int(i / 3)"])
def test_a_generator_gives_what_python_does(text):
    code = numpy_expression(DocValue(text, "t1.json"))
    assert np.array_equal(eval(code, {"np": np, "i": np.arange(20.0)}) + np.zeros(20), [eval(text) for i in range(20)])


@pytest.mark.parametrize("text", ["open('ran', 'w')", "i.__class__", "np.load(i)", "j", "'i'", "i +"])
def test_a_generator_that_is_not_arithmetic_is_not_translated(text):
    assert numpy_expression(DocValue(text, "t1.json")) is None


def test_keys_may_be_left_out_or_shortened_as_in_real_files():
    made = imported(t1(GlobalSizeType=None, CompilerOptions=["", "-use_fast_math  -D A=2 -std=c++11"]))
    assert (step().grid, step().unit.flags, "A=2" in step().unit.defines) == ((2, 1, 1), ("-use_fast_math",), True)
    assert ["counts blocks" in warning for warning in made["warnings"]] == [True]


def test_a_source_with_host_code_is_imported_for_nvcc():
    Path("host.cu").write_text("#include <unistd.h>\n__global__ void f(float* y, const float* x, int n) {}")
    [warning] = imported(t1(KernelFile="host.cu", KernelName="f"))["warnings"]
    assert ("unistd.h" in warning, step().unit.compiler) == (True, "nvcc")


def test_an_illegal_default_gives_way_to_the_nearest_legal_config():
    params = {"FAULT": "['none']", "A": "[1, 2, 4]", "B": "[1, 2]"}
    assert "has A=4" in imported(t1(params, ["A * B >= 4"]), "--trust", "default")["warnings"][0]
    manifest = case().manifest
    assert manifest.reference.config == manifest.variants["main"].default == {"FAULT": "none", "A": 4, "B": 1}


def test_a_space_of_any_size_is_imported_if_its_conditions_leave_few_configs():
    params = {"FAULT": "['none']", **dict.fromkeys("abcdef", "range(1, 101)")}
    imported(t1(params, ["a * d <= 3", "c == e + 98", "f % 50 == 0", "b + a == 4"]))
    found = {tuple(each.config[name] for name in "abcdef") for each, _ in Space(case()).draw()}
    pairs = [(1, 1), (1, 2), (1, 3), (2, 1), (3, 1)]
    assert found == {(a, 4 - a, e + 98, d, e, f) for a, d in pairs for e in (1, 2) for f in (50, 100)}


@pytest.mark.gpu
def test_every_config_of_the_example_agrees_with_the_trusted_one():
    imported(EXAMPLE / "filter.json", "--trust", "default")
    result = CliRunner().invoke(main, ["tune", "k/workload.yaml", "--json"], catch_exceptions=False)
    [row] = json.loads(result.stdout)["rows"]
    assert (row["tried"], row["failures"]) == (60, {})


@pytest.mark.parametrize(
    "text",
    ["[1, 2.5, -3]", "range(2, 9, 3)", "[1] + list(range(32, 97, 32))", "[2**i for i in range(6) if i != 2]", "['a']"],
)
def test_lists_of_values_are_pythons(text):
    assert read_list(DocValue(text, "test")) == list(eval(text))


def test_conditions_mean_what_they_do_in_python():
    rng, values = random.Random(9), dict.fromkeys("xyz", (1, 2, 3, 8))

    def term(depth):
        if depth == 0 or rng.random() < 0.2:
            return rng.choice("xyz")
        return f"({term(depth - 1)} {rng.choice(['+', '-', '*', '/', '/', '//', '%'])} {term(depth - 1)})"

    names, compared = SymbolTable(), 0
    for name in values:
        names.declare(name)
    for _ in range(300):
        form = rng.choice(["{} == {}", "{} < {} <= {}", "{} and not {} or {} > 1", "({} or {}) >= {}", "{} in [{}, 2]"])
        text = form.format(term(3), term(2), term(1))
        restated = names.parse(
            DocValue(
                ExpressionTranslator(values, dict(zip("xyz", "xyz", strict=True)), []).condition(DocValue(text, "t")),
                "t",
            )
        )
        for _ in range(8):
            scope = {name: rng.choice(options) for name, options in values.items()}
            try:
                want = eval(text, {name: Fraction(value) for name, value in scope.items()})
            except ZeroDivisionError:
                continue
            assert bool(restated(dict(scope))) == bool(want), (text, scope)
            compared += 1
    assert compared > 1500


CODE = "__import__('pathlib').Path('ran').touch()"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"params": {"FAULT": CODE}}, "TuningParameters[0].Values: `__import__"),
        ({"params": {"FAULT": f"[{CODE}]"}}, "is not allowed"),
        ({"params": {"FAULT": "['a\\n#error']"}}, "expected a number or a name"),
        ({"params": {"FAULT": "range(10**12)"}}, "limit of 10,000 values"),
        ({"params": dict.fromkeys("abcd", "range(100)")}, "100,000,000 combinations"),
        ({"conditions": [CODE]}, "Conditions[0].Expression"),
        ({"conditions": ["FAULTS == 'none'"]}, "did you mean 'FAULT'"),
        ({"conditions": ["1 > 2"]}, "no config is legal"),
        ({"KernelName": "f(); int g"}, "KernelName: expected a C++ name"),
        ({"Language": "OpenCL"}, "Language: expected CUDA"),
        ({"GridDivX": ["2"]}, "needs a ProblemSize"),
        ({"Arguments": ARGUMENTS[1:]}, "has no output"),
        ({"Arguments": [vector("y", "WriteOnly", Size=CODE)]}, "Arguments[0].Size"),
        ({"Arguments": [vector("y", "WriteOnly", FillValue=CODE)]}, "FillValue: expected a number"),
        ({"Arguments": [vector("y): pass #", "WriteOnly")]}, "Name: expected a name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_message_and_nothing_is_run_or_written(change, message):
    error = imported(t1(**change), status=2)
    assert error.startswith("error: t1.json")
    assert message in error
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--trust", "FAULT=non"], "did you mean 'none'"),
        (["--trust", "FAULT=after"], "that config is illegal"),
        (["--trust", "none"], "expected `default`, or NAME=VALUE"),
        (["--trust", "default", "--unverified"], "not both"),
    ],
)
def test_a_config_to_trust_must_be_one_of_the_space(options, message):
    assert message in imported(t1(conditions=["FAULT != 'after'"]), *options, status=2)


def test_what_is_left_out_is_said():
    made = imported(t1(CompilerOptions=["--pre-include=other.h", "-use_fast_math"], GridDivx_=1))
    assert step().unit.flags == ("-use_fast_math",)
    assert ["GridDivx_" in made["warnings"][0], "--pre-include" in made["warnings"][1]] == [True, True]


def test_a_macro_cannot_depend_on_a_run_time_value(cli):
    kernel = copy_kernel(PLANTED, defines={"HALF": {"value": "n // 2"}})
    assert "n is not one" in cli("lookup", kernel, "-p", "n=8", "--target", "sm90", status=2).stderr
