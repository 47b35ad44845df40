"""This module finds CUDA contexts, and describes the GPUs behind them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from kernelctl.device import driver
from kernelctl.device.driver import api, call
from kernelctl.device.module import Function
from kernelctl.errors import DriverError
from kernelctl.spec.target import MAX_CLUSTER, GpuModel, gpu_name, target_of

# The driver counts resident clusters only for a given function, and this one needs no compiler of ours.
EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0"


@dataclass(frozen=True)
class DeviceInfo:
    """A `DeviceInfo` describes one physical GPU."""

    gpu: GpuModel
    name: str
    uuid: str
    driver: str
    clock_mhz: int
    bandwidth_gbs: int

    def to_json(self) -> dict[str, Any]:
        facts = {"driver": self.driver, "clock_mhz": self.clock_mhz, "bandwidth_gbs": self.bandwidth_gbs}
        return {"card": self.name, "gpu": self.gpu.name, "target": self.gpu.target, "sms": self.gpu.sms, **facts}


class GreenContext(NamedTuple):
    """A `GreenContext` is a share of a GPU's SMs, which the streams made from it are confined to."""

    handle: int
    sms: int


class Context:
    """A `Context` is a CUDA context, with the kernels that are loaded into it."""

    def __init__(self, handle: Any, identity: int, ordinal: int) -> None:
        self.handle, self.id, self.ordinal = handle, identity, ordinal
        self._functions: dict[tuple[str, str], Function] = {}
        self._green_gpus: dict[GreenContext, GpuModel] = {}

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make this context current, and then put back the one that was."""
        call("cuCtxPushCurrent", self.handle)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def make_current(self) -> None:
        """Make this context current for good, in the calling thread."""
        call("cuCtxSetCurrent", self.handle)

    def function(self, image: bytes, image_hash: str, symbol: str) -> Function:
        """Return a cubin's kernel. It is loaded once and never unloaded, since a graph may refer to it."""
        key = (image_hash, symbol)
        with _lock:
            if key not in self._functions:
                with self.entered():
                    self._functions[key] = Function(image, symbol, self.card.gpu.max_shared)
            return self._functions[key]

    def available(self, stream: int, sms: int | None) -> tuple[GpuModel, int | None]:
        """Return the GPU and the cap on SMs for work on a stream, given the caller's own cap.

        A green context lowers the cap to its share of the SMs, which may also hold fewer clusters.
        """
        gpu = self.card.gpu
        with self.entered():
            if (green := green_context(stream)) is None:
                return gpu, sms
            if green not in self._green_gpus:
                clusters = self._resident_clusters(gpu.max_shared, stream) if len(gpu.clusters) > 1 else []
                self._green_gpus[green] = replace(gpu, clusters=(gpu.sms, *clusters))
        return self._green_gpus[green], green.sms if sms is None else min(sms, green.sms)

    def _resident_clusters(self, max_shared: int, stream: int) -> list[int]:
        """Return how many clusters of 2, 3, ... blocks fit at once, at one block per SM."""
        with self.entered():
            empty = Function(EMPTY_KERNEL, "empty", max_shared)
            return [empty.resident_clusters((n, 1, 1), 32, max_shared, stream) for n in range(2, MAX_CLUSTER + 1)]

    @cached_property
    def card(self) -> DeviceInfo:
        """Return the description of this context's GPU."""

        def attribute(name: str) -> int:
            which = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(call("cuDeviceGetAttribute", which, self.ordinal))

        major, sms = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("MULTIPROCESSOR_COUNT")
        target = target_of(major, attribute("COMPUTE_CAPABILITY_MINOR"))
        max_shared = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        clusters = [sms, *(self._resident_clusters(max_shared, 0) if major >= 9 else [])]
        name = call("cuDeviceGetName", 256, self.ordinal).partition(b"\0")[0].decode()
        return DeviceInfo(
            gpu=GpuModel(gpu_name(name, sms), target.name, sms, max_shared, tuple(clusters)),
            name=name,
            uuid=bytes(call("cuDeviceGetUuid", self.ordinal).bytes).hex(),
            driver=driver.version(),
            clock_mhz=attribute("CLOCK_RATE") // 1000,
            bandwidth_gbs=attribute("MEMORY_CLOCK_RATE") * 2 * attribute("GLOBAL_MEMORY_BUS_WIDTH") // 8 // 10**6,
        )


_contexts: dict[int, Context] = {}
_lock = threading.RLock()


def green_context(stream: int) -> GreenContext | None:
    """Return the green context that a stream belongs to, if any."""
    status, handle = api().cuStreamGetGreenCtx(stream)  # every call on a stream comes here, and `call` is slower
    if status:
        raise DriverError("cuStreamGetGreenCtx", status.name)
    if not int(handle):
        return None
    share = call("cuGreenCtxGetDevResource", handle, api().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    return GreenContext(int(handle), share.sm.smCount)


class _ThreadState(threading.local):
    null_handle: object = None


_this_thread = _ThreadState()


def current_id() -> int | None:
    """Return the id of the calling thread's context, if it has one. Unlike a handle, an id is never used again."""
    cu = api()
    # A null handle stands for the current context, and saves a call. With no context that is an error, which
    # compute-sanitizer reports, so it is tried only on a thread that had one last time.
    if _this_thread.null_handle is None:
        try:
            status, handle = cu.cuCtxGetCurrent()
        except RuntimeError:  # there is no driver
            return None
        if status or not int(handle):
            return None
        _this_thread.null_handle = cu.CUcontext(0)
    status, identity = cu.cuCtxGetId(_this_thread.null_handle)
    if status:
        _this_thread.null_handle = None
    return None if status else int(identity)


def context_for(ordinal: int | None = None) -> Context:
    """Return the calling thread's context if it is on that device, or else the device's primary context."""
    driver.start()
    handle = call("cuCtxGetCurrent")
    current = int(call("cuCtxGetDevice")) if int(handle) else None
    if ordinal is None:
        ordinal = current or 0
    if ordinal != current:
        handle = call("cuDevicePrimaryCtxRetain", ordinal)
    identity = call("cuCtxGetId", handle)
    with _lock:
        return _contexts.setdefault(identity, Context(handle, identity, ordinal))


def device_of(address: int) -> int:
    """Return the ordinal of the device that holds an address, or -1 for host memory."""
    driver.start()
    try:
        return int(
            call("cuPointerGetAttribute", api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
        )
    except DriverError:
        return -1
