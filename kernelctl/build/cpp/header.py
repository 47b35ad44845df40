"""This module assembles kernelctl.h: declarations for every source file, then definitions and cubins for one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from kernelctl.build.bundled_kernel import BundledKernel
from kernelctl.build.cpp.fitted_writer import fitted_constants
from kernelctl.build.cpp.names import check_distinct, identifier, second_spelling, without_macros
from kernelctl.build.cpp.plan_writer import PlanWriter
from kernelctl.build.cpp.signature import Signature
from kernelctl.build.cpp.table_writer import TableWriter
from kernelctl.build.cpp.text import StringTable, braces, literal
from kernelctl.compiler.cubin import Cubin, Resources
from kernelctl.compiler.occupancy import WARP, allocation, blocks_per_sm, most_threads, reserved_shared
from kernelctl.compiler.type_sizes import type_sizes
from kernelctl.device.context import EMPTY_KERNEL
from kernelctl.errors import InputError
from kernelctl.runtime.select.entry_group import RANGE_SLACK
from kernelctl.runtime.select.lookup import PROBE_BATCH
from kernelctl.spec.abi import TENSOR_MAP_BYTES, offsets
from kernelctl.spec.document import IDENTIFIER
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.plan import COUNTER_BYTES, MAX_THREADS
from kernelctl.spec.target import Target, targets

BANNER = "// Written by `kernelctl build`. Do not edit."
_OWN_NAMES = ["Code", "Status", "Options", "Selection", "preload", "detail", "is_fast_build"]
_PUBLIC_INCLUDES = "cuda.h cmath cstddef cstdint limits"
_PRIVATE_INCLUDES = (
    "algorithm array atomic cstdlib cstring functional iterator map mutex new numeric string thread tuple"
)
_PRIVATE_INCLUDES += " type_traits unordered_map vector"
_BYTES_PER_LINE = 256


def check_namespace(namespace: str) -> None:
    """Raise InputError unless the text is identifiers joined by `::`."""
    if not all(IDENTIFIER.fullmatch(part) for part in namespace.split("::")):
        raise InputError(f"--namespace: {namespace!r} is not a C++ namespace such as `kernels` or `engine::kernels`")


def render_header(kernels: Sequence[BundledKernel], namespace: str, fast: bool) -> str:
    """Return the text of kernelctl.h."""
    strings = StringTable()
    signatures = [Signature(kernel.manifest, strings) for kernel in kernels]
    check_distinct([*_OWN_NAMES, *(name for signature in signatures for name in signature.exported)], "the header")
    macro, parts = namespace.replace("::", "_").upper(), [identifier(part) for part in namespace.split("::")]

    def in_namespace(lines: Iterable[str]) -> list[str]:
        return [*without_macros(parts, [f"namespace {'::'.join(parts)} {{"]), *lines, "}", ""]

    def public(lines_of: Callable[[Signature], Iterable[str]]) -> list[str]:
        return [line for each in signatures for line in ["", *without_macros(each.names, lines_of(each))]]

    declarations = [
        _part("interface.h"),
        "// Whether this came from `build --fast`, whose configs are not the tuned ones.",
        f"inline constexpr bool is_fast_build = {str(fast).lower()};",
        *public(Signature.declaration),
    ]
    definitions = [
        "namespace detail {",
        "namespace {  // so that two shared libraries, each with a bundle of its own, share no loaded cubins",
        *_implementation(kernels, signatures, strings),
        "}",
        "}  // namespace detail",
        "Status preload() noexcept { return detail::load_all(); }",
        *public(Signature.definition),
    ]
    lines = [
        BANNER,
        "// It needs C++17, cuda.h and libcuda. In exactly one source file, put this before including it:",
        f"//     #define {macro}_IMPLEMENTATION",
        *(f"#ifndef {macro}_DECLARED", f"#define {macro}_DECLARED"),
        *(f"#include <{name}>" for name in _PUBLIC_INCLUDES.split()),
        *in_namespace(declarations),
        *without_macros(parts, _namespace_aliases(parts)),
        *("#endif", "", f"#if defined({macro}_IMPLEMENTATION) && !defined({macro}_DEFINED)"),
        f"#define {macro}_DEFINED",
        *(f"#include <{name}>" for name in _PRIVATE_INCLUDES.split()),
        *in_namespace(definitions),
        *("#endif", ""),
    ]
    return "\n".join(lines)


def _namespace_aliases(parts: Sequence[str]) -> Iterator[str]:
    for depth, part in enumerate(parts):
        if alias := second_spelling(part):
            line = f"namespace {alias} = {part};"
            yield f"namespace {'::'.join(parts[:depth])} {{ {line} }}" if depth else line


def _implementation(
    kernels: Sequence[BundledKernel], signatures: Sequence[Signature], strings: StringTable
) -> list[str]:
    """Return the contents of the `detail` namespace."""
    images: dict[tuple[Cubin, str], int] = {}

    def image_index(cubin: Cubin, target: str) -> int:
        return images.setdefault((cubin, target), len(images))

    generated = []  # first, since it adds to `strings` and `images`
    for kernel, signature in zip(kernels, signatures, strict=True):
        variants = list(dict.fromkeys(candidate.variant for candidate, _ in kernel.units()))
        generated += [
            f"namespace k_{kernel.manifest.name} {{",
            *PlanWriter(kernel.manifest, signature.slots, strings).lines(variants),
            *TableWriter(kernel, signature.slots, strings, image_index).lines(),
            f"}}  // namespace k_{kernel.manifest.name}",
        ]
    return [
        _part("arithmetic.h"),
        *_constants(kernels, strings),
        *map(_part, ["overlap.h", "planning.h", "tables.h"]),
        *_images(list(images), strings),
        *map(_part, ["context.h", "streams.h", "fitted.h", "lookup.h", "enqueue.h", "dispatch.h"]),
        *generated,
    ]


def _part(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _constants(kernels: Sequence[BundledKernel], strings: StringTable) -> Iterator[str]:
    """Yield the constants that the hand-written parts share with the Python code."""
    launches = [launch for k in kernels for variant in k.manifest.variants.values() for launch in variant.launches]
    types = (braces([dtype.size, f"CUtensorMapDataType({dtype.tensor_map_code})"]) for dtype in DTYPES.values())
    capabilities = (
        braces([*c.split("."), strings(t.name), strings(t.also_runs or t.name)])
        for t in targets().values()
        for c in t.capabilities
    )
    built_for = ", ".join(dict.fromkeys(covered.target for kernel in kernels for covered in kernel.coverage))
    yield "struct ElementType { Int size; CUtensorMapDataType code; };"
    yield "struct Capability { int major, minor; Int target, also_runs; };"
    yield f"constexpr ElementType element_types[] = {braces(types)};"
    yield f"constexpr Capability capabilities[] = {braces(capabilities)};"
    yield f"constexpr const char* strings[] = {braces(map(literal, strings.numbers))};"
    yield f"constexpr char built_for[] = {literal(built_for)}, empty_kernel[] = {literal(EMPTY_KERNEL)};"
    yield f"constexpr Int counter_bytes = {COUNTER_BYTES};"
    yield f"constexpr double range_slack = {RANGE_SLACK};"
    yield from fitted_constants()
    yield f"constexpr Int probe_batch = {PROBE_BATCH};"
    yield f"constexpr int max_arguments = {max(len(launch.args) for launch in launches) + 1};"
    most_bytes = max(TENSOR_MAP_BYTES, *(offsets(launch.args)[-1] for launch in launches))
    yield f"constexpr int max_argument_bytes = {most_bytes};\n"


def _occupancy_fields(target: Target, used: Resources) -> list[object]:
    """Return the fields of an `Image` from which it counts the blocks that fit on an SM."""
    sizes = range(WARP, MAX_THREADS + 1, WARP)
    by_warps = braces(blocks_per_sm(target, threads, used.registers, 0, used.barriers) for threads in sizes)
    return [target.shared_per_sm, reserved_shared(target), allocation(target).shared_granule, by_warps]


def _images(images: Sequence[tuple[Cubin, str]], strings: StringTable) -> Iterator[str]:
    """Yield the cubins, as string literals, which compile many times faster than lists of numbers."""
    for name, image in {cubin.hash: cubin.image for cubin, _ in images}.items():
        yield f"alignas(64) static const char cubin_{name}[] ="
        yield "\n".join(literal(image[at : at + _BYTES_PER_LINE]) for at in range(0, len(image), _BYTES_PER_LINE)) + ";"
    sizes = {cubin.hash: found for cubin, _ in images if (found := type_sizes(cubin))}
    yield from (f"constexpr Int type_sizes_{name}[] = {braces(found)};" for name, found in sizes.items())
    yield "constexpr Image images[] = {"
    for cubin, target in images:
        used = cubin.resources
        limits = [most_threads(targets()[target], used), used.static_shared, braces(used.cluster)]
        limits += _occupancy_fields(targets()[target], used)
        limits.append(f"type_sizes_{cubin.hash}" if cubin.hash in sizes else "nullptr")
        yield f"    {braces([f'cubin_{cubin.hash}', literal(used.symbol), strings(target), *limits])},"
    yield "};\n"
