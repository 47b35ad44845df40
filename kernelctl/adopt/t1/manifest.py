"""This module reads a T1 file, the input format that auto-tuners share, into the parts of a manifest.

The file is data. Only names, numbers and expressions that have been checked reach the manifest.
"""

import keyword
import math
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from kernelctl.adopt.scaffold import RESERVED
from kernelctl.adopt.t1 import arguments
from kernelctl.adopt.t1.arguments import Arguments
from kernelctl.adopt.t1.expressions import ExpressionTranslator, read_list
from kernelctl.compiler.sources import HeaderSearch, take_snapshot
from kernelctl.errors import unknown
from kernelctl.spec.document import DocMapping, DocValue, match
from kernelctl.spec.expr.tree import Value
from kernelctl.spec.json_text import read_json
from kernelctl.spec.manifest.interface import read_values

AXES = "xyz"

_KERNEL_KEYS = ["Language", "KernelName", "KernelFile", "Arguments"]
_OPTIONAL_KERNEL_KEYS = [
    *["CompilerOptions", "SharedMemory", "LocalSize", "GlobalSize", "GlobalSizeType", "ReferenceArguments"],
    *["ProblemSize", "GridDivX", "GridDivY", "GridDivZ"],
]
_IGNORED_KEYS = ["$schema", "General", "Search", "BenchmarkName", "Device", "Profiling", "SimulationInput", "Stream"]
_IGNORED_KEYS += ["BenchmarkConfig", "Misc"]
_ENTRY = re.compile(r"(?P<name>(?:[A-Za-z_]\w*::)*(?P<last>[A-Za-z_]\w*))\s*(?P<template><[\w\s:,<>*-]*>)?", re.ASCII)
_FLAG = re.compile(
    r"--?(std=c\+\+(17|20)|use_fast_math|restrict|extra-device-vectorization|maxrregcount=[0-9]+"
    r"|(fmad|ftz|prec-div|prec-sqrt)=(true|false))"
)
_OLD_STANDARD = re.compile(r"--?std=c\+\+(03|11|14)")  # left out, since the standard headers need C++17
_OPTION = re.compile(r"-I.*?(?=\s+-|\s*$)|(?:-D\s*)?\S+")  # KTT joins its options, so one text may hold several
_DEFINE = re.compile(r"-D\s*([A-Za-z_]\w*)(?:=([-+]?[\w.]+))?", re.ASCII)


