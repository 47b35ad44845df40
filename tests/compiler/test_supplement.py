"""NVRTC gets the names that nvcc supplies, and the device parts of NVIDIA's libraries."""

import pytest
from support.compiler import image, project

from kernelctl.compiler.missing_headers import remedy_for
from kernelctl.compiler.request import RequestBuilder


def unit(head, body=""):
    return project(source=f"{head}\n__global__ void k(float* x) {{ {body} }}\n")


@pytest.mark.parametrize(
    ("head", "body"),
    [
        (
            "",
            "static_assert(uint(-1) == UINT_MAX && ushort(-1) == 65535 && ulong(INT_MAX) == 0x7fffffff);",
        ),
        (
            "",
            "static_assert(FLT_MANT_DIG == 24 && M_PI_2 * 2 == M_PI && int8_t(128) == INT8_MIN); *x = -INFINITY + NAN;",
        ),
        ("#include <cstring>", "int i; std::memcpy(&i, x, 4); *x = std::max(i, 2) + std::erf(*x) + std::sqrt(*x);"),
        ("using namespace std;", "*x = abs(*x) + max(x[1], x[2]);"),
        ("typedef char uint;", "static_assert(sizeof(uint) == 1); *x = INT_MAX;"),
        ("#include <cub/cub.cuh>", "*x = cub::BlockReduce<float, 128>().Sum(*x);"),
        ("#include <thrust/complex.h>", "*x = thrust::abs(thrust::exp(thrust::complex<float>(*x, 1)));"),
        (
            "#include <thrust/execution_policy.h>\n#include <thrust/binary_search.h>\n#include <thrust/random.h>",
            "*x = *thrust::lower_bound(thrust::seq, x, x + 9, float(thrust::default_random_engine(1)()));",
        ),
        (
            "#include <curand_kernel.h>",
            "curandStatePhilox4_32_10_t s; curand_init(1, 2, 3, &s); *x = curand_normal(&s);",
        ),
    ],
)
def test_what_compiles_under_nvcc_compiles(head, body):
    assert image(unit(head, body))


@pytest.mark.parametrize(
    ("head", "body", "reason"),
    [
        ("", "uint i = nothing;", '"nothing" is undefined'),
        ("#include <vector>", "", "NVRTC lacks the host's headers, so give the variant `compiler: nvcc`"),
        ("int main() { cudaFree(0); }", "", "so give the variant `compiler: nvcc`"),
        ("#include <nvjpeg.h>", "", "pip install nvidia-nvjpeg"),
        ("#include <mine/util.h>", "", "add its folder to the variant's `include`"),
    ],
)
def test_what_cannot_be_supplied_is_explained(head, body, reason):
    assert reason in RequestBuilder().build(unit(head, body)).reason


def test_a_missing_header_names_its_package_under_either_compiler():
    assert remedy_for('cannot open source file "curand_kernel.h"', True) == "; run `pip install nvidia-curand`"
    missing = "k.cu:1:10: fatal error: cublas_v2.h: No such file or directory"
    assert remedy_for(missing, False) == "; run `pip install nvidia-cublas`"
