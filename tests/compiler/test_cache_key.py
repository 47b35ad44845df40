"""The cache key covers every header, however it is found, and the entry."""

from dataclasses import replace
from pathlib import Path

import pytest
from support import edit
from support.compiler import KERNEL, image, image_storing, key, project

from kernelctl.compiler.flags import split_flags
from kernelctl.compiler.request import RequestBuilder
from kernelctl.errors import InputError

FOLDER_FLAGS = [["-Isub"], ["-I", "sub"], ["-I sub"], [" -I=sub"], ["--include-path=sub"], ["--include-path", "sub"]]
FILE_FLAGS = [["--pre-include=sub/inner.h"], ["-include", "sub/outer.h"], ["-Isub", "-include=inner.h"]]


@pytest.mark.parametrize(
    ("source", "fields"),
    [
        ("#include <inner.h>", {"include": ("sub",)}),
        *(("#include <inner.h>", {"flags": tuple(flags)}) for flags in FOLDER_FLAGS),
        *(("", {"flags": tuple(flags)}) for flags in FILE_FLAGS),
        ('#define NAME "sub/inner.h"\n#include NAME', {}),
        ('#define NAME "../project/sub/inner.h"\n#include NAME', {}),
        ("#define TEXT(x) #x\n#include TEXT(sub/inner.h)", {}),
        ("#include NAME", {"defines": ('NAME="./sub/inner.h"',)}),
        ("#include NAME", {"flags": ("-DNAME=<./sub/inner.h>",)}),
        ('/* a */ %: /* b */ include \\\n "sub/inner.h"', {}),
        ('// old line ends\r#include "sub/inner.h"\r', {}),
    ],
)
def test_an_edited_header_is_compiled_however_it_is_reached(source, fields):
    unit = project(source=source + KERNEL, **fields)
    assert image(unit) == image_storing(1)
    edit(unit.folder / "sub/inner.h", "1", "2")
    assert image(unit) == image_storing(2)


def test_a_macro_may_name_a_header_of_any_suffix_by_its_full_path():
    Path("value.def").write_text("#define VALUE 1")
    unit = project(source="#include NAME" + KERNEL, defines=(f'NAME="{Path("value.def").absolute()}"',))
    assert image(unit) == image_storing(1)
    edit("value.def", "1", "2")
    assert image(unit) == image_storing(2)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_header_that_no_snapshot_foresaw_is_never_served_from_the_cache(is_nested):
    pasted = f"#define TEXT(x) #x\n#define IN(name) TEXT({Path.cwd()}/name.h)\n#include IN(value)\n"
    unit = project(source=('#include "sub/outer.h"' if is_nested else pasted) + KERNEL)
    if is_nested:
        (unit.folder / "sub/inner.h").write_text(pasted)
    assert "open source file" in RequestBuilder().build(unit).reason
    for value in (1, 2):
        Path("value.h").write_text(f"#define VALUE {value}")
        assert image(unit) == image_storing(value)


def test_include_next_goes_on_to_the_next_folder():
    unit = project(source="#include <inner.h>" + KERNEL, include=("first", "sub"))
    (unit.folder / "first").mkdir()
    (unit.folder / "first/inner.h").write_text("#include_next <inner.h>\n")
    edit(unit.folder / "sub/inner.h", "1", "2")
    assert image(unit) == image_storing(2)


def test_variants_of_one_source_each_see_their_own_folder():
    unit, builder = project(source="#include <inner.h>" + KERNEL), RequestBuilder()
    (unit.folder / "other").mkdir()
    (unit.folder / "other/inner.h").write_text("#define VALUE 2")
    built = [builder.build(replace(unit, flags=(flag,))).image for flag in ("-Isub", "-Iother")]
    assert built == [image_storing(1), image_storing(2)]


@pytest.mark.empty_cache
def test_the_environment_adds_no_folder(monkeypatch):
    unit = project(source="#include <inner.h>" + KERNEL)
    monkeypatch.setenv("NVRTC_APPEND_FLAGS", f"-I{unit.folder}/sub")
    monkeypatch.setenv("CPATH", f"{unit.folder}/sub")
    assert 'cannot open source file "inner.h"' in RequestBuilder().build(unit).reason


@pytest.mark.parametrize("flag", ["@more", "--ptxas-options=-optf=more", "--use-pch=a.pch", "-Xcudafe=-I/x", "-I"])
def test_a_flag_that_reads_untracked_files_is_refused(flag):
    with pytest.raises(InputError, match=r"^flags: "):
        split_flags([flag])


def test_other_flags_pass_through_in_order():
    flags = ("-DA=x @y", "--use_fast_math", "-Xptxas", "-O2", "--no-source-include", "--maxrregcount=64")
    assert split_flags(flags) == ((), (), flags, ())


def test_each_entry_of_a_source_has_its_own_key_and_symbol():
    unit = project(source="__global__ void k(int* x) {} __global__ void other(int* x) { *x = 1; }")
    other = replace(unit, entry="other")
    assert key(unit) != key(other)
    assert [RequestBuilder().build(each).resources.symbol for each in (unit, other)] == ["_Z1kPi", "_Z5otherPi"]