class T1File:
    """A `T1File` is one file, read and checked. Its `notes` say what was left out or changed."""

    def __init__(self, path: Path, folder: Path) -> None:
        """Read the file at `path`, for a manifest whose paths will be relative to `folder`."""
        self.notes: list[str] = []
        self._path, self._folder = path, folder
        top = self._read(read_json(path), ["ConfigurationSpace", "KernelSpecification"], ["Budget"])
        space = self._read(top["ConfigurationSpace"], ["TuningParameters"], ["Conditions"])
        self._kernel = kernel = self._read(top["KernelSpecification"], _KERNEL_KEYS, _OPTIONAL_KERNEL_KEYS)
        if not match(kernel["Language"].value, ["CUDA"]):
            raise kernel["Language"].expected("CUDA")
        self._budget = top["Budget"]
        self._taken = {*RESERVED, *arguments.RESERVED}
        self._values: dict[str, tuple[Value, ...]] = {}
        self._default: dict[str, Value] = {}
        for item in space["TuningParameters"].elements():
            self._add_parameter(item)
        self._spelled = {name: self._unique_name(name) for name in self._values}
        self._read_options()
        self._find_source()
        if "register" in (self._words or ()):
            self._defines["register"] = ""  # C++17 refuses this keyword, which never had an effect

        sizes = _listed(kernel["ProblemSize"])
        if len(sizes) > len(AXES):
            raise kernel["ProblemSize"].expected("at most 3 extents")
        self._taken |= {word for word in self._words or () if word.startswith("problem_size_")}
        self._sizes = {
            self._unique_name(f"problem_size_{a}"): size.integer(1) for a, size in zip(AXES, sizes, strict=False)
        }
        self._translator = ExpressionTranslator(self._values, self._spelled, list(self._sizes))
        self._require = [
            self._translator.condition(self._read(item, ["Expression"], ["Parameters"])["Expression"])
            for item in space["Conditions"].elements()
        ]
        self.arguments = Arguments(self._translator, self._unique_name, self._read, self.notes, not self._sizes)
        for item in kernel["Arguments"].elements():
            self.arguments.add(item)
        if not self.arguments.outputs:
            raise kernel["Arguments"].error("no vector is WriteOnly or ReadWrite, so the kernel has no output")
        self.references = kernel["ReferenceArguments"].elements()

    @property
    def has_source(self) -> bool:
        """Return whether the kernel's source was found."""
        return self._words is not None

    @property
    def name(self) -> str:
        """Return the kernel's name, without namespaces or template arguments."""
        return self._entry_parts()["last"]

    def problem(self) -> dict[str, Any]:
        """Return the manifest's `problem`. If the source reads `grid_size_x`, the sizes are compile-time choices."""
        sizes: dict[str, Any] = {
            key: [size] if self._grid_macros() else {"type": "int", "default": size}
            for key, size in self._sizes.items()
        }
        return sizes | self.arguments.problem

    def size_rules(self) -> list[str]:
        """Return a rule for each integer argument that equals an extent of ProblemSize, which keeps the two equal.

        T1 does not link them. Changing only one would launch a grid for one size, and tell the kernel another.
        """
        rules = []
        for name, value in self.arguments.problem.items():
            equal = [f"{name} == {key}" for key, size in self._sizes.items() if size == value["default"] > 1]
            rules += [" or ".join(equal)] if equal else []
        return rules

    def variant(self) -> dict[str, Any]:
        """Return the manifest's only variant."""
        kernel, block = self._kernel, self._block()
        grid = self._grid(block)
        # Kernel Tuner's macros, and the parameters whose names a manifest cannot use.
        computed = {f"block_size_{axis}": extent for axis, extent in zip(AXES, block, strict=True)}
        computed = {name: text for name, text in computed.items() if name not in self._values}
        computed |= {name: grid[AXES.index(name[-1])] for name in self._grid_macros()}
        computed |= {name: spelled for name, spelled in self._spelled.items() if name != spelled}
        defines = {name: int(text) if text.isdecimal() else {"value": text} for name, text in computed.items()}
        shared = [self._translator.extent(kernel["SharedMemory"])] if kernel["SharedMemory"].value else []
        variant = {
            "source": self._relative(self.source),
            "entry": self._entry(),
            "include": [self._relative(folder) for folder in self._include],
            "flags": self._flags,
            "defines": {"kernel_tuner": 1} | defines | self._defines,
            "params": {
                self._spelled[name]: {"values": [*values], "scope": "constexpr"} if _unrolls(name) else [*values]
                for name, values in self._values.items()
            },
            "default": {self._spelled[name]: value for name, value in self._default.items()},
            "require": self._require,
            "grid": ", ".join(grid),
            "block": ", ".join(block),
            "shared": " + ".join([*(f"({text})" for text in shared), *self.arguments.shared]),
            "constants": self.arguments.constants,
            "args": ", ".join(self.arguments.args),
        }
        return {key: value for key, value in variant.items() if value}

    def budget(self, configs: int) -> str | None:
        """Return the file's first budget as `tune --budget` spells it, or None if it has none."""
        for item in self._budget.elements():
            fields = self._read(item, ["Type", "BudgetValue"], [])
            kind = fields["Type"].choice(["TuningDuration", "ConfigurationCount", "ConfigurationFraction"], "budget")
            if (value := fields["BudgetValue"].number()) <= 0:
                raise fields["BudgetValue"].expected("a positive number")
            count = math.ceil(min(value, 1) * configs if kind == "ConfigurationFraction" else value)
            return f"{count}s" if kind == "TuningDuration" else str(count)
        return None

    def _read(self, item: DocValue, required: Collection[str], optional: Collection[str]) -> DocMapping:
        """Return a mapping's fields, without nulls. Tuners add keys of their own, so an unknown one is only noted."""
        known = [*required, *optional]
        kept: dict[str, Any] = {}
        for key, value in item.pairs().items():
            if match(key, known):
                kept |= {} if value is None else {key: value}
            elif not match(key, _IGNORED_KEYS):
                self.notes.append(f"{item.place}: ignoring the {unknown('key', key, known)}")
        return item.holding(kept).fields(required, optional)

    def _unique_name(self, name: str) -> str:
        """Reserve and return a name, with underscores added if it is taken."""
        while name in self._taken or keyword.iskeyword(name):
            name += "_"
        self._taken.add(name)
        return name

    def _add_parameter(self, item: DocValue) -> None:
        fields = self._read(item, ["Name", "Values"], ["Type", "Default"])
        name = fields["Name"].identifier()
        if name in self._values:
            raise item.error(f"a second parameter named {name}")
        values = self._values[name] = read_values(
            fields["Values"].holding([*dict.fromkeys(read_list(fields["Values"]))])
        )
        if "Type" in fields:
            kind = fields["Type"].choice(["int", "uint", "float", "bool", "string"], "type")
            allowed = str if kind == "string" else int | float if kind == "float" else int
            if not all(isinstance(value, allowed) for value in values):
                raise fields["Values"].expected(f"values of the type {kind}")
        if "Default" in fields:
            given = fields["Default"].value
            if (default := next((value for value in values if value == given), match(given, values))) is None:
                self.notes.append(f"{fields['Default'].place}: {given!r} is not among the values, so the first is used")
            else:
                self._default[name] = default

    def _read_options(self) -> None:
        """Sort `CompilerOptions` into flags, macros and include folders, and note any other option."""
        self._flags: list[str] = []
        self._include: list[Path] = []
        self._defines: dict[str, str] = {}
        items = [each for each in _listed(self._kernel["CompilerOptions"]) if each.value != ""]
        for item, option in ((each, option) for each in items for option in _OPTION.findall(str(each.value))):
            if _FLAG.fullmatch(option):
                self._flags.append(option)
            elif define := _DEFINE.fullmatch(option):
                self._defines[define[1]] = define[2] or "1"
            elif option.startswith("-I") and os.path.isdir(folder := self._path.parent / option[2:].strip()):  # noqa: PTH112
                self._include.append(folder)
            elif not _OLD_STANDARD.fullmatch(option):
                self.notes.append(f"{item.place}: leaving out {option!r}; add it to `flags` if NVRTC needs it")

    def _find_source(self) -> None:
        """Find the source beside the file, or else where Kernel Tuner looks. It is referred to, and never copied."""
        named = Path(self._kernel["KernelFile"].text().replace("\\", "/"))
        places = [folder / named for folder in (self._path.parent, self._path.resolve().parent.parent, Path())]
        self._words: set[str] | None = None  # all that the source and its headers use
        if found := next(filter(os.path.isfile, places), None):
            if found.name.endswith(".cu.hip") and found.with_suffix("").is_file():
                self.notes.append(f"{found} is for HIP, so {(found := found.with_suffix('')).name} beside it is used")
            self.source = found
            snapshot = take_snapshot(found, HeaderSearch(self._include, (), {}))
            text = b"\n".join([snapshot.text, *snapshot.headers.values()]).decode(errors="replace")
            self._words = set(re.findall(r"\w+", re.sub(r"//[^\n]*|/\*.*?\*/", " ", text, flags=re.DOTALL)))
        else:
            self.source = self._folder / (
                named.name if re.fullmatch(r"[\w-][\w.-]{0,60}\.cu", named.name) else "kernel.cu"
            )
            self.notes.append(f"{places[0]}: no such file; copy the kernel's source over {self.source}")

    def _relative(self, path: Path) -> str:
        return os.path.relpath(path.resolve(), self._folder.resolve())

    def _entry_parts(self) -> re.Match[str]:
        if not (parts := _ENTRY.fullmatch(self._kernel["KernelName"].text())):
            raise self._kernel["KernelName"].expected("a C++ name")
        return parts

    def _entry(self) -> str:
        """Return the manifest's `entry`, with a placeholder for each parameter among its template arguments."""

        def placeholder(word: re.Match[str]) -> str:
            return f"{{{self._spelled[word[0]]}}}" if word[0] in self._spelled else word[0]

        parts = self._entry_parts()
        return parts["name"] + re.sub(r"\w+", placeholder, " ".join((parts["template"] or "").split()))

    def _extents(self, key: str) -> list[str]:
        fields = self._read(self._kernel[key], ["X"], ["Y", "Z"])
        return [self._translator.extent(fields[axis]) if axis in fields else "1" for axis in AXES.upper()]

    def _block(self) -> list[str]:
        """Return the block's extents. With a ProblemSize, as in Kernel Tuner, `block_size_x` overrides LocalSize."""
        stated = "LocalSize" in self._kernel or not self._sizes
        block = self._extents("LocalSize") if stated else ["256", "1", "1"]
        for index, name in enumerate(f"block_size_{axis}" for axis in AXES):
            if self._sizes and name in self._values and block[index] != name:
                if stated and (str(*self._values[name][:1]) != block[index] or self._values[name][1:]):
                    self.notes.append(f"{self._kernel['LocalSize'].place}: using {name}, as Kernel Tuner does")
                block[index] = name
        return block

    def _grid(self, block: list[str]) -> list[str]:
        """Return the grid's extents, in blocks."""
        kernel = self._kernel
        if self._sizes:
            grid = ["1"] * len(AXES)
            for index, key in enumerate(self._sizes):
                listed = _listed(kernel[f"GridDiv{AXES[index].upper()}"])
                divisors = [self._translator.extent(item) for item in listed] or [block[index]]
                grid[index] = f"cdiv({key}, {' * '.join(d if d.isidentifier() else f'({d})' for d in divisors)})"
            return grid
        if stray := [key for key in kernel if key.startswith("GridDiv") and kernel[key].value]:
            raise kernel[stray[0]].error("a grid divisor needs a ProblemSize")
        grid = self._extents("GlobalSize")
        if "GlobalSizeType" not in kernel:
            self.notes.append(f"{kernel.parent.place}: with no GlobalSizeType, GlobalSize counts blocks, as in KTT")
        elif kernel["GlobalSizeType"].choice(["CUDA", "OpenCL", "Vulkan"]) == "OpenCL":
            return [f"cdiv({threads}, {each})" for threads, each in zip(grid, block, strict=True)]
        return grid

    def _grid_macros(self) -> list[str]:
        """Return those of Kernel Tuner's `grid_size_` macros that the source may read."""
        names = [f"grid_size_{axis}" for axis in AXES]
        return [name for name in names if name not in self._values and (self._words is None or name in self._words)]


def _listed(item: DocValue) -> list[DocValue]:
    """Return the elements of a list, or a number or a text that stands in place of a list of one."""
    return [item] if isinstance(item.value, int | float | str) else item.elements()


def _unrolls(name: str) -> bool:
    """Return whether a parameter is an unroll count, which Kernel Tuner makes a constant for `#pragma unroll`."""
    return "loop_unroll_factor" in name
