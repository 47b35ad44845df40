"""This module turns a T1 file's arguments and their expected contents into tensors, `args` and a reference."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelctl.adopt.t1.expressions import ExpressionTranslator
from kernelctl.adopt.t1.generators import numpy_expression
from kernelctl.errors import unknown
from kernelctl.files import digest, read_input
from kernelctl.spec.document import DocMapping, DocValue, match
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.scalar_types import FLOAT_TYPES, SCALAR_TYPES

MODULE = "reference.py"
MAX_DATA_BYTES = 16 << 30

_ELEMENTS = {"half": "f16", "float": "f32", "double": "f64", "bool": "u8", "custom": "u8", "int": "i32"}
_ELEMENTS |= {f"{sign}int{bits}": f"{sign or 'i'}{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_VECTORS = {f"{name}{lanes}": (name, lanes) for name in ("half", "float", "double") for lanes in (2, 4, 8, 16)}
_FILLS = ["Constant", "Random", "Generator", "Script", "BinaryRaw", "BinaryHDF"]
_CONTENTS = ["FillType", "FillValue", "DataSource", "RandomSeed"]
_METHODS = ["AbsoluteDifference", "SideBySideComparison", "SideBySideRelativeComparison"]
_THRESHOLD = 1e-6  # Kernel Tuner's, for a file that states none
_ROUNDING = {"f16": 1e-2, "f32": 1e-4, "f64": 1e-10}  # between configs that sum in different orders

# The journal knows a reference by its text, so the text names the hash of each file that it reads.
_PREAMBLE = """import hashlib
from pathlib import Path

import numpy as np
"""
_HELPERS = {
    "read_raw": """def read_raw(name, dtype, shape, sha256):
    data = Path(__file__).with_name(name).read_bytes()
    if hashlib.sha256(data).hexdigest() != sha256:
        raise ValueError(f"{name} has changed; put its new hash here")
    return np.frombuffer(data, dtype).reshape(shape)
""",
    "generate": """def generate(shape, element):
    with np.errstate(all="ignore"):
        return (element(np.arange(np.prod(shape), dtype=float)) + np.zeros(np.prod(shape))).reshape(shape)
""",
    "to_write": """def to_write(what):
    raise NotImplementedError(f"write {what}, as a NumPy array")
