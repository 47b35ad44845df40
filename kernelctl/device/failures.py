"""This module says what a CUDA error means for the kernel that was running."""

from typing import Literal

from kernelctl.errors import DriverError

FailureKind = Literal[
    "out_of_memory",
    "unavailable",  # the GPU is faulty, or was taken away
    "launch_refused",  # the launch asked for something that the GPU does not have
    "crash",
]

_KINDS: dict[str, FailureKind] = {
    "CUDA_ERROR_OUT_OF_MEMORY": "out_of_memory",
    "CUDA_ERROR_DEVICE_UNAVAILABLE": "unavailable",
    "CUDA_ERROR_ECC_UNCORRECTABLE": "unavailable",
    "CUDA_ERROR_NVLINK_UNCORRECTABLE": "unavailable",
    "CUDA_ERROR_MPS_CLIENT_TERMINATED": "unavailable",
    "CUDA_ERROR_MPS_RPC_FAILURE": "unavailable",
    "CUDA_ERROR_INVALID_VALUE": "launch_refused",
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": "launch_refused",
    "CUDA_ERROR_INVALID_CLUSTER_SIZE": "launch_refused",
}


def classify(error: DriverError) -> FailureKind:
    """Return the kind of failure that a driver error reports. Only a refused launch or a crash is a kernel's fault."""
    return _KINDS.get(error.code, "crash")
