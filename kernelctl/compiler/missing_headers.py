"""This module says what to do about a header that the compiler did not find, or about host code under NVRTC."""

import re

USE_NVCC = "give the variant `compiler: nvcc`"

_MISSING = re.compile(r'open source file "([^"]+)"|error: (\S+): No such file or directory')
# Each row has headers' names, the package that has them, and whether NVRTC can read them.
_PACKAGES = [
    (r"curand\w*\.h", "nvidia-curand", True),
    (r"(cublas|nvblas)\w*\.h", "nvidia-cublas", False),
    (r"cusparseLt\.h", "nvidia-cusparselt-cu13", False),
    (r"cusparse\w*\.h", "nvidia-cusparse", False),
    (r"cusolver\w*\.h", "nvidia-cusolver", False),
    (r"cufft\w*\.h", "nvidia-cufft", False),
    (r"cufile\.h", "nvidia-cufile", False),
    (r"npp\w*\.h", "nvidia-npp", False),
    (r"nvjpeg\.h", "nvidia-nvjpeg", False),
    (r"cuda_?[pP]rofiler(_api)?\.h", "nvidia-cuda-profiler-api", False),
    (r"cupti\w*\.h", "nvidia-cuda-cupti", False),
    (r"nvtx3/.*", "nvidia-nvtx", False),
    (r"nvml\.h", "nvidia-nvml-dev", False),
    (r"cudnn\w*\.h", "nvidia-cudnn-cu13", False),
    (r"nccl\.h", "nvidia-nccl-cu13", False),
    (r"(torch|ATen|c10|pybind11)/.*", "torch", False),
]
_CUTLASS = re.compile(r"(cutlass|cute)/.*")
_HOST_HEADER = re.compile(r"\w+|sys/.*|(unistd|time|pthread|errno|signal|fcntl|ctype|dlfcn|malloc|omp|locale)\.h")
_HOST_CODE = re.compile(
    r'identifier "(cuda[A-Z]\w+|exit|fprintf|stderr|rand|srand|atoi|calloc|fopen)" is undefined|kernel launch from'
    r"|does not support exception handling"
    r'|"std" has no member "(vector|string|cout|cerr|endl)"'
    r'|__host__ function|host functions are not allowed|function "main" cannot be|host variables are not allowed'
)


def remedy_for(error: str, is_nvrtc: bool) -> str:
    """Return advice to append to a compiler's error, which is empty if there is none."""
    if not (found := _MISSING.search(error)):
        return f"; this looks like host code, so {USE_NVCC}" if is_nvrtc and _HOST_CODE.search(error) else ""
    header = found[1] or found[2]
    for pattern, package, suits_nvrtc in _PACKAGES:
        if re.fullmatch(pattern, header):
            return f"; run `pip install {package}`" + (f", and {USE_NVCC}" if is_nvrtc and not suits_nvrtc else "")
    if _CUTLASS.fullmatch(header):
        return "; add CUTLASS's include folder to `include` (`pip install nvidia-cutlass` has a copy)"
    if header == "Python.h":
        return "; install Python's headers, which are in a package such as python3-dev"
    if _HOST_HEADER.fullmatch(header):
        return f"; NVRTC lacks the host's headers, so {USE_NVCC}" if is_nvrtc else ""
    return "; add its folder to the variant's `include`"
