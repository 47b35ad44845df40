"""This module finds kernel.yaml and reads it into a `Manifest`. `variant_reader` reads its variants."""

import ast
import re
from dataclasses import replace
from pathlib import Path

from kernelctl.errors import InputError, reading_input, unknown
from kernelctl.files import KERNELS, expand_home
from kernelctl.spec.document import DocValue, match
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.expr.parser import SymbolTable, align_variable, stride_variable, syntax, syntax_list
from kernelctl.spec.expr.tree import Expr, constant, kind_of
from kernelctl.spec.manifest.definitions import DEFINITION_KEYS
from kernelctl.spec.manifest.expand import expand
from kernelctl.spec.manifest.interface import KernelInterface, claim_name, is_file, read_dtype, read_rules, read_values
from kernelctl.spec.manifest.model import (
    FORMAT,
    UNVERIFIED,
    Candidate,
    Fill,
    Hook,
    Manifest,
    ProblemKey,
    Role,
    Specializer,
    Stride,
    Tensor,
    Tolerance,
    Variant,
)
from kernelctl.spec.manifest.partial_sums import VariantParams, params_in, read_rows
from kernelctl.spec.manifest.scalar_reader import read_scalar, with_allowed_values
from kernelctl.spec.manifest.variant_reader import read_params, read_reference, read_variant
from kernelctl.wording import counted

FILE_NAME = "kernel.yaml"
_ROLES: tuple[Role, ...] = ("in", "out", "inout")
_TENSOR = re.compile(r"(\w+)\s+(\w+)\s*\[(.*)\]", re.DOTALL)
REQUIRED_KEYS = ["name", "problem", "tensors", "reference", "tolerance", "variants"]
OPTIONAL_KEYS = ["format", "scalars", "require", "work", "inputs", "data", "peers", "peer_reference", "batch_sizes"]
OPTIONAL_KEYS += ["specialize", "specializes", "headers"]
_TENSOR_KEYS = ["strides", "align", "fill", "when", "batched", "may_alias", "inside", "extends"]
_OF_CHOICES = ("from_strides", "borrows")
_CALL_OPTIONS = ("stream", "workspace", "sms", "kernel")  # taken by calls and by workloads


def built_in_kernels() -> list[str]:
    """Return the names of the kernels that ship with kernelctl."""
    return sorted(path.parent.name for path in KERNELS.glob(f"*/{FILE_NAME}"))


@reading_input()
def find_manifest(name_or_folder: str | Path, relative_to: Path = Path()) -> Path:
    """Return the path of a kernel's manifest. A folder that has one wins over a built-in kernel of the same name."""
    path = relative_to / expand_home(name_or_folder)
    if path.name == FILE_NAME and path.is_file():
        return path
    if (path / FILE_NAME).is_file():
        return path / FILE_NAME
    if built_in := match(name_or_folder, built_in_kernels()):
        return KERNELS / built_in / FILE_NAME
    if path.is_dir() or len(Path(name_or_folder).parts) > 1:
        raise InputError(f"{path / FILE_NAME}: no such file")
    raise InputError(unknown("kernel", str(name_or_folder), built_in_kernels()))


def load_manifest(name_or_folder: str | Path) -> Manifest:
    """Return the manifest of a built-in kernel, or of a kernel's folder."""
    path = find_manifest(name_or_folder)
    return read_manifest(DocValue.read(path), path.parent.resolve())