""",
}
RESERVED = {"np", *_HELPERS}

Reader = Callable[[DocValue, Collection[str], Collection[str]], DocMapping]


@dataclass
class _Buffer:
    """A `_Buffer` is a Vector or a Symbol argument. `key` is its name in the manifest."""

    key: str
    dtype: str
    shape: list[str]
    role: str
    fill: str | None


class Arguments:
    """`Arguments` collects the parts of a manifest that come from a T1 file's arguments, one at a time."""

    def __init__(
        self,
        translator: ExpressionTranslator,
        unique_name: Callable[[str], str],
        read: Reader,
        notes: list[str],
        is_for_ktt: bool,
    ) -> None:
        self._is_for_ktt = is_for_ktt
        self._translator, self._unique_name, self._read, self._notes = translator, unique_name, read, notes
        self._buffers: dict[str, _Buffer] = {}
        self._names: set[str] = set()
        self.problem: dict[str, Any] = {}
        self.scalars: dict[str, Any] = {}
        self.args: list[str] = []
        self.constants: dict[str, str] = {}
        self.shared: list[str] = []
        self._functions: list[str] = []  # those of the reference's module
        self.data: dict[str, bytes] = {}  # the data files of the kernel's folder

    @property
    def tensors(self) -> dict[str, Any]:
        """Return the manifest's `tensors`."""
        types = {b.key: (f"{b.role} {b.dtype}[{', '.join(b.shape)}]", b.fill) for b in self._buffers.values()}
        return {key: {"type": text, "fill": fill} if fill else text for key, (text, fill) in types.items()}

    @property
    def outputs(self) -> list[_Buffer]:
        """Return the buffers that the kernel writes."""
        return [buffer for buffer in self._buffers.values() if buffer.role != "in"]

    def module(self) -> str | None:
        """Return the text of reference.py, or None if nothing needs that file."""
        text = "\n\n".join(self._functions)
        helpers = [helper for name, helper in _HELPERS.items() if f"{name}(" in text]
        return "\n\n".join([*[_PREAMBLE] * ("np." in text or bool(helpers)), *helpers, text]) if text else None

    def add(self, item: DocValue) -> None:
        """Add one element of the file's `Arguments`."""
        optional = ["Name", "Size", "TypeSize", "AccessType", "MemType", "Output", *_CONTENTS]
        fields = self._read(item, ["Type", "MemoryType"], optional)
        name = fields["Name"].identifier() if "Name" in fields else f"argument{len(self._names)}"
        if name in self._names:
            raise item.error(f"a second argument named {name}")
        self._names.add(name)
        spelled = fields["Type"].choice([*_ELEMENTS, *_VECTORS], "type")
        element, lanes = _VECTORS.get(spelled) or (spelled, fields["TypeSize"].integer(1) if spelled == "custom" else 1)
        memory = fields["MemoryType"].choice(["Scalar", "Vector", "Local", "Symbol"], "memory type")
        if memory == "Scalar":
            self._add_scalar(name, "bool" if spelled == "bool" else _ELEMENTS.get(spelled, ""), fields)
        elif memory == "Local":
            self.shared.append(
                f"{DTYPES[_ELEMENTS[element]].size * lanes} * ({self._translator.extent(fields['Size'])})"
            )
        else:
            size = "1" if memory == "Symbol" and "Size" not in fields else self._translator.size(fields["Size"])
            in_constant = memory == "Symbol" or match(fields["MemType"].value, ("Constant",)) is not None
            shape, role = [size, str(lanes)] if lanes > 1 else [size], "in" if in_constant else _role(fields)
            buffer = _Buffer(self._unique_name(name), _ELEMENTS[element], shape, role, None)
            buffer.fill = self._fill(buffer, fields, spelled == "bool")
            self._buffers[name] = buffer
            self.args += [buffer.key] * (memory == "Vector")
            self.constants |= {name: buffer.key} if in_constant else {}

    def rounding(self) -> dict[str, Any]:
        """Return each output's tolerance, for a file that states none."""
        return {
            output.key: dict.fromkeys(["relative", "of_scale"], _ROUNDING[output.dtype])
            if output.dtype in _ROUNDING
            else "exact"
            for output in self.outputs
        }

    def add_reference(self, items: list[DocValue]) -> dict[str, Any]:
        """Add a reference that gives the file's `ReferenceArguments`, and return each output's tolerance."""
        tolerance: dict[str, Any] = {}
        results = {}
        for buffer in self.outputs:
            buffer.role = "inout"  # so that the reference is given it, and knows its shape
        for item in items:
            optional = ["Name", "ValidationMethod", "ValidationThreshold", *_CONTENTS]
            fields = self._read(item, ["TargetName", "FillType"], optional)
            name = match(fields["TargetName"].value, self._buffers)
            if name is None:
                raise fields["TargetName"].error(unknown("vector", fields["TargetName"].value, self._buffers))
            buffer = self._buffers[name]
            if buffer.role == "in" or buffer.key in tolerance:
                raise item.error(f"{name} is read-only" if buffer.role == "in" else f"a second reference for {name}")
            results[buffer.key] = self._contents(buffer, f"{buffer.key}.expected", fields, _shape(buffer))
            method = _METHODS[1]
            if "ValidationMethod" in fields:
                method = fields["ValidationMethod"].choice(_METHODS, "method")
            threshold = _number(fields["ValidationThreshold"]) if "ValidationThreshold" in fields else _THRESHOLD
            if method == "SideBySideRelativeComparison":
                tolerance[buffer.key] = {"relative": threshold, "of_scale": 0}
            else:
                tolerance[buffer.key] = {"relative": 0, "of_scale": threshold}
                # AbsoluteDifference bounds the sum of all errors, so each element gets its share of the threshold.
                share = f" / {buffer.key}.size" if method == "AbsoluteDifference" else ""
                results[f"scale({buffer.key})"] = f"np.ones({_shape(buffer)}){share}"
        for buffer in self.outputs:
            if buffer.key not in tolerance:
                self._notes.append(f"{buffer.key} has no reference, so its values are not checked")
                tolerance[buffer.key] = "exact"
                results |= dict.fromkeys([buffer.key, f"marks({buffer.key})"], f"np.ones({_shape(buffer)})")
        lines = "".join(f'        "{key}": {value},\n' for key, value in results.items())
        self._functions.append(f"def reference({', '.join(self._inputs())}):\n    return {{\n{lines}    }}\n")
        return tolerance

    def add_missing_reference(self) -> None:
        """Add a reference that raises until the user writes it."""
        outputs = ", ".join(f'"{buffer.key}": ...' for buffer in self.outputs)
        self._functions.append(
            f"def reference({', '.join(self._inputs())}):\n"
            f'    """Tensors arrive as NumPy arrays. Return {{{outputs}}}."""\n'
            "    raise NotImplementedError(\n"
            '        "the T1 file gives no reference: write one here, or in kernel.yaml name a config to trust "\n'
            '        "(`reference: {trust: {NAME: VALUE}}`) or ask for no check (`reference: unverified`)"\n'
            "    )\n"
        )

    def _inputs(self) -> list[str]:
        return [buffer.key for buffer in self._buffers.values() if buffer.role != "out"]

    def _add_scalar(self, name: str, c_type: str, fields: DocMapping) -> None:
        if c_type not in SCALAR_TYPES:
            raise fields["Type"].expected("an integer, a float or a bool")
        value = _number(fields["FillValue"])
        if c_type in FLOAT_TYPES:
            self.scalars[key := self._unique_name(name)] = {"type": "float", "default": value, "test": value}
        elif value != int(value):
            raise fields["FillValue"].expected("a whole number")
        elif value < 0:
            key = str(int(value))
        else:
            self.problem[key := self._unique_name(name)] = {"type": "int", "default": int(value)}
        self.args.append(f"{c_type}({key})")

    def _fill(self, buffer: _Buffer, fields: DocMapping, is_bool: bool) -> str | None:
        """Return a tensor's `fill`, or None for the default one."""
        kind = _fill_type(fields)
        if kind == "Random":
            # KTT draws up to the FillValue. Kernel Tuner, whose files have a ProblemSize, ignores it.
            high = _number(fields["FillValue"]) if "FillValue" in fields and self._is_for_ktt else 0
            return (
                "range(0, 2)"
                if is_bool
                else f"range(0, {high})"
                if 0 < high < 1 << 53 and buffer.dtype[0] == "f"
                else None
            )
        if kind == "Constant" and abs(value := _number(fields["FillValue"])) < 1 << 53:
            return f"range({value}, {value})"
        contents = self._contents(buffer, buffer.key, fields, "shape")
        self._functions.append(f"def fill_{buffer.key}(shape):\n    return {contents}\n")
        return f"{MODULE}:fill_{buffer.key}"

    def _contents(self, buffer: _Buffer, stem: str, fields: DocMapping, shape: str) -> str:
        """Return Python code for a buffer's contents. It is made only of numbers and of names that were checked."""
        kind, storage = _fill_type(fields), DTYPES[buffer.dtype].storage
        if kind == "Constant":
            return f"np.full({shape}, {_number(fields['FillValue'])})"
        if kind == "Generator" and (element := numpy_expression(fields["DataSource"])):
            return f'generate({shape}, lambda i: {element}).astype("{storage}")'
        if kind != "BinaryRaw":
            self._notes.append(f"{fields['FillType'].place}: {kind} is not imported; write that part of {MODULE}")
            return f'to_write("the contents of {stem}")'
        data = self.data[f"{stem}.bin"] = _read_data(fields["DataSource"], Path(fields.parent.file).parent)
        return f'read_raw("{stem}.bin", "{storage}", {shape}, sha256="{digest(data)}")'


