"""This module turns a `CompileUnit`, which names files, into a `CompileRequest`, which holds their contents."""

from contextlib import closing

from kernelctl.compiler import cache
from kernelctl.compiler.backends import BACKENDS, backend_name
from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.flags import split_flags
from kernelctl.compiler.interface import CompileRequest
from kernelctl.compiler.process import CompilerProcess
from kernelctl.compiler.source_editor import SourceEditor
from kernelctl.compiler.sources import HeaderSearch, paths_in, take_snapshot
from kernelctl.compiler.struct_checks import layout_checks
from kernelctl.compiler.type_sizes import size_table
from kernelctl.spec.manifest.model import Variant
from kernelctl.spec.plan import CompileUnit
from kernelctl.spec.target import all_targets


def compiler_for(target: str, variant: Variant) -> str:
    """Return the name and version of the compiler that builds a variant for a target."""
    return BACKENDS[backend_name(all_targets()[target], variant.compiler)].version()


class RequestBuilder:
    """A `RequestBuilder` makes the request for each unit. It reads a source once, so it does not see later edits."""

    def __init__(self, debug: bool = False, deadline: float | None = None) -> None:
        self._debug, self._deadline = debug, deadline
        self._sources: dict[tuple[object, ...], SourceEditor] = {}

    def __call__(self, unit: CompileUnit) -> CompileRequest:
        """Return the request for a unit."""
        target, flags = all_targets()[unit.target], split_flags(unit.flags)
        backend = backend_name(target, unit.compiler)
        compiler = BACKENDS[backend]
        version, toolkit = compiler.version() + compiler.installation(), compiler.include_folders()
        options = (*compiler.options(target, self._debug), *flags.options)
        folders, named = (*unit.include, *flags.folders), paths_in([*unit.defines, *flags.options])
        key = (backend, unit.folder, unit.source, unit.headers, folders, flags._replace(options=()), named)
        if key not in self._sources:
            search = HeaderSearch(
                folders=[unit.folder / name for name in folders],
                toolkit=toolkit,
                supplied={**compiler.stand_in_headers(), **dict(unit.headers)},
                pre_includes=[_beside_manifest(unit, name) for name in flags.pre_includes],
                named_in_macros=named,
                system_folders=[unit.folder / name for name in flags.system_folders],
            )
            self._sources[key] = SourceEditor(take_snapshot(unit.folder / unit.source, search))
        sources, defines = self._sources[key].edited(unit.defines, unit.tunables, unit.in_entry)
        checks = layout_checks(unit.entry, unit.structs) + size_table(unit.sized_types)
        return CompileRequest(backend, version, sources, unit.entry, options, defines, checks, toolkit)

    def build(self, unit: CompileUnit) -> Cubin | CompileFailure:
        """Return a unit's cubin from the cache, or else from a child process that ends before this returns."""
        request = self(unit)
        if cached := cache.fetch(request.key):
            return cached
        with closing(CompilerProcess(self._deadline)) as process:
            return process.compile(request)


def _beside_manifest(unit: CompileUnit, name: str) -> str:
    """Return the full path of a header that is in the manifest's folder, and any other's name as it is."""
    path = (unit.folder / name).absolute()
    return str(path) if path.is_file() else name
