"""This module defines `Kernel`, a tuned kernel as a Python callable."""

import itertools
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.limits import default_jobs
from kernelctl.device.context import context_for, current_id, green_context
from kernelctl.device.streams import LEGACY_STREAM, PER_THREAD_STREAM, ordered_with
from kernelctl.errors import DriverError, InputError, during
from kernelctl.pytorch.dispatch import call_custom_op
from kernelctl.pytorch.routing import constant_when_traced, needs_custom_op
from kernelctl.runtime import signature
from kernelctl.runtime.call_recorder import Recorder
from kernelctl.runtime.checked_call import CheckedCall
from kernelctl.runtime.executable import Executable
from kernelctl.runtime.interop import READERS, View, stream_handle
from kernelctl.runtime.kernel_store import KernelStore
from kernelctl.runtime.prepared_call import PreparedCall
from kernelctl.runtime.select.selector import Selection
from kernelctl.spec.document import DocValue, match
from kernelctl.spec.manifest.model import Problem
from kernelctl.spec.plan import units_of
from kernelctl.spec.problem import FULL_ALIGNMENT, Case, read_problem
from kernelctl.spec.space import open_requirements
from kernelctl.spec.target import GpuModel
from kernelctl.threads import parallel_map

MAX_REMEMBERED = 16384  # shapes, and sets of buffers, for one kernel

T = TypeVar("T")
# A valid call, its tensors' addresses, and the streams that their libraries name.
_CheckedBuffers = tuple[CheckedCall, dict[str, int], tuple[int, ...]]


