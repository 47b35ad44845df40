"""This file lets the tests of the built-in kernels read each shipped manifest and table only once."""

from functools import cache
from pathlib import Path

import pytest

from kernelctl.files import KERNELS
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.tables.folders import SHIPPED
from kernelctl.spec.tables.table import load_table

cached_manifest, cached_table = cache(load_manifest), cache(load_table)


@pytest.fixture(autouse=True)
def shipped_files_are_read_once(monkeypatch):
    """Share what `load` reads from the package, which no test edits. Any other file is read afresh."""

    def manifest(kernel):
        return (cached_manifest if Path(kernel).is_relative_to(KERNELS) else load_manifest)(kernel)

    def table(manifest, path):
        return (cached_table if path.is_relative_to(SHIPPED) else load_table)(manifest, path)

    monkeypatch.setattr("kernelctl.runtime.loading.load_manifest", manifest)
    monkeypatch.setattr("kernelctl.spec.tables.folders.load_table", table)
