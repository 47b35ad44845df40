"""These tests open the tables, workloads and targets that commit 06351b3 shipped, in place of a user's own."""

import subprocess
from pathlib import Path

import pytest
import yaml
from support import TESTS

from kernelctl.runtime.loading import open_store
from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.manifest.specialize import for_text
from kernelctl.spec.tables.table import load_table
from kernelctl.spec.target import _read_target, find_target
from kernelctl.spec.workload import resolve_tasks


@pytest.fixture(autouse=True)
def released_files():
    subprocess.run(["tar", "xf", TESTS / "spec/released/profiles.tar.xz"], check=True)


def test_every_entry_of_formats_1_and_2_keeps_its_config_and_its_evidence():
    formats = set()
    for path in Path("tables").glob("*/*.yaml"):
        stored = yaml.load(path.read_text(), yaml.CSafeLoader)
        formats.add(stored["format"])
        if special := stored.get("specializes"):
            manifest = for_text(load_manifest(special["kernel"]), special["text"])
        else:
            manifest = load_manifest(stored["kernel"])
        entries = load_table(manifest, path).entries
        assert not [entry.outdated for entry in entries if entry.outdated]
        assert [(entry.candidate.to_json(), entry.us, list(entry.cubins), entry.launch) for entry in entries] == [
            ({key: row[key] for key in ("variant", "config")}, row["us"], row["cubins"], row["launch"])
            for row in stored["entries"]
        ]
    assert formats == {1, 2}


def test_an_old_range_is_still_served():
    store = open_store("gemm", ["tables"], None)
    problem = {"batch": 1, "m": 12, "n": 256, "k": 7168, "dtype": "bf16", "layout": "nt"}
    said = store.explain(problem, store.tables[0].gpu, None)
    assert (said["source"], said["config"]["TILE_M"], said["config"]["SPLIT_K"]) == ("exact", 16, 8)


def test_every_workload_opens():
    counts = {path.stem: len(resolve_tasks([str(path)])) for path in Path("workloads").iterdir()}
    assert (len(counts), counts["gemm"]) == (14, 21) and all(counts.values())


def test_every_target_opens():
    for path in Path("targets").iterdir():
        assert (
            _read_target(DocValue(yaml.safe_load(path.read_text()), str(path)), path.stem).card
            == find_target(path.stem).card
        )
