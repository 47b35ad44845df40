"""This is a CUDA driver with no GPU: device memory is host memory, kernels are NumPy, and time is simulated.

FAKE_GPU holds JSON that overrides `SETTINGS`. Everything above these functions is the shipped code.
"""

import ctypes
import importlib
import itertools
import json
import math
import mmap
import os
import signal
import struct
import threading
import weakref
import zlib
from pathlib import Path
from types import SimpleNamespace

import fake_kernels
import pynvml

from kernelctl.compiler.cubin import read_resources

for _path in Path(__file__).parent.glob("fake_kernels_*.py"):  # each registers more kernels
    importlib.import_module(_path.stem)

SETTINGS = {
    "present": True,
    "name": "NVIDIA H100 80GB HBM3",
    "others": [None],  # the names of the other devices; None is the same as the first
    "host": "fake",  # is in the UUIDs
    "capability": [9, 0],
    "sms": 132,
    "max_shared": 232448,
    "version": 13000,
    "free_bytes": 8 << 30,
    "log": None,  # a file that gets a line for each graph that is instantiated
    "kill_parent_at_graph": None,  # [number, signal]
    "fail": None,  # [function, status]
    "speed": 1.0,  # multiplies every time
    "host_delay_us": 0,  # added to the clock for each host call that the GPU is left waiting for
    "busy": None,  # [from, to] by the clock, in seconds: another process then has the card for half of every 4 ms
    "processes": 0,  # others that NVML lists
    "throttles": 0,  # NVML's bits
    "power_limit_us": None,  # work that has run for this long without a break takes a sixth longer
}
CLUSTERS = [132, 66, 39, 30, 22, 17, 15, 15]
_ids = itertools.count(1000)


class Refused(Exception):
    """A fake function raises this to return an error status."""


class CapturedGraph(list):
    """A `CapturedGraph` lists a capture's work. It lives until the graph and its instantiations are destroyed."""


