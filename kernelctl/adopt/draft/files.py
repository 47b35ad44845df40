"""This module writes a draft's manifest, reference and workload, with a TODO for all that the source does not show."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelctl.adopt.cuda.pointers import KernelBody
from kernelctl.adopt.cuda.signature import CudaSignature
from kernelctl.adopt.cuda.source import CudaSource
from kernelctl.adopt.draft.arguments import Arguments, DraftTensor
from kernelctl.adopt.draft.launch import Launch
from kernelctl.adopt.draft.tunables import draft_tunables, widen
from kernelctl.adopt.known_macros import header_defining
from kernelctl.adopt.scaffold import RESERVED, WORKLOAD
from kernelctl.spec import yaml_text
from kernelctl.spec.manifest.reader import FILE_NAME

_TOLERANCES = {"e5m2": "0.25", "e4m3": "0.125", "bf16": "1e-2", "f16": "2e-3", "f32": "1e-5", "f64": "1e-12"}
_TOLERANCES |= {"c64": _TOLERANCES["f32"], "c128": _TOLERANCES["f64"]}


@dataclass
class BuildSettings:
    """`BuildSettings` are what a source has turned out to need from its build."""

    include: list[Path]
    undefined: list[str] = field(default_factory=list)  # tunables, or macros of a header that it does not include
    why_nvcc: str | None = None  # what stops NVRTC


class Draft:
    """A `Draft` is what `init --from` writes for one kernel."""

    def __init__(self, source: CudaSource, kernel: CudaSignature, settings: BuildSettings) -> None:
        self.kernel, self._settings = kernel, settings
        self.tunables = draft_tunables(source, kernel, settings.undefined)
        self._body = body = KernelBody(source, source.body(kernel, self.tunables.params))
        self._arguments = arguments = Arguments(source, kernel, body, self.tunables, RESERVED)
        self._launch = Launch(source, kernel, body, self.tunables, arguments)
        if not arguments.sizes:
            arguments.add_size("n")
        # A launch that is only guessed may be wrong for other values of the params that it does not name.
        named = re.findall(r"\w+", " ".join([*self._launch.grid, *self._launch.block]))
        widen(
            {name: each for name, each in self.tunables.params.items() if self._launch.is_from_source or name in named}
        )
        self._shapes = {name: self._shape(tensor) for name, tensor in arguments.tensors.items()}

    @property
    def problem(self) -> dict[str, int]:
        """Return a problem to start from: the sizes that the source launches, or else about a million elements."""
        sizes = self._arguments.sizes
        is_flat = len(sizes) == 1 and all(sum(each in sizes for each in shape) < 2 for shape in self._shapes.values())
        usual = 1 << 20 if is_flat and len(self._launch.grid) == 1 else 1024
        if len(sizes) > 3 or any(re.search(rf"\b{a} \* {b}\b", str(self._launch.grid)) for a in sizes for b in sizes):
            usual = 32
        return {name: usual if value is None or value < 0 else value for name, value in sizes.items()}

    def files(self, name: str, source: Path, folder: Path) -> dict[str, str]:
        """Return the text of each file, for a folder. `source` is the path of the kernel's source."""
        row = yaml_text.line({"kernel": ".", **self.problem})
        lines = ["# yaml-language-server: $schema=kernel.schema.json", yaml_text.pair("name", name), *self._interface()]
        lines += ["variants:", "  main:", *(f"    {line}" for line in self._variant(source, folder))]
        return {
            FILE_NAME: "\n".join(lines) + "\n",
            "reference.py": self._reference(),
            WORKLOAD: f"# TODO: the problems to tune and to bench. Lists multiply out.\n- {row}\n",
        }

    def _shape(self, tensor: DraftTensor) -> list[str]:
        """Return a tensor's extents. Where the code shows none, they are the first sizes that it does not have."""
        shape = list(tensor.shape) or self._body.shape(tensor.pointer, self._arguments.size_of_parameter)
        sizes, blocks = self._arguments.sizes, self._launch.grid[0]
        if blocks in sizes and not shape[0] and (len(shape) > 1 or self._body.has(tensor.pointer, "[", "blockIdx")):
            shape[0] = blocks
        for index, extent in enumerate(shape):
            shape[index] = extent or next((each for each in sizes if each not in shape), next(iter(sizes)))
        return shape + [str(tensor.lanes)] * (tensor.lanes > 1)

    def _interface(self) -> list[str]:
        arguments, defaults = self._arguments, self._arguments.defaults
        outputs = {tensor.dtype for tensor in arguments.tensors.values() if tensor.role != "in"}
        bound = next((bound for dtype, bound in _TOLERANCES.items() if dtype in outputs), None)

        def declare(name: str, kind: str) -> str:
            return "  " + yaml_text.pair(name, {"type": kind, "default": defaults[name]} if name in defaults else kind)

        return [
            "problem:",
            *(declare(name, "int") + self._link_todo(name) for name in arguments.sizes),
            "tensors:  # TODO: check the roles and the shapes, which are guessed from the kernel's code",
            *(f"  {key}: {t.role} {t.dtype}[{', '.join(self._shapes[key])}]" for key, t in arguments.tensors.items()),
            *_section("scalars:", [declare(name, kind) for name, kind in arguments.scalars.items()]),
            "reference: reference.py:reference  # TODO: write it",
            f"tolerance: {{relative: {bound}, of_scale: {bound}}}" if bound else "tolerance: exact",
        ]

    def _link_todo(self, size: str) -> str:
        """Return a comment for a size that the draft may have split from another, and "" for any other."""
        if not (twins := " or ".join(self._launch.possible_twins(size))):
            return ""
        return f"  # TODO: the launch uses this, and may pass it as {twins}; if so, write one in terms of the other"

    def _variant(self, source: Path, folder: Path) -> list[str]:
        settings, launch, arguments, params = self._settings, self._launch, self._arguments, self.tunables.params
        headers = dict.fromkeys(filter(None, map(header_defining, settings.undefined)))
        default = {name: each.values[0] for name, each in params.items() if each.values[0] != min(each.values)}
        listed = []
        for name, each in params.items():
            values = sorted(each.values)
            text = yaml_text.pair(name, values if each.scope == "macro" else {"values": values, "scope": each.scope})
            listed.append(f"  {text}{f'  # {each.comment}' * bool(each.comment)}")
        maps = [f"  {name}: {{tensor: {tensor}, box: '64, 64'}}" for name, tensor in arguments.tensor_maps.items()]
        return [
            yaml_text.pair("source", _relative(source, folder)),
            yaml_text.pair("entry", self.tunables.entry),
            *["compiler: nvcc  # NVRTC cannot build this source"] * bool(settings.why_nvcc),
            *_pair("include", [_relative(each, folder) for each in settings.include]),
            *_pair("flags", [f"--pre-include={header}" for header in headers]),
            *_section("params:  # TODO: the values to try", listed),
            *_pair("default", default),
            *_section(
                "require:  # what the source's launcher asserts", [f"  - {yaml_text.scalar(r)}" for r in launch.require]
            ),
            "# The source's own launch:" if launch.is_from_source else "# TODO: the launch, which may use the params",
            f"grid: {', '.join(launch.grid)}",
            f"block: {', '.join(launch.block)}",
            *[f"cluster: {', '.join(launch.cluster)}"] * bool(launch.cluster),
            *[f"shared: {launch.shared}{'  # TODO: a guess' * launch.is_shared_guessed}"] * bool(launch.shared),
            *_section("tensor_maps:  # TODO: each map's tensor, box and swizzle", maps),
            *_pair("constants", arguments.constants),
            f"args: {', '.join(arguments.args)}",
        ]

    def _reference(self) -> str:
        """Return the text of a reference that has the right parameters, and raises until it is written."""
        arguments = self._arguments
        inputs = [name for name, tensor in arguments.tensors.items() if tensor.role != "out"]
        outputs = ", ".join(f'"{name}": ...' for name, tensor in arguments.tensors.items() if tensor.role != "in")
        return (
            f"def reference({', '.join([*inputs, *arguments.sizes, *arguments.scalars])}):\n"
            f'    """Tensors arrive as NumPy arrays. Return {{{outputs}}}."""\n'
            '    raise NotImplementedError("write what the kernel should compute")\n'
        )


def _section(heading: str, lines: Sequence[str]) -> list[str]:
    return [heading, *lines] if lines else []


def _pair(key: str, value: object) -> list[str]:
    return [yaml_text.pair(key, value)] if value else []


def _relative(path: Path, folder: Path) -> str:
    return os.path.relpath(path.resolve(), folder.resolve())