def read_manifest(document: DocValue, folder: Path | None) -> Manifest:
    """Return the manifest in a document. With no folder, as in a bundle, the files that it names need not exist."""
    document.check_format(FORMAT)
    document.fields(REQUIRED_KEYS, [*OPTIONAL_KEYS, *DEFINITION_KEYS])
    document = expand(document, folder)
    fields = document.fields(REQUIRED_KEYS, [*OPTIONAL_KEYS, *DEFINITION_KEYS])
    names = SymbolTable()
    taken = set(_CALL_OPTIONS)
    problem = {}
    for name, item in fields["problem"].named().items():
        key = problem[claim_name(name, item, taken)] = _problem_key(item, names)
        names.declare(name, key.choices or (0,))

    params = {name: read_params(item) for name, item in fields["variants"].named().items()}
    tensors = {
        claim_name(name, item, taken): _tensor(item, names, problem, params, folder)
        for name, item in fields["tensors"].named().items()
    }
    tensors = {name: _with_may_alias(tensors[name], item, tensors) for name, item in fields["tensors"].named().items()}
    for name, item in fields["tensors"].named().items():
        tensors[name] = _with_inside(name, item, tensors, names)
    outputs = [name for name, tensor in tensors.items() if tensor.role != "in"]
    if not outputs:
        raise fields["tensors"].error("no tensor is `out` or `inout`")
    scalars = {claim_name(name, item, taken): read_scalar(item) for name, item in fields["scalars"].named().items()}
    work = {k: names.parse(i, "int", "real") for k, i in fields["work"].fields(optional=["flops", "bytes"]).items()}
    tolerance = _tolerances(fields["tolerance"], outputs, names)

    for name in tensors:
        names.declare(align_variable(name))
    _declare_strides(names, tensors)
    for name, item in fields["problem"].named().items():
        problem[name] = _with_from_strides(problem[name], item, tensors)
    interface = KernelInterface(folder, names, problem, tensors, scalars, frozenset(taken))
    variants = {name: read_variant(name, item, interface) for name, item in fields["variants"].named().items()}
    if not variants:
        raise fields["variants"].error("there must be at least one variant")
    sizes = [name for name, key in problem.items() if not key.choices]
    return Manifest(
        name=fields["name"].identifier(),
        folder=folder or Path(),
        problem=problem,
        tensors=tensors,
        scalars=with_allowed_values(scalars, fields["scalars"], variants.values()),
        require=read_rules(fields["require"], names),
        flops=work.get("flops"),
        bytes=work.get("bytes"),
        inputs=_hook(fields["inputs"], folder) if "inputs" in fields else None,
        reference=_own_reference(fields["reference"], interface, variants),
        tolerance=tolerance,
        peers={name: _hook(item, folder) for name, item in fields["peers"].named().items()},
        peer_reference=_reference(fields["peer_reference"], interface) if "peer_reference" in fields else None,
        batch_sizes=tuple(item.choice(sizes, "size") for item in fields["batch_sizes"].elements()),
        data=tuple(_data_file(item, interface) for item in fields["data"].elements()),
        variants=variants,
        document=document.value,
        text=_specializer(fields["specialize"], folder) if "specialize" in fields else None,
        specializes=read_origin(fields["specializes"]),
        headers=tuple(
            (str(name), fields["headers"].child(name, text).text()) for name, text in fields["headers"].pairs().items()
        ),
    )


def _borrows(item: DocValue, choices: tuple[int | str, ...]) -> tuple[tuple[int | str, int | str], ...]:
    """Return each choice that borrows, with the one that it borrows from. `true` makes that the first, for all."""
    if isinstance(item.value, bool):
        return tuple((choice, choices[0]) for choice in choices[1:] if item.value)
    if not isinstance(item.value, dict):
        raise item.expected("true, false, or a mapping such as {f16: bf16}")
    return tuple((item.holding(a).choice(choices), item.child(a, b).choice(choices)) for a, b in item.value.items())


def _problem_key(item: DocValue, names: SymbolTable) -> ProblemKey:
    given = _long_form(item).value
    if isinstance(given.get(match("type", given)), list):
        fields = _long_form(item).fields(["type"], _OF_CHOICES)
        item = fields["type"] if isinstance(item.value, dict) else item
        choices = [value for value in read_values(item, is_choice=True) if not isinstance(value, float)]
        if len(choices) != len(item.value):
            raise item.expected("whole numbers or names")
        spelled = tuple(match(choice, DTYPES) or choice for choice in choices)
        borrows = _borrows(fields["borrows"], spelled) if "borrows" in fields else ()
        return ProblemKey(spelled, Expr(str(spelled[0]), constant(spelled[0])), borrows=borrows)
    fields = _long_form(item).fields(["type"], ["default", "selects"])
    # A hint is an int that no result depends on. That is the kernel's promise, and changes nothing here.
    if match(fields["type"].value, ["int", "hint"]) is None:
        raise item.expected("`int`, `hint`, or a list of choices")
    default = names.parse(fields["default"]) if "default" in fields else None
    return ProblemKey((), default, "selects" not in fields or fields["selects"].flag())


