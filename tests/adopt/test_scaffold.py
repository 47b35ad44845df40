"""`init` and `import` take no standard macro for a tunable, copy no outside file, and write all or nothing."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import H100, ROOT

from kernelctl.adopt import scaffold
from kernelctl.adopt.known_macros import header_defining
from kernelctl.cli import main
from kernelctl.compiler.request import RequestBuilder
from kernelctl.spec import yaml_text
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.plan import units_of
from kernelctl.spec.space import defaults

SECRET = b"not for anyone!!"


def run(*args, status=0):
    result = CliRunner().invoke(main, [*args, "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_standard_and_toolkit_macros_keep_their_values():
    Path("f.cu").write_text("""\ufeff#ifndef M_TILE
    #define M_TILE 8
    #endif
    #ifndef CHAR_BIT
    #define CHAR_BIT 8
    #endif
    __global__ void f(float* y) {
        static_assert(M_PI == 3.141592653589793 && M_SQRT1_2 == 0.7071067811865476 && M_LOG2Ef == 1.442695f);
        static_assert(FLT_MAX > 3e38f && INT_MAX == 2147483647 && UINT8_MAX == 255 && CUDART_PI_F == 3.1415927f);
        y[M_TILE * CUDA_NUM_THREADS] = *y < 0 ? -INFINITY : *y > 1 ? HUGE_VALF : NAN;
    }""")
    assert run("init", "k", "--from", "f.cu")["fault"] is None
    assert yaml_text.load(Path("k/kernel.yaml"))["variants"]["main"]["params"] == {
        "CUDA_NUM_THREADS": [128, 256, 512],
        "M_TILE": [8],
    }
    manifest = load_manifest("k")
    [unit] = units_of(manifest, next(iter(defaults(manifest, H100.target))), {}, H100.target)
    assert RequestBuilder().build(unit).resources.param_sizes == (8,)


def test_a_standard_macro_that_cannot_be_supplied_is_reported_and_not_guessed():
    Path("f.cu").write_text("__global__ void f(int* y) { *y = FLT16_DIG; }")
    assert '"FLT16_DIG" is undefined' in run("init", "k", "--from", "f.cu")["fault"]
    assert "FLT16_DIG" not in Path("k/kernel.yaml").read_text()


def test_only_names_that_a_header_defines_are_known():
    assert [header_defining(name) for name in ("CUDA_R_32F", "CUDA_VERSION")] == ["library_types.h", "cuda.h"]
    tunables = ["BLOCK_SIZE", "BLOCK_THREADS", "ITEMS_PER_THREAD", "TILE", "M", "E", "M_PER_BLOCK", "INT_WIDTHS"]
    assert not any(map(header_defining, tunables))


def t1_with_data(data_source, as_reference=False):
    shutil.copytree(ROOT / "docs/examples/t1", "t1", dirs_exist_ok=True)
    document = json.loads(Path("t1/filter.json").read_text())
    kernel, fill = document["KernelSpecification"], {"FillType": "BinaryRaw", "DataSource": data_source}
    if as_reference:
        kernel["ReferenceArguments"] = [{"TargetName": kernel["Arguments"][0]["Name"], **fill}]
    else:
        kernel["Arguments"][1] |= fill
    Path("t1/filter.json").write_text(json.dumps(document))
    return "t1/filter.json"


@pytest.mark.parametrize("as_reference", [False, True])
@pytest.mark.parametrize(
    "named", ["../private", "..\\private", "{here}/private", "link", "up/private", "../t1-old/private", ".ssh/key"]
)
def test_data_from_outside_the_t1_files_folder_is_refused(named, as_reference):
    file = t1_with_data(named.format(here=Path.cwd()), as_reference)
    for path in map(Path, ["private", "t1-old/private", "t1/.ssh/key"]):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(SECRET)
    Path("t1/link").symlink_to("../private")
    Path("t1/up").symlink_to("..")
    assert "; copy it " in run("import", file, "-o", "k", status=2)["error"]
    assert not Path("k").exists()


def test_data_inside_is_copied_and_a_source_or_header_outside_is_not():
    file = t1_with_data("data/../link")
    Path("t1/data").mkdir()
    Path("t1/data/x.raw").write_bytes(b"public")
    Path("t1/link").symlink_to("data/x.raw")
    Path("private.h").write_bytes(b"// " + SECRET)
    Path("filter.cu").write_bytes(b'#include "private.h"\n// %s\n%s' % (SECRET, Path("t1/filter.cu").read_bytes()))
    Path("t1/filter.cu").unlink()
    assert run("import", file, "-o", "k")["warnings"] == []
    assert b"public" in contents("k").values()
    assert SECRET not in b"".join(contents("k").values())


class Killed(BaseException):
    """This stands for a kill, after which nothing is cleaned up."""


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), Killed()])
@pytest.mark.parametrize("name", ["init", "import"])
def test_a_failure_at_any_write_leaves_no_partial_kernel_and_the_command_then_finishes(monkeypatch, name, error):
    command = ["init", "new/k"] if name == "init" else ["import", t1_with_data("filter.cu"), "-o", "new/k"]
    run(*command)
    whole, replace = contents("new/k"), Path.replace
    for failing in whole:

        def rename(draft, target, failing=failing):
            if target.name == failing:
                raise error
            return replace(draft, target)

        shutil.rmtree("new")
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", rename)
            if isinstance(error, Killed):
                patch.setattr(scaffold, "_remove", os.fspath)
                with pytest.raises(Killed):
                    run(*command)
                assert "kernel.yaml" not in contents("new/k")
                assert contents("new/k").items() < whole.items()
            else:
                assert f"{failing}: No space left" in run(*command, status=3)["error"]
                assert not Path("new").exists()
        run(*command)
        assert contents("new/k") == whole
    assert "kernel.yaml already exists" in run(*command, status=2)["error"]
