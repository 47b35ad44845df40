"""`Kernel`: a tuned kernel as a Python callable."""

import itertools
import os
import threading
from collections.abc import Mapping
from typing import Any

from kernelctl.compiler.cubin import Cubin
from kernelctl.device.context import context_for, current_id
from kernelctl.device.streams import LEGACY_STREAM, order_after
from kernelctl.errors import DriverError, InputError, during, unknown
from kernelctl.runtime import batching, signature
from kernelctl.runtime.call_recorder import Recorder
from kernelctl.runtime.executable import Executable
from kernelctl.runtime.interop import READERS, TensorInfo, allocator, read_torch, stream_handle, torch_stream_getter
from kernelctl.runtime.kernel_store import KernelStore
from kernelctl.runtime.prepared_call import PreparedCall
from kernelctl.runtime.select.lookup import Selection
from kernelctl.spec.document import DocValue, match
from kernelctl.spec.manifest.model import Problem
from kernelctl.spec.plan import units_of
from kernelctl.spec.problem import FULL_ALIGNMENT, Case, read_problem
from kernelctl.spec.target import GpuModel

MAX_SHAPES = 16384  # remembered for one kernel


class Kernel:
    """Call it with its tensors by name. Get one from `kernelctl.load`."""

    def __init__(self, store: KernelStore, recorder: Recorder | None = None) -> None:
        self._store = store
        self._recorder = recorder
        self._manifest = store.manifest
        self._calls: dict[tuple[Any, ...], PreparedCall] = {}
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"<kernelctl.Kernel {self._manifest.name}({', '.join(self._manifest.tensors)})>"

    def __call__(self, *, stream: Any = None, workspace: Any = None, sms: int | None = None, **arguments: Any) -> Any:
        """Enqueue the kernel, and return its output, or a tuple of its outputs.

        Outputs that are left out are allocated. Scalars, and problem values that no tensor's shape shows, go by name.
        The stream defaults to the current one of the tensors' library. `sms` caps how many SMs the kernel may use.
        """
        return self._run(arguments, stream, workspace, sms)

    def _run(self, arguments: dict[str, Any], stream: Any, workspace: Any, sms: int | None) -> Any:
        # This is the hot path: a call with shapes and buffers seen before costs two dictionary look-ups.
        tensors = self._manifest.tensors
        context_id = current_id()
        if stream is not None:
            stream = stream_handle(stream)
        key: list[Any] = [context_id, sms]
        addresses: dict[str, int] = {}
        scalars: dict[str, float] = {}
        producers: list[int] = []
        for name, value in arguments.items():
            if value is None:
                continue
            if name in tensors:
                address, form, producer = READERS[type(value)](value, stream)
                addresses[name] = address
                key += (name, form, address % FULL_ALIGNMENT)
                if producer is not None:
                    producers.append(producer)
            elif name in self._manifest.scalars:
                scalars[name] = float(value)
            else:
                key += (name, value)
        call = self._calls.get(tuple(key)) or self._prepare(tuple(key), arguments, addresses, stream, sms)
        if self._manifest.scalars:
            scalars = self._all_scalars(scalars)

        context = call.context
        if stream is not None:
            producers = []  # a caller who names the stream has ordered the work
        elif call.current_stream:
            stream = call.current_stream(context.ordinal)
        else:
            stream = producers[0] if producers else 0
        for name, allocate in call.allocators.items():
            output = arguments[name] = allocate(stream)
            addresses[name] = READERS[type(output)](output, stream)[0]
        if context.id == context_id and not producers:
            call.launch(addresses, scalars, stream, workspace)
        else:
            with context.entered():
                for producer in set(producers) - {stream or LEGACY_STREAM}:
                    order_after(stream, producer)
                call.launch(addresses, scalars, stream, workspace)
        outputs = call.outputs
        return arguments[outputs[0]] if len(outputs) == 1 else tuple(arguments[name] for name in outputs)

    def preload(self, *, device: int | None = None, **choices: Any) -> None:
        """Compile and load all that lookup can choose on a device, so that no later call does.

        Compile-time choices may be fixed, as in `preload(dtype="bf16")`. Of the others it covers every combination or,
        if there are more than eight, the default and the tuned ones.
        """
        context = context_for(device)
        gpu, manifest, store = context.card.gpu, self._manifest, self._store
        given = DocValue(self._spelled(choices), manifest.name).fields(
            optional=manifest.choices, what="compile-time choice"
        )
        wanted = {name: item.choice(manifest.problem[name].choices) for name, item in given.items()}
        with self._lock:
            for problem in store.choices(gpu, wanted):
                tuned = store.lookup.tuned(problem, gpu)
                for candidate in dict.fromkeys(itertools.chain(tuned, store.fallbacks(problem, gpu))):
                    for unit in units_of(manifest, candidate, problem, gpu.target):
                        if isinstance(cubin := store.cubin(unit), Cubin):
                            context.function(cubin.image, cubin.hash, cubin.resources.symbol)

    def explain(self, *, device: int | None = None, sms: int | None = None, **problem: Any) -> dict[str, Any]:
        """What a call would run, as `kernelctl lookup --json` gives it."""
        gpu = context_for(device).card.gpu
        with self._lock:
            return self._store.explain(self._problem(problem), gpu, sms)

    def workspace_size(self, *, device: int | None = None, sms: int | None = None, **problem: Any) -> int:
        """The bytes that `workspace=` must have for this problem, with contiguous tensors."""
        gpu = context_for(device).card.gpu
        case = Case.nominal(self._manifest, self._problem(problem), gpu.capped(sms))
        chosen = self._choose(case, gpu, sms)
        return chosen[0].plan.workspace_bytes if chosen else 0

    def _problem(self, values: Mapping[str, Any]) -> Problem:
        return read_problem(self._manifest, DocValue(self._spelled(values), self._manifest.name))

    @staticmethod
    def _spelled(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: v if isinstance(v, int) else signature.dtype_name(v) for name, v in values.items()}

    def _all_scalars(self, given: dict[str, float]) -> dict[str, float]:
        scalars = {}
        for name, scalar in self._manifest.scalars.items():
            if (value := given.get(name, scalar.default)) is None:
                raise InputError(f"{self._manifest.name}: {name} is missing")
            scalars[name] = value
        return scalars

    def _choose(self, case: Case, gpu: GpuModel, sms: int | None) -> tuple[Selection, list[Cubin]] | None:
        case.check_contract()
        with self._lock:
            return None if case.is_empty else self._store.choose(case, gpu, sms)

    def _prepare(
        self, key: tuple[Any, ...], arguments: dict[str, Any], addresses: dict[str, int], stream: Any, sms: int | None
    ) -> PreparedCall:
        manifest = self._manifest
        known = [*manifest.tensors, *manifest.scalars, *manifest.problem]
        for name in arguments.keys() - known:
            raise InputError(f"{manifest.name}: {unknown('argument', name, known)}")
        tensors = {name: arguments[name] for name in addresses}
        given: dict[str, TensorInfo] = {name: READERS[type(value)](value, stream)[1] for name, value in tensors.items()}
        forms = batching.with_batch_axes(manifest, given)
        device = signature.common_device(manifest.name, forms)
        stated = {name: arguments[name] for name in manifest.problem if arguments.get(name) is not None}
        problem = signature.infer_problem(manifest, forms, self._spelled(stated))
        layouts = signature.check_tensors(manifest, problem, forms, addresses)

        context = context_for(device)
        gpu = context.card.gpu
        case = Case(manifest, problem, layouts, gpu.capped(sms))
        label, executable = str(case), None
        if chosen := self._choose(case, gpu, sms):
            label = f"{case}, {chosen[0].candidate}"
            pdl = match(os.environ.get("KERNELCTL_PDL"), ["0", "false", "off"]) is None
            try:
                executable = Executable(context, chosen[0].plan, chosen[1], pdl)
            except DriverError as error:
                raise during(label, error) from None
        from_torch = [value for value in tensors.values() if READERS[type(value)] is read_torch]
        like = next(iter([*from_torch, *tensors.values()]), None)
        allocators = {
            name: allocator(like, context, batching.as_allocated(manifest, name, layouts[name], given))
            for name in case.outputs
            if name not in tensors
        }
        call = PreparedCall(
            label, context, executable, allocators, case.outputs, torch_stream_getter() if from_torch else None
        )
        if self._recorder and executable:
            call = self._recorder.counting(call, case, gpu.cap(sms))
        if len(self._calls) >= MAX_SHAPES:
            self._calls.clear()
        self._calls[key] = call
        return call
