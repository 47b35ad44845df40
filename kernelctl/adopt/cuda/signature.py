"""This module holds what is known about a kernel once its source is parsed."""

from dataclasses import dataclass

_SPELLINGS = {
    "f64": "double",
    "f32": "float",
    "f16": "half, __half, c10::Half, at::Half, cutlass::half_t",
    "bf16": "nv_bfloat16, __nv_bfloat16, c10::BFloat16, at::BFloat16, cutlass::bfloat16_t",
    "e4m3": "__nv_fp8_e4m3, c10::Float8_e4m3fn, cutlass::float_e4m3_t",
    "e5m2": "__nv_fp8_e5m2, c10::Float8_e5m2, cutlass::float_e5m2_t",
    "i8": "char, signed char, int8_t",
    "i16": "short, int16_t",
    "i32": "int, int32_t",
    "i64": "long, long long, int64_t, ptrdiff_t",
    "u8": "unsigned char, uint8_t",
    "u16": "unsigned short, uint16_t",
    "u32": "unsigned int, unsigned, uint, uint32_t",
    "u64": "unsigned long, unsigned long long, uint64_t, size_t",
    "bool": "bool",
    "c64": "cuFloatComplex, cuComplex, std::complex<float>",
    "c128": "cuDoubleComplex, std::complex<double>",
}
DTYPES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split(", ")}


@dataclass(frozen=True)
class Declaration:
    """A `Declaration` is a function's parameter, a template's parameter or a struct's member."""

    name: str  # empty if the source gives none
    type: str  # without aliases, qualifiers or stars; "typename" for a template's type parameter
    stars: int = 0
    is_const: bool = False  # for a pointer, whether what it points to is const
    default: str | None = None  # as C++
    members: tuple["Declaration", ...] | None = None  # of a struct of plain data, or of an array in one

    @property
    def dtype(self) -> str | None:
        """Return the manifest's name for the type, if it has one."""
        return DTYPES.get(self.type)


@dataclass(frozen=True)
class CudaSignature:
    """A `CudaSignature` describes a `__global__` function."""

    name: str  # with its namespaces
    template: list[Declaration]
    parameters: list[Declaration]
    launch_bounds: str | None = None  # the most threads in a block, as C++
    cluster: str | None = None  # the arguments of __cluster_dims__, as C++

    @property
    def short_name(self) -> str:
        """Return the name without its namespaces."""
        return self.name.rpartition("::")[2]


@dataclass(frozen=True)
class Constant:
    """A `Constant` is an integer that a macro or a `constexpr` of the source names, and that a param could replace."""

    value: int
    is_default: bool  # whether the source expects its build to set it, as with a #define under #ifndef
