"""The bundle's C++ header: declarations for every translation unit, then definitions and cubins for one."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelctl.build.bundled_kernel import BundledKernel
from kernelctl.build.cpp.kernel_writer import KernelWriter
from kernelctl.build.cpp.signature import Signature
from kernelctl.build.cpp.text import StringTable, braces, check_distinct, identifier, literal
from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.occupancy import most_threads
from kernelctl.device.context import EMPTY_KERNEL
from kernelctl.errors import InputError
from kernelctl.runtime.select.lookup import PROBE_BATCH, RANGE_SLACK
from kernelctl.spec.abi import TENSOR_MAP_BYTES, offsets
from kernelctl.spec.document import IDENTIFIER
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.plan import COUNTER_BYTES
from kernelctl.spec.target import targets

BANNER = "// Written by `kernelctl build`. Do not edit."
_OWN_NAMES = ["Code", "Status", "Options", "Selection", "preload", "detail", "is_fast_build"]
_STANDARD_HEADERS = (
    "algorithm array cstdlib cstring iterator map mutex new string tuple type_traits unordered_map vector"
)
_BYTES_PER_LINE = 256


def check_namespace(namespace: str) -> None:
    if not all(IDENTIFIER.fullmatch(part) and identifier(part) == part for part in namespace.split("::")):
        raise InputError(f"--namespace: {namespace!r} is not a C++ namespace such as `kernels` or `engine::kernels`")


def render_header(kernels: Sequence[BundledKernel], namespace: str, fast: bool) -> str:
    words = StringTable()
    signatures = [Signature(kernel.manifest, words) for kernel in kernels]
    check_distinct([*_OWN_NAMES, *(name for signature in signatures for name in signature.exported)], "the header")
    images: dict[tuple[Cubin, str], int] = {}

    def image_of(cubin: Cubin, target: str) -> int:
        return images.setdefault((cubin, target), len(images))

    generated = [
        line
        for kernel, signature in zip(kernels, signatures, strict=True)
        for line in KernelWriter(kernel, signature, words, image_of).lines()
    ]
    macro = namespace.replace("::", "_").upper()
    lines = [
        BANNER,
        "// It needs C++17, cuda.h and libcuda. In exactly one source file, put this before including it:",
        f"//     #define {macro}_IMPLEMENTATION",
        *(f"#ifndef {macro}_DECLARED", f"#define {macro}_DECLARED", "#include <cuda.h>"),
        *("#include <cmath>", "#include <cstddef>", "#include <cstdint>", "", f"namespace {namespace} {{", ""),
        _part("interface.h"),
        "// Whether this came from `build --fast`, whose configs are not the tuned ones.",
        f"inline constexpr bool is_fast_build = {str(fast).lower()};",
        *(line for signature in signatures for line in ["", *signature.declaration()]),
        *("", f"}}  // namespace {namespace}", "#endif", ""),
        *(f"#if defined({macro}_IMPLEMENTATION) && !defined({macro}_DEFINED)", f"#define {macro}_DEFINED"),
        *(f"#include <{name}>" for name in _STANDARD_HEADERS.split()),
        *("", f"namespace {namespace} {{", "namespace detail {", ""),
        _part("arithmetic.h"),
        *_constants(kernels, words),
        _part("planning.h"),
        *_images(list(images), words),
        *map(_part, ["context.h", "lookup.h", "dispatch.h"]),
        *generated,
        *("}  // namespace detail", "", "Status preload() noexcept { return detail::load_all(); }"),
        *(line for signature in signatures for line in signature.definition()),
        *(f"}}  // namespace {namespace}", "#endif", ""),
    ]
    return "\n".join(lines)


def _part(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _constants(kernels: Sequence[BundledKernel], words: StringTable) -> Iterator[str]:
    """What the hand-written parts share with the Python code."""
    launches = [launch for k in kernels for variant in k.manifest.variants.values() for launch in variant.launches]
    types = (braces([dtype.size, f"CUtensorMapDataType({dtype.tensor_map_code})"]) for dtype in DTYPES.values())
    capabilities = (braces([*c.split("."), words(t.name)]) for t in targets().values() for c in t.capabilities)
    built_for = ", ".join(dict.fromkeys(covered.target for kernel in kernels for covered in kernel.coverage))
    yield "struct ElementType { Int size; CUtensorMapDataType code; };"
    yield "struct Capability { int major, minor; Int target; };"
    yield f"constexpr ElementType element_types[] = {braces(types)};"
    yield f"constexpr Capability capabilities[] = {braces(capabilities)};"
    yield f"constexpr const char* words[] = {braces(map(literal, words.numbers))};"
    yield f"constexpr char built_for[] = {literal(built_for)}, empty_kernel[] = {literal(EMPTY_KERNEL)};"
    yield f"constexpr Int counter_bytes = {COUNTER_BYTES};"
    yield f"constexpr double range_slack = {RANGE_SLACK};"
    yield f"constexpr Int probe_batch = {PROBE_BATCH};"
    yield f"constexpr int max_arguments = {max(len(launch.args) for launch in launches) + 1};"
    most_bytes = max(TENSOR_MAP_BYTES, *(offsets(launch.args)[-1] for launch in launches))
    yield f"constexpr int max_argument_bytes = {most_bytes};\n"


def _images(images: Sequence[tuple[Cubin, str]], words: StringTable) -> Iterator[str]:
    """As string literals, which compile many times faster than lists of numbers."""
    for name, image in {cubin.hash: cubin.image for cubin, _ in images}.items():
        yield f"alignas(64) static const char cubin_{name}[] ="
        yield "\n".join(literal(image[at : at + _BYTES_PER_LINE]) for at in range(0, len(image), _BYTES_PER_LINE)) + ";"
    yield "static const Image images[] = {"
    for cubin, target in images:
        used = cubin.resources
        limits = [most_threads(targets()[target], used), used.static_shared, braces(used.cluster)]
        yield f"    {braces([f'cubin_{cubin.hash}', literal(used.symbol), words(target), *limits])},"
    yield "};\n"
