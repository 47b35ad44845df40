"""These tests cover `kernelctl report` and the regression gate."""

import base64
import csv
import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt
from support import PLANTED, ROOT, copy_kernel, sizes, small_transpose
from support.cli import Cli

from kernelctl.cli import main
from kernelctl.measure.results import Timing
from kernelctl.report.journal_summary import Trial, param_sensitivities
from kernelctl.report.labels import ProblemLabels

RESULTS = ROOT / "docs/results"
MACHINE = json.loads((RESULTS / "gemm.json").read_text())["machine"]
HOSTILE = "=1+<script>document.title='ran'</script>|*a* _b_ `c` [d](e) $\\f{$ &amp; http://g.example"
SMALL = sizes(m=70, n=50)


def report(*args, status=0):
    result = CliRunner().invoke(main, ["report", *map(str, args)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout if status < 2 else result.stderr


def row(m=1, us=10.0, **fields):
    work = {"flops": 1000 * m, "bytes": 1000, "default_us": 20.0, "noise": 0.001, "peers": {"rival": 15.0}}
    return {"kernel": "k", "problem": {"m": m}, "us": us, **work} | fields


def saved(name, *rows, **machine):
    Path(name).write_text(json.dumps({"format": 1, "machine": MACHINE | machine, "rows": rows}))
    return name


def chart_texts(page):
    charts = [ElementTree.fromstring(base64.b64decode(data)) for data in re.findall(r'base64,([^"]+)"', page)]
    return [[text.text for text in chart.iterfind(".//{*}text")] for chart in charts]


@pytest.fixture
def hostile():
    fields = {"kernel": HOSTILE, "peers": {HOSTILE: 5}, "variant": HOSTILE, "config": {}}
    return saved("hostile.json", row(1, **fields), row(2, None, error=f"{HOSTILE}\n\x1b[2J", **fields))


@pytest.mark.parametrize("name", ["gemm", "fp8", "grouped", "quant"])
def test_a_report_agrees_with_the_run_and_says_how_it_was_measured(name):
    results = json.loads((RESULTS / f"{name}.json").read_text())
    for form in ("terminal", "markdown"):
        text = report(RESULTS / f"{name}.json", "--format", form)
        assert float(re.search(r"([\d.]+)x over the best peer", text)[1]) == pytest.approx(results["score"], abs=6e-4)
        assert all(str(results["machine"][key]) in text for key in ("card", "compiler", "clock_mhz", "method"))
    lines = csv.DictReader(io.StringIO(report(RESULTS / f"{name}.json", "--format", "csv")))
    expected = [(each["problem"]["n"], each["us"]) for each in results["rows"]]
    assert [(int(line["problem.n"]), float(line["us"])) for line in lines] == expected


def test_a_live_peer_goes_before_its_recorded_time_and_a_recorded_one_is_marked():
    text = report(saved("a.json", row(recorded_peers={"rival": 1, "absent": 12})), "--format", "markdown")
    assert "| vs rival | vs absent (recorded) |" in text
    assert "| 2.00x | 1.50x | 1.20x |" in text
    assert "1.200x over the best peer" in text


def test_labels_leave_out_only_what_the_usual_values_say():
    problems = [{"m": m, "t": "f16"} | dict.fromkeys("abcde", 0) | {key: 1} for m, key in enumerate("abcde")]
    labels = ProblemLabels(problems)
    assert [labels(problem) for problem in problems[:2]] == ["m=0 a=1", "m=1 b=1"]
    assert labels.usual == {"t": "f16"} | dict.fromkeys("abcde", 0)


def test_the_readme_chart_shows_the_committed_results():
    """`kernelctl report docs/results/gemm.json -o docs/speedup.svg` writes it again."""
    report(RESULTS / "gemm.json", "-o", "speedup.svg")
    fresh, committed = (
        [text.text for text in ElementTree.parse(path).iterfind(".//{*}text")]
        for path in ("speedup.svg", ROOT / "docs/speedup.svg")
    )
    assert fresh == committed
    assert "m=8192 n=8192 k=8192" in fresh


def test_users_text_stays_text(hostile):
    parsed = MarkdownIt("js-default", {"html": True}).parse(report(hostile, "--format", "markdown"))
    inline = [token.children for token in parsed if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text"}
    assert f"vs {HOSTILE}" in ["".join(child.content for child in children) for children in inline]
    assert next(csv.DictReader(io.StringIO(report(hostile, "--format", "csv"))))["kernel"] == f"'{HOSTILE}"
    assert HOSTILE in report(hostile)
    assert "?[2J" in report(hostile)
    page = report(hostile, "--format", "html")
    assert "<script" not in page
    assert any(HOSTILE in text for text in chart_texts(page)[0])


def test_a_browser_draws_every_chart_and_runs_nothing(hostile):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium")
    report(RESULTS / "gemm.json", hostile, "-o", "report.html")
    assert not re.search(r'(src|href)="(?!data:|#)', Path("report.html").read_text())
    Path("probe.html").write_text(
        """<iframe src="report.html" onload="const page = this.contentDocument; document.body.textContent =
        JSON.stringify([page.title, [...page.images].map(i => i.naturalWidth), page.scripts.length])"></iframe>"""
    )
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--allow-file-access-from-files"]
    flags += [f"--user-data-dir={Path('profile').resolve()}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *flags, "--dump-dom", Path("probe.html").resolve().as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    title, widths, scripts = json.loads(re.search(r"<body>(.*)</body>", shown, re.DOTALL)[1])
    assert (title, scripts, len(widths)) == ("kernelctl report", 0, 5)
    assert min(widths) > 400


def test_a_tunables_effect_is_that_of_the_best_config_with_each_value():
    times = {(1, 8, 0): 10, (1, 8, 1): 99, (1, 16, 0): 40, (2, 8, 0): 100, (2, 16, 0): 100}
    trials = [Trial("g", {"m": m}, "v", {"A": a, "B": b}, "screen", Timing((us,))) for (m, a, b), us in times.items()]
    found = [(effect.param, effect.ratios) for effect in param_sensitivities(trials)]
    assert found == [("B", pytest.approx({0: 1, 1: 9.9})), ("A", pytest.approx({8: 1, 16: 2}))]


def test_the_journal_adds_tunables_and_failures_of_the_same_problems(cli):
    cli("tune", small_transpose(), *SMALL, "--tables", "tables")
    Path("a.json").write_text(cli("bench", "kernel", *SMALL, "--tables", "tables", "--json").stdout)
    assert re.search(r"tiled +TILE +16: \+\d+%, 32: \+\d+%", report("a.json"))
    assert {"tiled: TILE", "tiled: PAD"} <= set(chart_texts(report("a.json", "--format", "html"))[-1])
    assert "Tunables" not in report("a.json", "--no-journal")
    assert "Tunables" not in report(saved("other.json", row(kernel="transpose")))

    planted = {"FAULT": {"values": ["wrong", "after", "none"], "scope": "template"}}
    cli("tune", copy_kernel(PLANTED, "planted", params=planted), "-p", "n=2000", "--tables", "tables")
    text = report(saved("b.json", row(kernel="planted", problem={"n": 2000})))
    assert re.search(r"wrong_value +only FAULT=wrong .* 1\n", text)
    assert re.search(r"write_after +only FAULT=after .* 1\n", text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: not JSON"),
        ("[]", "not the output of"),
        ('{"rows": 1, "rows": 2}', "duplicate key 'rows'"),
        ("[" * 100_000, "recursion"),
        ({"format": 3}, "format 3 is newer"),
        ({"rows": []}, "there are no results"),
        ({"machine": {}}, "machine.card: expected text"),
        ({"rows": [row(), row()]}, "a second row for k m=1"),
        ({"rows": [None]}, "missing key 'us'"),
        ({"rows": [row(kernel="\ud800")]}, "surrogates not allowed"),
        ({"rows": [{"kernel": "k"}]}, "missing key 'us'"),
        *(({"rows": [row(us=us)]}, "rows[0].us: expected a positive") for us in (0, -1, "9", True, 10**400, 1e999)),
        ({"rows": [row(noise=float("nan"))]}, "rows[0].noise"),
        ({"rows": [row(problem={"m": [1]})]}, "rows[0].problem.m"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_gets_one_message(text, message):
    document = text if isinstance(text, str) else json.dumps({"machine": MACHINE, "rows": [row()]} | text)
    Path("bad.json").write_text(document)
    error = report("bad.json", status=2)
    assert error.startswith("error: bad.json: ")
    assert message in error


@pytest.mark.parametrize(
    ("us", "noise", "options", "verdict"),
    [
        (10.5, 0, [], "same"),
        (11, 0.01, [], "slower"),
        (11, 0.06, [], "within noise"),
        (11, 0, ["--threshold", 12], "same"),
        (10.2, 0, ["--threshold", 1], "slower"),
        (5, 0, [], "faster"),
    ],
)
def test_the_gate_fails_only_beyond_both_threshold_and_noise(us, noise, options, verdict):
    for old, new in ((noise, 0), (0, noise)):
        files = [saved("new.json", row(us=us, noise=new)), "--baseline", saved("old.json", row(noise=old))]
        text = report(*files, *options, "--format", "csv", status=int(verdict == "slower"))
        assert next(csv.DictReader(io.StringIO(text)))["verdict"] == verdict


def test_the_gate_lists_added_and_missing_cases_and_needs_one_in_common():
    old = saved("old.json", row(1), row(2), row(4))
    text = report(saved("new.json", row(3), row(1), row(4, None, skipped="too large")), "--baseline", old)
    verdicts = dict(re.findall(r"^k m=(\d) +([a-z]+(?: [a-z]+)?)", text, re.MULTILINE))
    assert verdicts == {"1": "same", "2": "missing", "3": "added", "4": "not timed"}
    assert "nothing was compared" in report(saved("new.json", row(3)), "--baseline", old, status=2)


@pytest.mark.parametrize("machine", [{"gpu": "h200-132sm"}, {"method": "warm-1"}, {"sms_cap": 64}])
def test_the_gate_refuses_another_gpu_or_method_unless_told(machine):
    files = [saved("new.json", row(us=20)), "--baseline", saved("old.json", row(), **machine)]
    assert "--allow-different" in report(*files, status=2)
    assert "1 slower" in report(*files, "--allow-different", status=1)


def test_bench_gates_its_own_run(cli):
    bench = ["bench", small_transpose(), *SMALL]
    Path("old.json").write_text(cli(*bench, "--json").stdout)
    bench += ["--baseline", "old.json"]
    assert "0 slower, 1 same" in cli(*bench).stdout
    slow = cli(*bench, "--json", speed=1.1, status=1)
    assert [change["verdict"] for change in slow.json["comparison"]] == ["slower"]
    assert "slower than old.json: transpose m=70 n=50" in slow.stderr
    refused = cli(*bench, "--sms", 64, status=2).stderr
    assert "number of SMs is 132" in refused
    assert "[1/1]" not in refused


@pytest.mark.gpu
def test_on_a_gpu_an_unchanged_kernel_passes_five_times_and_a_tenth_more_time_fails(tmp_path):
    cli = Cli(False, tmp_path)
    bench = ["bench", "gemm", *sizes(m=16, n=4096, k=14336), "--no-peers"]
    results = cli(*bench, "--json").json
    Path("old.json").write_text(json.dumps(results))
    for _ in range(5):
        cli(*bench, "--baseline", "old.json")
    results["rows"][0]["us"] /= 1.1
    Path("old.json").write_text(json.dumps(results))
    assert "slower than old.json" in cli(*bench, "--baseline", "old.json", status=1).stderr
