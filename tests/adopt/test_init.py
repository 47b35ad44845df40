"""`init`, `doctor`, the schemas, completion and `export`."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from support import PLANTED, ROOT, copy_kernel, edit, sizes
from support.schemas import validator

from kernelctl.adopt import doctor
from kernelctl.cli import main
from kernelctl.compiler.backends import nvrtc
from kernelctl.errors import InputError
from kernelctl.spec import yaml_text
from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.reader import load_manifest

SOURCE = """
#ifndef UNROLL
#define UNROLL 4
#endif
// __global__ void retired(float* x) {}
__global__ void declared(float* x);
using index_t = long long;
namespace lib { namespace detail { struct Unused {}; }
struct Shape { const float *scales, *more; int rows, columns; };

template <typename T, int WIDTH = 64, bool EXACT = true>
static __global__ void __launch_bounds__((256), 1)
scale(T* __restrict__ const out, T const* in, Shape shape, index_t stream, double alpha) {
    __shared__ T tile[TILE_M][TILE_N];
    tile[0][threadIdx.x] = in[UNROLL * WIDTH];
    out[stream] = tile[0][1] * shape.scales[shape.rows] * alpha;
}
}
extern "C" __global__ void other(unsigned y[], const float4* x) { y[0] = x[0].x; }
#ifndef __CUDACC_RTC__
#include <vector>
int main() { other<<<1, 1>>>(nullptr, nullptr); }
#endif
"""
FOLDERS = ("kernels", "tests/kernels", "docs/examples")
MANIFESTS = sorted(path for folder in FOLDERS for path in ROOT.glob(f"{folder}/*/kernel.yaml"))


def run(*args, status=0):
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout if status == 0 else result.stderr


def test_a_new_kernel_goes_from_init_to_a_report(any_cli):
    assert "kernelctl tune kernels/my-op/workload.yaml" in any_cli("init", "kernels/my-op").stdout
    workload = Path("kernels/my-op/workload.yaml")
    edit(workload, "m: [1024, 4096], n: 4096", "m: 70, n: 50")
    edit("kernels/my-op/kernel.yaml", "[4, 8, 16]", "[8]")
    [tuned] = any_cli("tune", workload, "--json").json["rows"]
    any_cli("build", "kernels/my-op", "--check", "--out", "bundle")
    results = any_cli("bench", workload, "--json")
    assert [(row["kernel"], row["config"]) for row in results.json["rows"]] == [("my_op", tuned["config"])]
    Path("results.json").write_text(results.stdout)
    assert re.search(r"m=70 n=50 +exact", run("report", "results.json"))


def test_init_writes_over_nothing():
    Path("mine").mkdir()
    Path("mine/reference.py").write_text("precious")
    assert "mine/reference.py already exists" in run("init", "mine", status=2)
    assert [path.read_text() for path in Path("mine").iterdir()] == ["precious"]
    assert "names the kernel" in run("init", "2d", status=2)


def test_a_draft_has_all_that_the_signature_shows_and_compiles():
    Path("ops.cu").write_text(SOURCE)
    assert "--entry: lib::scale, other\n" in run("init", "k", "--from", "ops.cu", status=2)
    assert "It compiles for sm90" in run("init", "k", "--from", "ops.cu", "--entry", "scale")
    draft = yaml_text.load(Path("k/kernel.yaml"))
    validator("manifest").validate(draft)
    assert (list(draft["problem"]), list(draft["scalars"])) == (["rows", "columns", "stream_"], ["alpha"])
    assert draft["tensors"] == {"out": "out f32[rows]"} | dict.fromkeys(["in_", "scales", "more"], "in f32[rows]")
    variant = draft["variants"]["main"]
    assert (variant["source"], variant["entry"]) == ("../ops.cu", "lib::scale<float, {WIDTH}, {EXACT}>")
    shape = "struct(scales=scales, more=more, rows=i32(rows), columns=i32(columns))"
    assert variant["args"] == f"out, in_, {shape}, i64(stream_), f64(alpha)"
    assert variant["params"].keys() == {"TILE_M", "TILE_N", "UNROLL", "WIDTH", "EXACT"}
    made = json.loads(run("init", "other", "--from", "ops.cu", "--entry", "other", "--json"))
    assert (made["files"][0], made["fault"]) == ("other/kernel.yaml", None)


def test_a_draft_cannot_be_tuned_until_it_has_a_reference(cli):
    run("init", "k", "--from", ROOT / "tests/kernels/transpose/transpose.cu")
    assert "write what the kernel should compute" in cli("tune", "k/workload.yaml", status=2).stderr


@pytest.mark.parametrize(
    ("source", "status", "message"),
    [
        ("int main() {}", 2, "no definition of a __global__"),
        ("__global__ void f(const float* x) {}", 2, "no output to check"),
        ("__global__ void f(float** rows) {}", 2, "cannot draft the parameter `float** rows`"),
        ("#include <nowhere.h>\n__global__ void f(float* y) {}", 0, "does not build yet"),
    ],
)
def test_a_source_that_cannot_be_drafted_is_explained(source, status, message):
    Path("f.cu").write_text(source)
    result = CliRunner().invoke(main, ["init", "k", "--from", "f.cu"], catch_exceptions=False)
    assert (result.exit_code, Path("k").exists()) == (status, status == 0)
    assert message in result.stderr


def statuses(finished):
    assert all(check["remedy"] for check in finished.json["checks"] if check["status"] != "ok")
    return {(check["check"], check["status"]) for check in finished.json["checks"] if check["status"] != "ok"}


def test_doctor_finds_nothing_wrong_with_a_sound_machine(any_cli):
    checks = any_cli("doctor", "--need-gpu", "--json").json["checks"]
    assert [check["check"] for check in checks] == ["driver", "GPU", "NVRTC", "headers", "cache", "tables"]


def test_doctor_says_how_to_mend_the_device(cli):
    assert statuses(cli("doctor", "--json", present=False)) == {("driver", "warning")}
    assert statuses(cli("doctor", "--json", "--need-gpu", version=12040, status=3)) == {("driver", "failed")}
    assert statuses(cli("doctor", "--json", capability=[7, 0])) == {("GPU", "warning")}
    assert statuses(cli("doctor", "--json", name="NVIDIA H20")) == {("tables", "warning")}


def test_doctor_says_how_to_mend_the_cache_and_the_tables(cli):
    Path("cache/journal.sqlite").write_text("not a database, but long enough to be taken for one")
    shutil.copytree(ROOT / "profiles/tables", "profiles/tables")
    edit("profiles/tables/h100-80gb-hbm3-132sm/gemm.yaml", "variant: wgmma", "variant: gone")
    assert statuses(cli("doctor", "--json", status=3)) == {("cache", "failed"), ("tables", "failed")}


def test_doctor_compiles_the_headers(fake, monkeypatch):
    monkeypatch.setattr(nvrtc, "include_folders", tuple)
    [finding] = [finding for finding in doctor.examine([], False) if finding.status == "failed"]
    assert finding.check == "headers"
    assert "nvidia-cuda-cccl" in finding.remedy


def test_the_schemas_accept_every_file_in_the_repository():
    manifests, workloads = validator("manifest"), validator("workload")
    for path in [*MANIFESTS, ROOT / "kernelctl/adopt/starter/kernel.yaml"]:
        manifests.validate(yaml_text.load(path))
    for path in ROOT.glob("profiles/workloads/*.yaml"):
        workloads.validate(yaml_text.load(path))
    assert workloads.is_valid({"format": 1, "problems": [{"kernel": "gemm", "m": 1}]})
    for bad in ([], [{"m": 1}], [{"kernel": "gemm", "m": []}], [{"kernel": "gemm", "m": -1}]):
        assert not workloads.is_valid(bad)


def test_the_schema_has_every_key_that_the_reader_knows(monkeypatch):
    def property_sets(node):
        if isinstance(node, dict) and node.get("additionalProperties") is False and "properties" in node:
            yield frozenset(node["properties"])
        for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
            yield from property_sets(child)

    known, fields = set(), DocValue.fields

    def spy(self, required=(), optional=(), what="key"):
        if what == "key" and self.file.endswith("kernel.yaml"):
            known.add(frozenset([*required, *optional]))
        return fields(self, required, optional, what)

    monkeypatch.setattr(DocValue, "fields", spy)
    for path in [*MANIFESTS, copy_kernel(PLANTED, top={"reference": {"trust": {}}}, defines={"A": {"value": 1}})]:
        load_manifest(path)
    assert known == set(property_sets(validator("manifest").schema))


@pytest.mark.parametrize(
    "change",
    [{"gird": 1}, {"params": {"A": []}}, {"pdl": "yes"}, {"top": {"tensors": {"y": "output f32[n]"}}}],
    ids=str,
)
def test_the_schema_refuses_what_the_reader_refuses(change):
    folder = copy_kernel(PLANTED, **change)
    with pytest.raises(InputError):
        load_manifest(folder)
    assert not validator("manifest").is_valid(yaml.safe_load((folder / "kernel.yaml").read_text()))


def test_every_command_takes_json():
    assert [
        name for name, command in main.commands.items() if all("--json" not in p.opts for p in command.params)
    ] == []
    assert json.loads(run("schema", "workload", "--json", "-o", "s.json")) == {"file": "s.json"}
    assert json.loads(run("schema", "workload", "--json")) == json.loads(Path("s.json").read_text())
    results = ROOT / "docs/results/gemm.json"
    report = json.loads(run("report", results, "--baseline", results, "--json"))
    assert {change["verdict"] for change in report["comparison"]} == {"same"}
    score = json.loads(results.read_text())["score"]
    assert report["runs"][0]["kernels"]["gemm"]["over_best_peer"] == pytest.approx(score, abs=1e-3)


def test_the_shell_completes_commands_and_options():
    def complete(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" ")), "_KERNELCTL_COMPLETE": "bash_complete"}
        return CliRunner().invoke(main, env=words, prog_name="kernelctl").stdout.split()

    assert complete("kernelctl doc") == ["plain,doctor"]
    assert complete("kernelctl report --format ma") == ["plain,markdown"]


def test_export_writes_the_journal_as_csv_and_t4(cli):
    kernel = copy_kernel(PLANTED, params={"FAULT": {"values": ["wrong", "trap", "none"], "scope": "template"}})
    assert "no results for planted" in run("export", kernel, status=2)
    tuned = cli("tune", kernel, *sizes(n="2000,3000"), "--json").json["rows"][0]
    lines = list(csv.DictReader(io.StringIO(run("export", kernel))))
    assert len(lines) == 6
    found = {line["config.FAULT"]: (line["status"], line["us"]) for line in lines if line["problem.n"] == "2000"}
    assert found == {"wrong": ("wrong_value", ""), "trap": ("crash", ""), "none": ("ok", f"{tuned['us']:g}")}

    assert "choose with -p" in run("export", kernel, "-o", "t4.json", status=2)
    run("export", kernel, "-p", "n=2000", "-o", "t4.json")
    results = {each["configuration"]["FAULT"]: each for each in json.loads(Path("t4.json").read_text())["results"]}
    assert [results[name]["invalidity"] for name in ("wrong", "trap", "none")] == ["correctness", "runtime", "correct"]
    assert results["none"]["measurements"][0]["value"] == pytest.approx(tuned["us"] / 1e3, rel=1e-3)
    assert json.loads(run("export", kernel, "-p", "n=2000", "--json")) == json.loads(Path("t4.json").read_text())
    assert "unknown problem key 'q'" in run("export", kernel, "-p", "q=1", status=2)
    assert "no such results" in run("export", kernel, "--gpu", "other", status=2)