def _read_data(item: DocValue, folder: Path) -> bytes:
    """Return the contents of a data file. They will be committed, so the file must be in the T1 file's own folder."""
    named = item.text().replace("\\", "/")
    if "\0" in named:
        raise item.expected("a file name")
    path, root = Path(os.path.realpath(folder / named)), Path(os.path.realpath(folder))
    if not path.is_relative_to(root):
        raise item.error(f"{named} is outside the T1 file's folder, or links out of it; copy it into {root} first")
    # The T1 file may have been saved in a home folder, beside .ssh.
    if any(part.startswith(".") for part in path.relative_to(root).parts):
        raise item.error(f"{named} is hidden, or in a hidden folder; copy it to a plain name in {root} first")
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file() raises for a name that is too long)
        raise item.error(f"no such file: {folder / named}")
    return read_input(path, MAX_DATA_BYTES)


def _shape(buffer: _Buffer) -> str:
    return f"{buffer.key}.shape"


def _role(fields: DocMapping) -> str:
    """Return a vector's role. A filled output is `inout`, since the kernel may add to the fill or leave some of it."""
    if "AccessType" not in fields:
        return "inout" if "Output" not in fields or fields["Output"].value else "in"
    access = fields["AccessType"].choice(["ReadOnly", "WriteOnly", "ReadWrite"], "access type")
    if access == "WriteOnly" and not fields.keys() & {"FillType", "FillValue"}:
        return "out"
    return "in" if access == "ReadOnly" and not fields["Output"].value else "inout"


def _fill_type(fields: DocMapping) -> str:
    if "FillType" in fields:
        return fields["FillType"].choice(_FILLS, "fill type")
    return "Constant" if "FillValue" in fields else "Random"


def _number(item: DocValue) -> int | float:
    return int(item.value) if isinstance(item.value, int) and abs(item.value) < 1 << 64 else item.number()
