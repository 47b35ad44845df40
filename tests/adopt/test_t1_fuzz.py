"""A damaged T1 file gives a kernel folder or a clear error, within caps on memory and time."""

import json
import shutil
from pathlib import Path

import pytest
from support import H100, ROOT
from support.fuzzing import fuzz, mutate_document, mutate_text

from kernelctl.adopt.t1 import importer
from kernelctl.spec.workload import resolve_tasks

EXAMPLE = ROOT / "docs/examples/t1"


def samples():
    """Return the example, and a copy in KTT's style that has the keys that the example lacks."""
    example, other = (json.loads((EXAMPLE / "filter.json").read_text()) for _ in range(2))
    kernel = other["KernelSpecification"]
    for key in ("ProblemSize", "GridDivX", "GridDivY"):
        kernel.pop(key, None)
    vector = {"Type": "float", "MemoryType": "Vector", "Size": "64 * max(tile_size_x)"}
    kernel |= {"GlobalSizeType": "OpenCL", "GlobalSize": {"X": "4096 / tile_size_x"}, "LocalSize": {"X": "32"}}
    kernel |= {"SharedMemory": 128, "CompilerOptions": ["-I.", "-DA=1", "--use_fast_math"]}
    kernel["Arguments"] = [
        {**vector, "Name": "y", "AccessType": "WriteOnly", "FillType": "Constant", "FillValue": 0},
        {**vector, "Name": "x", "AccessType": "ReadOnly", "FillType": "BinaryRaw", "DataSource": "filter.cu"},
        {"Name": "tile", "Type": "custom", "TypeSize": 12, "MemoryType": "Local", "Size": "tile_size_x"},
        {"Name": "n", "Type": "int32", "MemoryType": "Scalar", "FillValue": 64},
        {"Name": "alpha", "Type": "double", "MemoryType": "Scalar", "FillValue": 0.5},
    ]
    check = {"ValidationMethod": "AbsoluteDifference", "ValidationThreshold": 0.01}
    kernel["ReferenceArguments"] = [{"TargetName": "y", "FillType": "Constant", "FillValue": 1, **check}]
    other["Budget"] = [{"Type": "ConfigurationFraction", "BudgetValue": 0.5}]
    return [example, other]


@pytest.fixture
def read(monkeypatch):
    shutil.copytree(EXAMPLE, "t1")
    monkeypatch.setattr(importer, "first_fault", lambda *_: None)  # compiling is slow, and reads nothing of the file
    monkeypatch.setattr("kernelctl.adopt.scaffold.schema_text", str)

    def import_and_load(data):
        shutil.rmtree("k", ignore_errors=True)
        Path("t1/input.json").write_bytes(data)
        importer.import_t1(Path("t1/input.json"), Path("k"), H100, None, False)
        resolve_tasks(["k/workload.yaml"])

    return import_and_load


def test_fuzz_the_values_of_t1_files(read):
    outcomes = fuzz(lambda document: read(json.dumps(document).encode()), samples(), mutate_document, cases=150)
    assert outcomes["read"] > 10 < outcomes["refused"]


def test_fuzz_the_text_of_t1_files(read):
    outcomes = fuzz(read, [json.dumps(sample).encode() for sample in samples()], mutate_text, cases=100)
    assert outcomes["read"] > 2 < outcomes["refused"]
