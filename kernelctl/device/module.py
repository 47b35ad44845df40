"""This module loads kernels, and describes launches to the driver."""

import math
from typing import Any

from kernelctl.device.driver import api, call


class Function:
    """A `Function` is a kernel loaded into the current context, and allowed all the GPU's shared memory."""

    def __init__(self, image: bytes, symbol: str, max_shared: int) -> None:
        attributes = api().CUfunction_attribute
        self.module = call("cuModuleLoadData", image)
        self.handle = call("cuModuleGetFunction", self.module, symbol.encode())
        static = call("cuFuncGetAttribute", attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self.handle)
        dynamic = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", self.handle, dynamic, max_shared - static)
        self._source = (image, symbol, max_shared)
        self._idle = [self]

    def acquire(self) -> "Function":
        """Return a copy that nobody else has acquired, with constant memory of its own. The first is this function."""
        try:
            return self._idle.pop()
        except IndexError:
            return Function(*self._source)

    def release(self, copy: "Function") -> None:
        """Take back a copy from `acquire`, which the GPU has finished with."""
        self._idle.append(copy)

    def symbol(self, name: str) -> tuple[int, int]:
        """Return the address and size of a global or __constant__ variable."""
        address, size = call("cuModuleGetGlobal", self.module, name.encode())
        return int(address), size

    def resident_blocks(self, threads: int, shared: int) -> int:
        """Return how many blocks of this kernel fit on one SM, according to the driver."""
        return int(call("cuOccupancyMaxActiveBlocksPerMultiprocessor", self.handle, threads, shared))

    def resident_clusters(self, cluster: tuple[int, ...], threads: int, shared: int, stream: int = 0) -> int:
        """Return how many clusters of this kernel fit at once on the SMs that a stream may use."""
        config = launch_config(cluster, (threads, 1, 1), cluster, shared, False, stream)
        return int(call("cuOccupancyMaxActiveClusters", self.handle, config))


def launch_config(
    grid: tuple[int, ...],
    block: tuple[int, ...],
    cluster: tuple[int, ...],
    shared: int,
    pdl: bool,
    stream: int,
    cooperative: bool = False,
) -> Any:
    """Return the `CUlaunchConfig` of a launch. `pdl` lets it start before the kernel ahead of it has finished."""
    cu = api()
    attributes = []
    if math.prod(cluster) > 1:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = cluster
        attributes.append(attribute)
    if pdl:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    if cooperative:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attribute.value.cooperative = 1
        attributes.append(attribute)
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = block
    config.sharedMemBytes = shared
    config.hStream = cu.CUstream(stream)
    if attributes:
        config.attrs = attributes
    config.numAttrs = len(attributes)
    return config
