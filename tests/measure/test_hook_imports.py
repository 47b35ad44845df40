"""These tests cover what hooks import: that kernels never share it, that the journal sees it, and what is sent."""

import importlib
import sys
from pathlib import Path

import pytest
from support import H100, edit, small_transpose

from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import InputError
from kernelctl.measure.cluster import transfer
from kernelctl.spec.manifest.hooks import call_hook, scope_of
from kernelctl.spec.manifest.model import Hook
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Case
from kernelctl.tuner.journal_key import verification_inputs

ADD_TO_PATH = "import sys, os; sys.path.insert(0, os.path.join(os.path.dirname(__file__), '{}'))\n"
# For each way to import: the hook's file, the module that holds VALUE, and any other files.
WAYS = {
    "plain": ("import helpers\ndef f(): return helpers.VALUE", "helpers.py", {}),
    "late": ("def f():\n    if True: import os, helpers as h; return h.VALUE", "helpers.py", {}),
    "by_name": ("import importlib\ndef f(): return importlib.import_module('helpers').VALUE", "helpers.py", {}),
    "no_init": ("from helpers.deep import (\n    m,\n)\ndef f(): return m.VALUE", "helpers/deep/m.py", {}),
    "relative": (
        "import helpers\ndef f(): return helpers.a.get()",
        "helpers/b.py",
        {
            "helpers/__init__.py": "from .sub import a",
            "helpers/sub/__init__.py": "",
            "helpers/sub/a.py": "def get():\n    from ..b import VALUE\n    return VALUE",
        },
    ),
    "star": (
        "from helpers import *\ndef f(): return m.VALUE",
        "helpers/m.py",
        {"helpers/__init__.py": "__all__=['m']"},
    ),
    "sys_path": (
        ADD_TO_PATH.format("../lib") + "def f():\n import helpers; return helpers.VALUE",
        "../lib/helpers.py",
        {},
    ),
    "os_sys_path": (
        ADD_TO_PATH.format("../lib").replace("sys, os; sys", "os; os.sys")
        + "import helpers\nf = lambda: helpers.VALUE",
        "../lib/helpers.py",
        {},
    ),
}


