"""Loaded kernels, and the driver's description of a launch."""

import math
from typing import Any

from kernelctl.device.driver import api, call


class Function:
    """A kernel in the current context, allowed all the shared memory that the card has."""

    def __init__(self, image: bytes, symbol: str, max_shared: int) -> None:
        attributes = api().CUfunction_attribute
        self.module = call("cuModuleLoadData", image)
        self.handle = call("cuModuleGetFunction", self.module, symbol.encode())
        static = call("cuFuncGetAttribute", attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self.handle)
        dynamic = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", self.handle, dynamic, max_shared - static)

    def symbol(self, name: str) -> tuple[int, int]:
        """The address and size of a global or __constant__ variable."""
        address, size = call("cuModuleGetGlobal", self.module, name.encode())
        return int(address), size

    def resident_blocks(self, threads: int, shared: int) -> int:
        """Per SM."""
        return int(call("cuOccupancyMaxActiveBlocksPerMultiprocessor", self.handle, threads, shared))

    def resident_clusters(self, cluster: tuple[int, ...], threads: int, shared: int) -> int:
        """On the whole card."""
        config = launch_config(cluster, (threads, 1, 1), cluster, shared, False, 0)
        return int(call("cuOccupancyMaxActiveClusters", self.handle, config))


def launch_config(
    grid: tuple[int, ...], block: tuple[int, ...], cluster: tuple[int, ...], shared: int, pdl: bool, stream: int
) -> Any:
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
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = block
    config.sharedMemBytes = shared
    config.hStream = cu.CUstream(stream)
    if attributes:
        config.attrs = attributes
    config.numAttrs = len(attributes)
    return config
