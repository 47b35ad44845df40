"""This module lists the element types that tensors may have."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class DType:
    """This is an element type, with its names and codes in NumPy, DLPack and the driver."""

    name: str
    size: int  # bytes
    common_name: str  # as NumPy, torch and JAX spell it
    storage: str  # the NumPy type that holds its bits
    dlpack_code: int
    tensor_map_code: int  # a CUtensorMapDataType of the same size; TMA has none of 16 bytes

    @property
    def is_float(self) -> bool:
        """Return whether its values are rounded, as real and complex floats are."""
        return "float" in self.common_name or self.is_complex

    @property
    def is_complex(self) -> bool:
        return "complex" in self.common_name


# The order is the numbering that the harness kernels in harness.cu use.
DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("f64", 8, "float64", "<f8", 2, 8),
        DType("f32", 4, "float32", "<f4", 2, 7),
        DType("f16", 2, "float16", "<f2", 2, 6),
        DType("bf16", 2, "bfloat16", "<u2", 4, 9),
        DType("e4m3", 1, "float8_e4m3fn", "|u1", 10, 0),
        DType("e5m2", 1, "float8_e5m2", "|u1", 12, 0),
        DType("i8", 1, "int8", "|i1", 0, 0),
        DType("i16", 2, "int16", "<i2", 0, 1),
        DType("i32", 4, "int32", "<i4", 0, 3),
        DType("i64", 8, "int64", "<i8", 0, 5),
        DType("u8", 1, "uint8", "|u1", 1, 0),
        DType("u16", 2, "uint16", "<u2", 1, 1),
        DType("u32", 4, "uint32", "<u4", 1, 2),
        DType("u64", 8, "uint64", "<u8", 1, 4),
        DType("bool", 1, "bool", "|b1", 6, 0),
        DType("c64", 8, "complex64", "<c8", 5, 8),
        DType("c128", 16, "complex128", "<c16", 5, 8),
    )
}
DTYPES["fp8"] = DTYPES["e4m3"]  # as inference engines use the word
DTYPES["tf32"] = replace(DTYPES["f32"], tensor_map_code=11)  # f32 in memory, which TMA rounds to nearest as it loads