def _declare_strides(names: SymbolTable, tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        for axis in range(len(tensor.shape)):
            names.declare(stride_variable(name, axis))


def _with_from_strides(key: ProblemKey, item: DocValue, tensors: dict[str, Tensor]) -> ProblemKey:
    if not key.choices or "from_strides" not in (fields := _long_form(item).fields(["type"], _OF_CHOICES)):
        return key
    names = SymbolTable(words=key.choices)
    _declare_strides(names, tensors)
    return replace(key, from_strides=names.parse(fields["from_strides"], kind_of(key.choices[0])))


def _own_reference(
    item: DocValue, interface: KernelInterface, variants: dict[str, Variant]
) -> Hook | Variant | Candidate | None:
    """Return the kernel's reference: a Python hook, a CUDA kernel, a config to trust, or None for no check."""
    if match(item.value, [UNVERIFIED]):
        return None
    if not isinstance(item.value, dict) or not match("trust", item.value):
        return _reference(item, interface)
    fields = item.fields(["trust"], ["variant"])
    variant = variants[fields["variant"].choice(variants, "variant") if "variant" in fields else next(iter(variants))]
    given = fields["trust"].fields(optional=variant.params, what="parameter")
    return Candidate(variant, {**variant.default, **{k: v.choice(variant.params[k].values) for k, v in given.items()}})


def _reference(item: DocValue, interface: KernelInterface) -> Hook | Variant:
    return read_reference(item, interface) if isinstance(item.value, dict) else _hook(item, interface.folder)


def _specializer(item: DocValue, folder: Path | None) -> Specializer:
    fields = item.fields(["key", "hook"])
    return Specializer(fields["key"].identifier(), _hook(fields["hook"], folder))


def read_origin(item: DocValue) -> tuple[str, str] | None:
    """Return the kernel and the text under `specializes` in a manifest or a table, if it has that key."""
    if item.value is None:
        return None
    fields = item.fields(["kernel", "text"])
    return fields["kernel"].identifier(), fields["text"].text()


def _long_form(item: DocValue) -> DocValue:
    return item if isinstance(item.value, dict) else item.holding({"type": item.value})


def _tensor(
    item: DocValue, names: SymbolTable, problem: dict[str, ProblemKey], params: VariantParams, folder: Path | None
) -> Tensor:
    fields = _long_form(item).fields(["type"], _TENSOR_KEYS)
    declared = fields["type"] if isinstance(item.value, dict) else item
    parts = _TENSOR.fullmatch(declared.text())
    if not parts:
        raise declared.expected("a tensor such as `in f32[m, n]`")
    role, dtype = (
        declared.holding(parts[1]).choice(_ROLES, "role"),
        read_dtype(declared.holding(parts[2]), names, problem),
    )
    shape, rows = _shape(declared.holding(parts[3].strip() or None), names, params)
    if rows and (role != "out" or dtype.text == "bool" or fields.keys() & {"strides", "batched", "may_alias"}):
        raise declared.error("a size that depends on a param is for partial sums: a contiguous `out` tensor of numbers")
    strides = (Stride(),) * len(shape)
    if "strides" in fields:
        strides = tuple(_stride(at, tree, names) for at, tree in syntax_list(fields["strides"]))
        if len(strides) != len(shape):
            raise fields["strides"].error(f"expected {counted(len(shape), 'stride')}, found {len(strides)}")
    align = fields["align"].choice([1 << n for n in range(9)], "alignment") if "align" in fields else 0
    batched = "batched" in fields and fields["batched"].flag()
    if batched and not (shape and strides[0].is_free):
        raise fields["batched"].error("the first axis must have a stride of `any`")
    return Tensor(
        role=role,
        dtype=dtype,
        shape=shape,
        strides=strides,
        align=align,
        fill=_fill(fields["fill"], names, folder) if "fill" in fields else None,
        when=names.parse(fields["when"]) if "when" in fields else None,
        batched=batched,
        rows=rows,
    )


def _shape(item: DocValue, names: SymbolTable, params: VariantParams) -> tuple[tuple[Expr, ...], Expr | None]:
    """Return the shape that callers see, and the first extent as it is written if that depends on params."""
    shape, rows = [], None
    for axis, (place, tree) in enumerate(syntax_list(item)):
        if not (used := params_in(tree, names, params)):
            shape.append(names.convert(place, tree))
        elif axis:
            raise place.error(f"only the first extent can depend on a param, as this one does on {used[0]}")
        else:
            rows, largest = read_rows(place, tree, names, params)
            shape.append(largest)
    return tuple(shape), rows


def _with_may_alias(tensor: Tensor, item: DocValue, tensors: dict[str, Tensor]) -> Tensor:
    """Return an output together with the inputs that it may overwrite."""
    listed = _long_form(item).fields(["type"], _TENSOR_KEYS)["may_alias"]
    if listed.elements() and tensor.role == "in":
        raise listed.error("only an output has `may_alias`, which lists the inputs that it may overwrite")
    inputs, names = [name for name, each in tensors.items() if each.role == "in"], []
    for element in listed.elements():
        names.append(name := element.choice(inputs, "input"))
        if (axes := len(tensors[name].shape)) != len(tensor.shape):
            raise element.error(
                f"{name} has {counted(axes, 'axis', 'axes')} and this output {len(tensor.shape)}, "
                "so they cannot be one view"
            )
    return replace(tensor, may_alias=tuple(names))


def _with_inside(name: str, item: DocValue, tensors: dict[str, Tensor], names: SymbolTable) -> Tensor:
    """Return an input together with the earlier one in whose memory it is measured."""
    if "inside" not in (fields := _long_form(item).fields(["type"], _TENSOR_KEYS)):
        return tensors[name]
    earlier = list(tensors)[: list(tensors).index(name)]
    hosts = [each for each in earlier if tensors[each].role == "in" and not tensors[each].inside]
    if tensors[name].role != "in" or not hosts:
        raise fields["inside"].error("only an input can be inside another, which must come before it")
    inside = fields["inside"].fields(["tensor", "offset"])
    return replace(tensors[name], inside=(inside["tensor"].choice(hosts, "input"), names.parse(inside["offset"])))


def _data_file(item: DocValue, interface: KernelInterface) -> Path:
    if Path(item.text()).is_absolute():
        raise item.expected("a path relative to the kernel's folder, so that it holds on other machines")
    return (interface.folder or Path()) / interface.path(item)


def _stride(item: DocValue, tree: ast.expr, names: SymbolTable) -> Stride:
    match tree:
        case ast.Name(id=word) if word.lower() == "any":
            return Stride(is_free=True)
        case ast.Call(func=ast.Name(id="any"), args=[nominal], keywords=[]):
            return Stride(names.convert(item, nominal), is_free=True)
    return Stride(names.convert(item, tree))


def _fill(item: DocValue, names: SymbolTable, folder: Path | None) -> Fill | Hook:
    if ".py:" in item.text():
        return _hook(item, folder)
    match syntax(item):
        case ast.Name(id="permutation"):
            return Fill("permutation")
        case ast.Name(id="normal"):
            return Fill("normal", (Expr("0", constant(0)), Expr("1", constant(1))))
        case ast.Call(func=ast.Name(id="normal" | "range" as kind), args=[_, _] as args, keywords=[]):
            return Fill(kind, tuple(names.convert(item, arg, "int", "real") for arg in args))
    raise item.expected("normal, normal(mean, deviation), range(low, high), permutation, or file.py:function")


def _tolerances(item: DocValue, outputs: list[str], names: SymbolTable) -> dict[str, Tolerance | None]:
    def one(item: DocValue) -> Tolerance | None:
        if not isinstance(item.value, dict):
            if match(item.value, ["exact"]) is None:
                raise item.expected("`exact`, or {relative: ..., of_scale: ...}")
            return None
        fields = item.fields(["relative", "of_scale"])
        return Tolerance(*(names.parse(fields[key], "int", "real") for key in ("relative", "of_scale")))

    if isinstance(item.value, dict) and item.value.keys() & set(outputs):
        return {name: one(each) for name, each in item.fields(outputs, what="output").items()}
    return dict.fromkeys(outputs, one(item))


def _hook(item: DocValue, folder: Path | None) -> Hook:
    file, _, function = item.text().rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        raise item.expected("file.py:function")
    if folder is not None and not is_file(folder / file):
        raise item.error(f"no such file: {folder / file}")
    return Hook((folder or Path()) / file, function)