class FakeDriver:
    """A `FakeDriver` has one method for each driver function that kernelctl calls, and records what it was asked."""

    def __init__(self, cu, **overrides):
        self.cu = cu
        self.settings = SimpleNamespace(**SETTINGS | json.loads(os.environ.get("FAKE_GPU", "{}")) | overrides)
        self.calls = []  # the names of all calls
        self.launches = []
        self.allocations = {}
        self.primaries = {device: next(_ids) for device in range(1 + len(self.settings.others))}
        self.captures = {}  # by stream: the id, and the work so far
        self.green_streams = {}  # by stream: its green context's share of the SMs
        self.waits = []  # each stream that waited for an event, with the stream that recorded it
        self.runs_graphs = False  # replays only advance the clock, unless a test looks at their results
        self._objects = {}
        self._recorded_on = {}
        self._local = threading.local()
        self._clock = 0.0
        self._rested = 0.0  # the clock when the host last waited
        self._gated = False
        self._sticky = None
        self._graphs = itertools.count(1)

    def install(self, patch):
        for name in dir(self):
            if name.startswith("cu") and name[2:3].isupper():
                patch(self.cu, name, self._wrap(name))
        patch(pynvml, "nvmlInit", lambda: None)
        patch(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: uuid)
        patch(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: [None] * (1 + self.settings.processes))
        patch(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", lambda _: self.settings.throttles)

    def _wrap(self, name):
        def function(*args):
            self.calls.append(name)
            try:
                if self.settings.fail and self.settings.fail[0] == name:
                    raise Refused(self.settings.fail[1])
                if self._sticky:
                    raise Refused(self._sticky)
                result = getattr(self, name)(*args)
            except Refused as refusal:
                return getattr(self.cu.CUresult, f"CUDA_ERROR_{refusal}"), None
            results = () if result is None else result if isinstance(result, tuple) else (result,)
            return self.cu.CUresult.CUDA_SUCCESS, *results

        return function

    def _handle(self, thing):
        handle = next(_ids)
        self._objects[handle] = thing
        return handle

    @property
    def stack(self):
        return self._local.__dict__.setdefault("stack", [])

    def _context(self):
        if not self.stack:
            raise Refused("INVALID_CONTEXT")
        return self.stack[-1]

    def _enqueue(self, stream, work, us=0.0):
        self._context()
        if int(stream) in self.captures:
            self.captures[int(stream)][1].append((work, us))
            return
        busy, limit = self.settings.busy, self.settings.power_limit_us
        if limit and self._clock - self._rested > limit:
            us *= 7 / 6
        if busy and busy[0] <= self._clock / 1e6 < busy[1]:
            us += 2000 * ((self._clock + us) // 2000 - self._clock // 2000)
        self._clock += us
        try:
            work()
        except fake_kernels.Trap:
            self._sticky = "LAUNCH_FAILED"

    # Devices and contexts

    def cuInit(self, flags):
        if not self.settings.present:
            raise Refused("NO_DEVICE")

    def cuDriverGetVersion(self):
        return self.settings.version

    def cuDeviceGetAttribute(self, attribute, device):
        settings = self.settings
        return {
            "COMPUTE_CAPABILITY_MAJOR": settings.capability[0],
            "COMPUTE_CAPABILITY_MINOR": settings.capability[1],
            "MULTIPROCESSOR_COUNT": settings.sms,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": settings.max_shared,
            "CLOCK_RATE": 1_980_000,
            "MEMORY_CLOCK_RATE": 2_619_000,
            "GLOBAL_MEMORY_BUS_WIDTH": 5120,
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDeviceGetCount(self):
        return len(self.primaries)

    def cuDeviceGetName(self, length, device):
        return ([None, *self.settings.others][device] or self.settings.name).encode() + b"\0   "

    def cuDeviceGetUuid(self, device):
        return SimpleNamespace(bytes=self.settings.host.encode().ljust(15) + bytes([device]))

    def cuDevicePrimaryCtxRetain(self, device):
        return self.primaries[device]

    def cuCtxGetCurrent(self):
        return self.stack[-1] if self.stack else 0

    def cuCtxGetId(self, context):
        return int(context) or self._context()

    def cuCtxGetDevice(self):
        return next((device for device, context in self.primaries.items() if context == self._context()), 0)

    def cuCtxSetCurrent(self, context):
        self.stack[-1:] = [context]

    def cuCtxPushCurrent(self, context):
        self.stack.append(context)

    def cuCtxPopCurrent(self):
        return self.stack.pop()

    def cuCtxSynchronize(self):
        if self.captures:
            raise Refused("STREAM_CAPTURE_UNSUPPORTED")

    def cuStreamGetGreenCtx(self, stream):
        return stream if stream in self.green_streams else 0

    def cuGreenCtxGetDevResource(self, green, kind):
        return SimpleNamespace(sm=SimpleNamespace(smCount=self.green_streams[green]))

    # Memory

    def cuMemAlloc(self, size):
        if self.captures and not getattr(self._local, "mode", 0):
            raise Refused("STREAM_CAPTURE_UNSUPPORTED")
        device, block = self.cuCtxGetDevice(), mmap.mmap(-1, size)
        address = ctypes.addressof(ctypes.c_char.from_buffer(block))
        ctypes.memset(address, 0xAB, min(size, 1 << 20))
        self.allocations[address] = (block, device)
        return address

    def cuMemFree(self, address):
        if self.captures and not getattr(self._local, "mode", 0):
            raise Refused("STREAM_CAPTURE_UNSUPPORTED")
        if not self.allocations.pop(address, None):
            raise Refused("INVALID_VALUE")

    def cuMemHostAlloc(self, size, flags):
        return self.cuMemAlloc(size)

    def cuMemGetInfo(self):
        return self.settings.free_bytes, 80 << 30

    def cuPointerGetAttribute(self, attribute, address):
        for start, (block, device) in list(self.allocations.items()):
            if start <= address < start + len(block):
                return device
        raise Refused("INVALID_VALUE")

    def cuMemcpyHtoD(self, destination, source, size):
        ctypes.memmove(destination, source, size)

    cuMemcpyDtoH = cuMemcpyHtoD

    def cuMemcpyDtoDAsync(self, destination, source, size, stream):
        self._enqueue(stream, lambda: ctypes.memmove(destination, source, size))

    def cuMemsetD8Async(self, address, value, size, stream):
        self._enqueue(stream, lambda: ctypes.memset(address, value, size))

    # Modules and launches

    def cuModuleLoadData(self, image):
        return self._handle(SimpleNamespace(image=image, context=self._context(), symbols={}))

    def cuModuleGetFunction(self, module, symbol):
        loaded, name = self._objects[module], symbol.decode()
        sizes = read_resources(loaded.image, name, "").param_sizes if loaded.image.startswith(b"\x7fELF") else ()
        return self._handle(SimpleNamespace(module=loaded, name=name, sizes=sizes, dynamic_shared=48 << 10))

    def cuModuleGetGlobal(self, module, name):
        buffer = self._objects[module].symbols.setdefault(name.decode(), ctypes.create_string_buffer(4096))
        return ctypes.addressof(buffer), len(buffer)

    def cuFuncGetAttribute(self, attribute, function):
        return 0

    def cuFuncSetAttribute(self, function, attribute, value):
        self._objects[function].dynamic_shared = value

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared):
        return min(2048 // threads, 233472 // (shared + 1024), 32)

    def cuOccupancyMaxActiveClusters(self, function, config):
        sms = self.green_streams.get(int(config.hStream), self.settings.sms)
        return CLUSTERS[config.gridDimX * config.gridDimY * config.gridDimZ - 1] * sms // 132

    def cuTensorMapEncodeTiled(self, dtype, rank, address, shape, strides, box, steps, interleave, swizzle, l2, fill):
        if address % 16 or any(int(stride) % 16 for stride in strides) or not all(map(int, shape)):
            raise Refused("INVALID_VALUE")
        lists = [[*map(int, values), 0, 0, 0, 0, 0][:5] for values in (shape, strides[: rank - 1], box)]
        data = struct.pack(
            fake_kernels.TENSOR_MAP, address, int(dtype), rank, int(swizzle) | int(l2) << 4, *itertools.chain(*lists)
        )
        buffer = ctypes.create_string_buffer(data, 128)
        return SimpleNamespace(getPtr=lambda: ctypes.addressof(buffer))

    def cuLaunchKernelEx(self, config, handle, table, extra):
        function = self._objects[handle]
        if function.module.context != self._context():
            raise Refused("INVALID_HANDLE")
        if config.sharedMemBytes > function.dynamic_shared:
            raise Refused("INVALID_VALUE")
        pointers = (ctypes.c_void_p * len(function.sizes)).from_address(table)
        attributes = {a.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_"): a.value for a in config.attrs[: config.numAttrs]}
        cluster = attributes["CLUSTER_DIMENSION"].clusterDim if "CLUSTER_DIMENSION" in attributes else None
        launch = SimpleNamespace(
            name=function.name,
            module=function.module,
            args=[ctypes.string_at(pointer, size) for pointer, size in zip(pointers, function.sizes, strict=True)],
            grid=(config.gridDimX, config.gridDimY, config.gridDimZ),
            block=(config.blockDimX, config.blockDimY, config.blockDimZ),
            cluster=(cluster.x, cluster.y, cluster.z) if cluster else (1, 1, 1),
            shared=config.sharedMemBytes,
            pdl="PROGRAMMATIC_STREAM_SERIALIZATION" in attributes,
            cooperative="COOPERATIVE" in attributes,
            stream=int(config.hStream),
            context=self._context(),
        )
        if launch.cooperative:
            per_sm = self.cuOccupancyMaxActiveBlocksPerMultiprocessor(handle, math.prod(launch.block), launch.shared)
            if math.prod(launch.grid) > per_sm * self.green_streams.get(launch.stream, self.settings.sms):
                raise Refused("COOPERATIVE_LAUNCH_TOO_LARGE")
        self.launches.append(launch)
        self._gated |= function.name == "gate"
        # Arbitrary, but the same for the same cubin and geometry.
        us = 100 + zlib.crc32(repr((launch.grid, launch.block)).encode(), zlib.crc32(function.module.image)) % 1000 / 10
        us = 55 if function.name == "sweep" else us * self.settings.speed
        self._enqueue(config.hStream, lambda: fake_kernels.run(launch), us)

    def cuProfilerStart(self):
        self._context()

    cuProfilerStop = cuProfilerStart

    # Streams, events and graphs

    def cuStreamCreate(self, flags):
        return next(_ids)

    def cuStreamSynchronize(self, stream):
        self._gated, self._rested = False, self._clock
        self.cuCtxSynchronize()

    def cuThreadExchangeStreamCaptureMode(self, mode):
        previous, self._local.mode = getattr(self._local, "mode", 0), int(mode)
        return previous

    def cuStreamGetCaptureInfo(self, stream):
        return (1, *self.captures[stream]) if stream in self.captures else (0, 0, None)

    def cuStreamBeginCapture(self, stream, mode):
        self.captures[stream] = (next(_ids), CapturedGraph())

    def cuStreamEndCapture(self, stream):
        return self._handle(self.captures.pop(stream)[1])

    def cuStreamWaitEvent(self, stream, event, flags):
        if stream in self.captures:
            raise Refused("STREAM_CAPTURE_ISOLATION")
        self.waits.append((stream, self._recorded_on[event]))

    def cuUserObjectCreate(self, pointer, destroy, references, flags):
        return lambda: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destroy)(pointer)

    def cuGraphRetainUserObject(self, graph, user_object, count, flags):
        weakref.finalize(graph, user_object)

    def cuGraphInstantiate(self, graph, flags):
        number, kill = next(self._graphs), self.settings.kill_parent_at_graph
        if kill and number == kill[0]:
            os.kill(os.getppid(), getattr(signal, kill[1]))
            threading.Event().wait()  # for the parent to take this process with it
        if self.settings.log:
            with Path(self.settings.log).open("a") as log:
                log.write(f"{os.getpid()}\n")
        return self._handle(self._objects[graph])

    def cuGraphUpload(self, graph, stream):
        pass

    def cuGraphLaunch(self, graph, stream):
        self._clock += 0 if self._gated else self.settings.host_delay_us
        for work, us in self._objects[graph]:
            self._enqueue(stream, work if self.runs_graphs else lambda: None, us)

    def cuGraphDestroy(self, handle):
        del self._objects[handle]

    cuGraphExecDestroy = cuEventDestroy = cuGraphDestroy

    def cuEventCreate(self, flags):
        return self._handle(None)

    def cuEventRecord(self, event, stream):
        self._objects[event], self._recorded_on[event] = self._clock, stream

    def cuEventElapsedTime(self, start, end):
        return (self._objects[end] - self._objects[start]) / 1000