class Kernel:
    """A `Kernel` is called with its tensors by name, and runs the best config for them. `kernelctl.load` makes one."""

    def __init__(self, store: KernelStore, recorder: Recorder | None = None, tables: Sequence[Path] = ()) -> None:
        self._store = store
        self._tables = tables  # the folders that were named for it, if any
        self._recorder = recorder
        self._manifest = store.manifest
        self._calls: dict[tuple[Any, ...], CheckedCall] = {}
        self._buffers: dict[tuple[Any, ...], _CheckedBuffers] = {}
        self._lock = threading.RLock()
        self._custom_op: str | None = None
        self._serial = str(next(_serials))  # text, which torch.compile never takes for a dynamic size
        _kernels[self._serial] = self

    def __repr__(self) -> str:
        return f"<kernelctl.Kernel {self._manifest.name}({', '.join(self._manifest.tensors)})>"

    def __call__(self, *, stream: Any = None, workspace: Any = None, sms: int | None = None, **arguments: Any) -> Any:
        """Enqueue the kernel, and return its output, or a tuple of its outputs.

        Outputs that are left out are allocated. Scalars, and problem values that no tensor's shape shows, go by name.
        The stream defaults to the current one of the tensors' library. `sms` caps how many SMs the kernel may use.
        """
        if needs_custom_op(arguments):
            return call_custom_op(_custom_op_of(self._serial), None, arguments, stream, workspace, sms)
        return self._run(arguments, stream, workspace, sms)

    def preload(self, *, device: int | None = None, **choices: Any) -> None:
        """Compile and load all that lookup can choose on a device, so that no later call does.

        Compile-time choices may be fixed, as in `preload(dtype="bf16")`. Of the others it covers every combination or,
        if there are more than eight, the default and the tuned ones.
        """
        context = context_for(device)
        gpu, manifest, store = self._store.as_run(context.card.gpu), self._manifest, self._store
        given = DocValue(signature.spelled(manifest, choices), manifest.name).fields(
            optional=manifest.choices, what="compile-time choice"
        )
        wanted = {name: item.choice(manifest.problem[name].choices) for name, item in given.items()}
        with self._lock:
            units = dict.fromkeys(
                unit
                for problem in store.choices(gpu, wanted)
                for candidate in store.lookup.configs(problem, gpu)
                if open_requirements(manifest, candidate, problem, gpu) is not None  # a borrowed one may never be legal
                for unit in units_of(manifest, candidate, problem, gpu.target)
            )
            jobs = default_jobs()
            for cubin in parallel_map(store.cubin, units, lambda: jobs):
                if isinstance(cubin, Cubin):
                    context.function(cubin.image, cubin.hash, cubin.resources.symbol)

    def explain(self, *, device: int | None = None, sms: int | None = None, **problem: Any) -> dict[str, Any]:
        """Return what a call would run, as `kernelctl lookup --json` gives it."""
        gpu, sms = context_for(device).available(LEGACY_STREAM, sms)
        with self._lock:
            return self._store.explain(self._problem(problem), gpu, sms)

    def workspace_size(self, *, device: int | None = None, sms: int | None = None, **problem: Any) -> int:
        """Return the bytes that `workspace=` must have for this problem, with contiguous tensors."""
        gpu, sms = context_for(device).available(LEGACY_STREAM, sms)
        case = Case.nominal(self._manifest, self._problem(problem), gpu.capped(sms))
        chosen = self._choose(case, gpu, sms)
        return chosen[0].plan.workspace_bytes if chosen else 0

    def register_custom_op(self) -> str:
        """Register the kernel as a torch custom op, and return the op's name in `torch.ops.kernelctl`.

        The first traced call does this, so only a process that loads an exported program needs to.
        """
        from kernelctl.pytorch import custom_op

        with self._lock:
            if self._custom_op is None:
                self._custom_op = custom_op.register(self._manifest, lambda _: (self._manifest, self._run))
            return self._custom_op

    def _use(self, store: KernelStore, tables: Sequence[Path]) -> None:
        """Take configs from another store from now on. Graphs that were captured keep the configs that they have."""
        with self._lock:
            if store.manifest.document != self._manifest.document:
                self._custom_op = None
            self._store, self._manifest, self._tables = store, store.manifest, tables
            self._calls, self._buffers = {}, {}

    def _run(self, arguments: dict[str, Any], stream: Any, workspace: Any, sms: int | None) -> Any:
        """Enqueue the kernel without torch's dispatcher, and add the outputs that it allocates to `arguments`.

        This is the hot path. A call on buffers seen before reads its tensors, and then only looks things up.
        """
        manifest = self._manifest
        tensors = manifest.tensors
        context_id = current_id()
        if stream is not None:
            stream = stream_handle(stream)
        key: list[Any] = [context_id, sms]  # and then each argument's name, type and view, unnested to hash sooner
        try:
            for name, value in arguments.items():
                if value is None:
                    continue
                if name in tensors:
                    kind = type(value)
                    key += name, kind, READERS[kind](value, stream)
                elif name not in manifest.scalars:
                    key += name, None, value
        except InputError as error:
            raise InputError(f"{manifest.name}: {name} {error}") from None
        call, addresses, producers = self._buffers.get(tuple(key)) or self._check(tuple(key), arguments, sms)
        scalars = self._scalars(arguments) if manifest.scalars else {}

        context = call.context
        if stream is not None:
            producers = ()  # a caller who names the stream has ordered the work
        elif call.current_stream:
            stream = call.current_stream(context.ordinal) or LEGACY_STREAM
        else:
            stream = producers[0] if producers else LEGACY_STREAM
        if call.allocators:
            addresses = addresses.copy()
            for name, allocate in call.allocators.items():
                output = arguments[name] = allocate(stream)
                addresses[name] = READERS[type(output)](output, stream)[0]
        if context.id == context_id and not producers:
            self._launch(call, addresses, scalars, stream, workspace, sms)
        else:
            with context.entered(), ordered_with(stream, producers):
                self._launch(call, addresses, scalars, stream, workspace, sms)
        for name in call.versioned:
            call.increment_version((arguments[name],))
        outputs = call.outputs
        return arguments[outputs[0]] if len(outputs) == 1 else tuple(arguments[name] for name in outputs)

    def _check(self, key: tuple[Any, ...], arguments: dict[str, Any], sms: int | None) -> _CheckedBuffers:
        """Check a call on new buffers, and remember it. Its shapes are checked only if they are new too."""
        views: dict[str, View] = {}
        shapes = list(key[:2])
        for name, kind, value in zip(key[2::3], key[3::3], key[4::3], strict=True):
            if kind:
                address, info, _ = views[name] = value
                shapes.append((name, kind, info, address % FULL_ALIGNMENT))
            else:
                shapes.append((name, value))
        call = self._calls.get(tuple(shapes))
        if call is None:
            call = _remember(self._calls, tuple(shapes), CheckedCall(self._manifest, arguments, views, sms))
        addresses = {name: view[0] for name, view in views.items()}
        call.check_buffers(arguments, addresses)
        producers = tuple([view[2] or LEGACY_STREAM for view in views.values() if view[2] is not None])
        return _remember(self._buffers, key, (call, addresses, producers))

    def _launch(
        self,
        call: CheckedCall,
        addresses: dict[str, int],
        scalars: dict[str, float],
        stream: int,
        workspace: Any,
        sms: int | None,
    ) -> None:
        # A default stream belongs to the current context, which is part of the call's key already.
        green = green_context(stream) if stream > PER_THREAD_STREAM else False
        prepared = call.prepared.get(green) or call.prepared.setdefault(green, self._prepare(call, stream, sms))
        if workspace is not None:
            workspace = call.claim_workspace(prepared, workspace, addresses, stream)
        prepared.launch(addresses, scalars, stream, workspace)

    def _prepare(self, call: CheckedCall, stream: int, sms: int | None) -> PreparedCall:
        """Choose, compile and load the config for a call, on the SMs that its stream may use."""
        gpu, sms = call.context.available(stream, sms)
        case = replace(call.case, gpu=gpu.capped(sms))
        if not (chosen := self._choose(case, gpu, sms)):
            return PreparedCall(str(case), call.context, None)
        selection, cubins = chosen
        label = f"{case}, {selection.candidate}"
        pdl = match(os.environ.get("KERNELCTL_PDL"), ["0", "false", "off"]) is None
        try:
            prepared = PreparedCall(label, call.context, Executable(call.context, selection.plan, cubins, pdl))
        except DriverError as error:
            raise during(label, error) from None
        return self._recorder.counting(prepared, case, gpu.cap(sms)) if self._recorder else prepared

    def _choose(self, case: Case, gpu: GpuModel, sms: int | None) -> tuple[Selection, list[Cubin]] | None:
        case.check_contract()
        with self._lock:
            return None if case.is_empty else self._store.choose(case, gpu, sms)

    def _problem(self, values: Mapping[str, Any]) -> Problem:
        return read_problem(self._manifest, DocValue(signature.spelled(self._manifest, values), self._manifest.name))

    def _scalars(self, given: dict[str, Any]) -> dict[str, float]:
        """Return every scalar of the manifest as a number of its kind, with defaults filled in."""
        scalars: dict[str, float] = {}
        for name, scalar in self._manifest.scalars.items():
            value = scalar.default if given.get(name) is None else given[name]
            if value is None:
                raise InputError(f"{self._manifest.name}: {name} is missing")
            if scalar.kind != "float":
                scalars[name] = signature.whole_scalar(self._manifest, name, value)
                continue
            try:
                scalars[name] = float(value)
            except (TypeError, ValueError):
                raise InputError(f"{self._manifest.name}: {name} must be a number, not {value!r}") from None
        return scalars


def _remember(cache: dict[Any, T], key: object, value: T) -> T:
    if len(cache) >= MAX_REMEMBERED:
        cache.clear()
    cache[key] = value
    return value


_serials = itertools.count()
_kernels: weakref.WeakValueDictionary[str, Kernel] = weakref.WeakValueDictionary()


def live_kernels() -> list[Kernel]:
    """Return the kernels that this process has loaded and still holds."""
    return list(_kernels.values())


@constant_when_traced
def _custom_op_of(serial: str) -> str:
    return _kernels[serial].register_custom_op()
