"""These tests open results and recorded peers of format 1. The files in released/ are cut from real ones."""

import csv
import io
import json
from pathlib import Path

from click.testing import CliRunner
from support import H100

from kernelctl.bench.recorded_peers import RecordedPeers
from kernelctl.cli import main
from kernelctl.spec.workload import resolve_tasks

RELEASED = Path(__file__).parent / "released"


def test_every_figure_of_format_1_results_is_reported_and_can_be_a_baseline():
    results = str(RELEASED / "results.json")
    result = CliRunner().invoke(main, ["report", results, "--baseline", results, "--format", "csv"])
    lines = csv.DictReader(io.StringIO(result.stdout))
    for row, line in zip(json.loads(Path(results).read_text())["rows"], lines, strict=True):
        figures = {key: row[key] for key in ("us", "noise", "default_us", "no_pdl_us", "flops", "bytes", "turns")}
        figures |= {f"peer.{name}": us for name, us in row["peers"].items()}
        figures |= {f"recorded.{name}": us for name, us in row["recorded_peers"].items()}
        assert {key: float(line[key]) for key in figures} == figures
        assert line["verdict"] == "same"


def test_recorded_peers_of_format_1_give_their_times():
    recorded = RecordedPeers(RELEASED / "recorded_peers.yaml")
    recorded.check_is_for(H100)
    [gemm] = resolve_tasks(["gemm"], ["m=1", "n=6144", "k=4096"])
    [quantised] = resolve_tasks(["gemm_quant"], ["m=1", "n=28672", "k=4096"])
    assert recorded.times(gemm) == {"cublas": 21.49}
    assert recorded.times(quantised) == json.loads((RELEASED / "results.json").read_text())["rows"][1]["recorded_peers"]
