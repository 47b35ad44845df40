cmake_minimum_required(VERSION 3.18)
project(gemm_example CXX)
set(CMAKE_CXX_STANDARD 17)

set(KERNEL "${CMAKE_CURRENT_SOURCE_DIR}/../../../kernels/gemm" CACHE PATH "The kernel's folder")
set(KERNEL_SHARED "${KERNEL}/../include;${KERNEL}/../epilogue" CACHE STRING
    "The other folders that it takes headers, parts of its manifest or hooks from")
set(TABLES "${CMAKE_CURRENT_SOURCE_DIR}/../../../profiles/tables" CACHE PATH "The committed tables")
find_program(KERNELCTL kernelctl REQUIRED)
find_path(CUDA_INCLUDE cuda.h PATHS /usr/local/cuda/include REQUIRED)
find_library(CUDA_DRIVER cuda PATHS /usr/local/cuda/lib64/stubs REQUIRED)

# The bundle is built again only when kernelctl or a file in these folders changes. Keep the build folder out of them.
set(patterns ${KERNEL} ${KERNEL_SHARED} ${TABLES})
list(TRANSFORM patterns APPEND "/*")
file(GLOB_RECURSE inputs CONFIGURE_DEPENDS ${patterns})
list(FILTER inputs EXCLUDE REGEX "/__pycache__/|/\\.[^/]*$")
# A file that is removed leaves no newer time behind, so the list of files is an input too.
set(input_list "${CMAKE_CURRENT_BINARY_DIR}/bundle_inputs.txt")
file(GENERATE OUTPUT "${input_list}" CONTENT "${inputs}")

set(bundle "${CMAKE_CURRENT_BINARY_DIR}/bundle")
add_custom_command(
    OUTPUT "${bundle}/kernelctl.h"
    COMMAND "${KERNELCTL}" build "${KERNEL}" --tables "${TABLES}" --target sm90 --namespace kernels --out "${bundle}"
    DEPENDS ${inputs} "${input_list}" "${KERNELCTL}"
    COMMENT "Building the kernel bundle"
    VERBATIM)

add_executable(gemm_example main.cpp kernels.cpp "${bundle}/kernelctl.h")
target_include_directories(gemm_example PRIVATE "${bundle}" "${CUDA_INCLUDE}")
target_link_libraries(gemm_example PRIVATE "${CUDA_DRIVER}")
