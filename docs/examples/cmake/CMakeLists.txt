cmake_minimum_required(VERSION 3.18)
project(gemm_example CXX)
set(CMAKE_CXX_STANDARD 17)

set(KERNEL "${CMAKE_CURRENT_SOURCE_DIR}/../../../kernels/gemm" CACHE PATH "The kernel's folder")
set(KERNEL_HEADERS "${KERNEL}/../include" CACHE PATH "Other headers that it includes")
set(TABLES "${CMAKE_CURRENT_SOURCE_DIR}/../../../profiles/tables" CACHE PATH "The committed tables")
find_program(KERNELCTL kernelctl REQUIRED)
find_path(CUDA_INCLUDE cuda.h PATHS /usr/local/cuda/include REQUIRED)
find_library(CUDA_DRIVER cuda PATHS /usr/local/cuda/lib64/stubs REQUIRED)

# The bundle is built again only when one of these changes.
file(GLOB_RECURSE inputs CONFIGURE_DEPENDS
     "${KERNEL}/*.yaml" "${KERNEL}/*.cu" "${KERNEL}/*.cuh" "${KERNEL_HEADERS}/*.cuh" "${TABLES}/*.yaml")
set(bundle "${CMAKE_CURRENT_BINARY_DIR}/bundle")
add_custom_command(
    OUTPUT "${bundle}/kernelctl.h"
    COMMAND "${KERNELCTL}" build "${KERNEL}" --tables "${TABLES}" --target sm90 --namespace kernels --out "${bundle}"
    DEPENDS ${inputs}
    COMMENT "Building the kernel bundle"
    VERBATIM)

add_executable(gemm_example main.cpp kernels.cpp "${bundle}/kernelctl.h")
target_include_directories(gemm_example PRIVATE "${bundle}" "${CUDA_INCLUDE}")
target_link_libraries(gemm_example PRIVATE "${CUDA_DRIVER}")