def write(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def kernel(source, files, folder="kernel", **top):
    small_transpose(folder, {"reference": "reference.py:f"} | top)
    write(folder, {"reference.py": source} | files)
    return load_manifest(Path(folder))


def kernel_that_imports(way, value=1, folder="kernel"):
    source, module, others = WAYS[way]
    return kernel(source, {module: f"VALUE = {value}"} | others, folder)


def key(manifest):
    """Return what the journal's key holds for a new run."""
    return verification_inputs(Case.nominal(manifest, {"m": 1, "n": 1}, H100), CompilerPool(1))


def sent(manifest):
    return {Path(name).resolve() for name in transfer.files_to_send(manifest, object())}


@pytest.mark.parametrize("way", WAYS)
def test_two_kernels_and_the_application_each_keep_their_own_helpers(way, monkeypatch, request):
    write("application", {"helpers.py": "VALUE = 0"})
    monkeypatch.syspath_prepend("application")
    request.addfinalizer(lambda: sys.modules.pop("helpers"))
    hooks = [kernel_that_imports(way, value, f"{value}/kernel").reference for value in (1, 2)]
    path = sys.path.copy()
    assert call_hook(hooks[0], {}) == 1
    ours = importlib.import_module("helpers")
    assert [call_hook(hook, {}) for hook in hooks[::-1] * 2] == [2, 1, 2, 1]
    assert (ours.VALUE, sys.modules["helpers"], sys.path) == (0, ours, path)
    assert not [*Path().glob("[12]/**/__pycache__")]


def test_what_a_peer_returns_imports_from_the_peers_folder():
    source = "def f():\n    def call():\n        import helpers\n        return helpers.VALUE\n    return call"
    for value in "12":
        write(value, {"peers.py": source, "helpers.py": f"VALUE = {value}"})
    hooks = [Hook(Path(value, "peers.py"), "f") for value in "12"]
    calls = [scope_of(hook).entered()(call_hook(hook, {})) for hook in hooks]
    assert [call() for call in calls * 2] == [1, 2, 1, 2]


def test_a_file_beside_a_hook_does_not_replace_an_installed_library():
    source = "import numpy, random\ndef f(): return numpy.ones(1)[0] * random.choice([3])"
    manifest = kernel(source, {"numpy.py": "", "random.py": ""})
    assert call_hook(manifest.reference, {}) == 3
    assert sent(manifest) == {Path("kernel/reference.py").resolve()}


def test_a_hook_that_exits_is_an_error():
    with pytest.raises(InputError, match="raised SystemExit: 3"):
        call_hook(kernel("def f(): raise SystemExit(3)", {}).reference, {})


@pytest.mark.parametrize("way", WAYS)
def test_the_journals_key_and_a_cluster_get_what_is_imported_and_nothing_else(way):
    manifest, (_, module, others) = kernel_that_imports(way), WAYS[way]
    before = key(manifest)
    write("kernel", {"unused.py": "", "notes.txt": "private", ".env": "private"})
    assert key(manifest) == before
    assert sent(manifest) == {Path("kernel", name).resolve() for name in ("reference.py", module, *others)}
    edit(Path("kernel", module), "1", "2")
    assert key(manifest) != before


def test_the_key_covers_data_pythonpath_and_the_versions_of_libraries(monkeypatch):
    write("site", {"fancy/__init__.py": "", "fancy-1.0.dist-info/RECORD": "fancy/__init__.py,,\n", "loose.py": ""})
    monkeypatch.syspath_prepend("site")
    files = {"data.bin": "", "undeclared.txt": ""}
    manifest = kernel("import fancy, loose\ndef f(): open('undeclared.txt')", files, data=["data.bin"])
    keys = [key(manifest)]
    for name in ("kernel/data.bin", "kernel/undeclared.txt", "site/loose.py"):
        Path(name).write_text("1")
        keys.append(key(manifest))
    Path("site/fancy-1.0.dist-info").rename("site/fancy-1.1.dist-info")
    keys.append(key(manifest))
    assert len(set(map(str, keys))) == 5
    assert ("fancy", "fancy-1.1") in keys[-1]
    assert sent(manifest) == {Path("kernel", name).resolve() for name in ("reference.py", "data.bin")}


@pytest.mark.parametrize(
    "body",
    [
        "importlib.import_module('helpers_' + x)",
        "runpy.run_path(x)",
        "exec(open(x).read())",
        "sys.path.append(x)",
    ],
)
def test_verdicts_are_never_reused_if_an_import_is_computed(body):
    manifest = kernel(f"import importlib, runpy, sys\ndef f(x): {body}", {})
    assert key(manifest) != key(manifest)


@pytest.mark.parametrize("link", ["helpers/m.py", "helpers", "data.bin", "reference.py"])
def test_a_cluster_is_sent_what_links_within_the_folder_and_nothing_that_links_out(link):
    manifest = kernel("import helpers.m\ndef f(): pass", {"helpers/m.py": "", "data.bin": ""}, data=["data.bin"])
    path = Path("kernel", link)
    path.symlink_to(path.rename("kernel/inside").resolve())
    assert str(path.absolute()) in " ".join(transfer.files_to_send(manifest, object()))
    Path("kernel/inside").symlink_to(Path("kernel/inside").rename("outside").resolve())
    with pytest.raises(InputError, match="a link leads out of the kernel's folder"):
        sent(manifest)


def test_the_key_covers_a_file_whose_path_is_joined_from_parts():
    source = "from pathlib import Path\ndef f(): return (Path(__file__).parent / 'golden' / 'v2' / 'y.txt').read_text()"
    before = key(kernel(source, {"golden/v2/y.txt": "1"}))
    assert before == key(kernel(source, {"golden/v2/other.txt": "1"})) != key(kernel(source, {"golden/v2/y.txt": "2"}))


def test_a_huge_file_is_not_sent(monkeypatch):
    monkeypatch.setattr(transfer, "MAX_BYTES", 1 << 20)
    with pytest.raises(InputError, match=r"data\.bin: larger than the limit of 1 MiB"):
        sent(kernel("def f(): pass", {"data.bin": "x" * (2 << 20)}, data=["data.bin"]))
