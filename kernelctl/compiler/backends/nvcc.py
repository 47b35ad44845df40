"""This back end compiles with nvcc, for sources that have host code or include headers that NVRTC cannot read.

nvcc turns the source into PTX, which names the entry's symbol. ptxas then assembles that one kernel.
"""

import os
import re
import shutil
import signal
import subprocess
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import metadata, util
from pathlib import Path

from kernelctl.compiler.backends import nvrtc
from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.cubin import Cubin, read_resources
from kernelctl.compiler.diagnostics import ENTRY_FILE, failure_from_log, unless_unlinked
from kernelctl.compiler.include_trace import with_library_headers
from kernelctl.compiler.interface import CompileRequest
from kernelctl.compiler.standard_headers import STANDARD_MACROS
from kernelctl.errors import MachineError
from kernelctl.spec.target import Target

NEEDS_FOLDER = True

_INSTALL = "run: pip install 'kernelctl[nvcc]'"
_OPTIONS = ["--expt-relaxed-constexpr", "--extended-lambda", "-Xptxas=-v"]
# These add options or include folders, and are no part of the cache key.
_IGNORED_VARIABLES = {
    *["NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "INCLUDES", "SYSTEM_INCLUDES", "CUDAFE_FLAGS", "PTXAS_FLAGS"],
    *["CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"],
}
_ENTRY_POINTER = re.compile(rb"^[^\n]*\.u64 kc_entry = ([\w$]+);\n", re.MULTILINE)
_PATH_HASH = re.compile(rb"(?<=_)[0-9a-f]{8}(?=_7_main_cu_)")  # in the names of what has internal linkage
_TORCH_INCLUDE = re.compile(rb'include\s*[<"](?:torch|ATen|c10)/')
_KILLED = re.compile(r"died due to signal (\d+)|(Killed) signal terminated program")


@cache
def executable() -> Path:
    """Return the nvcc of the wheel, or else that of CUDA_HOME, CUDA_PATH, PATH or /usr/local/cuda."""
    with suppress(metadata.PackageNotFoundError, StopIteration):
        files = metadata.files("nvidia-cuda-nvcc") or []
        return Path(next(file for file in files if file.match("bin/nvcc")).locate())
    homes = [f"{home}/bin" for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    if found := shutil.which("nvcc", path=os.pathsep.join([*homes, *os.get_exec_path(), "/usr/local/cuda/bin"])):
        return Path(found).resolve()
    raise MachineError(f"`compiler: nvcc` needs nvcc, and there is none in CUDA_HOME or on PATH; {_INSTALL}")


@cache
def version() -> str:
    """Return nvcc's version."""
    if found := re.search(r", V([0-9.]+)", _ask(executable(), "--version")):
        return f"nvcc {found[1]}"
    raise MachineError(f"{executable()} does not say its version; {_INSTALL}")


@cache
def installation() -> str:
    """Return the host compiler's version and the libraries' folders, which decide what headers nvcc opens."""
    host = os.environ.get("NVCC_CCBIN") or "gcc"
    if not (found := shutil.which("gcc", path=host) or shutil.which(host)):
        raise MachineError(f"nvcc needs a host compiler, and there is no {host}; install g++, or set NVCC_CCBIN")
    return repr([_ask(Path(found), "--version"), str(executable()), *map(str, _library_folders())])


def options(target: Target, debug: bool) -> list[str]:
    """Return the options that come before a variant's flags."""
    if target.arch.removesuffix("a") not in _ask(executable(), "--list-gpu-code").split():
        raise MachineError(f"{version()} cannot build for {target.name}; {_INSTALL}")
    return [f"-arch={target.arch}", *_OPTIONS, *(["-DKERNELCTL_DEBUG=1", "-lineinfo"] if debug else ["-DNDEBUG"])]


def include_folders() -> tuple[Path, ...]:
    """Return no folders. nvcc also reads the host's headers, so each result lists the headers that it depends on."""
    return ()


def stand_in_headers() -> Mapping[str, str]:
    """Return the one header that a variant may have pre-included for NVRTC. nvcc has its macros already."""
    return {STANDARD_MACROS: "#include <float.h>\n#include <stdint.h>\n"}


def compile(request: CompileRequest, folder: Path | None) -> Cubin | CompileFailure:
    """Compile a request in an empty folder. Every path that nvcc is given is relative, so none reaches the cubin."""
    assert folder
    started = folder.stat().st_mtime_ns
    work = _write_sources(request, folder)
    flags = [*request.options, *_torch_options(request)]
    status, log = _run(work, "-ptx", "main.cu", *flags, "-I.", *_link_libraries(work), "-MD", "-MF", "main.d")
    result = failure_from_log(log, request.entry) if status else _assemble(request, work, flags)
    if not (work / "main.d").exists():  # the preprocessor failed, which is quick
        return replace(result, is_cacheable=False)
    return with_library_headers(result, _opened_outside(work, folder), started)


def _assemble(request: CompileRequest, work: Path, flags: list[str]) -> Cubin | CompileFailure:
    """Return the cubin of the one kernel in main.ptx that is the entry."""
    path = work / "main.ptx"
    ptx = _without_folder(path.read_bytes(), work) if path.exists() else b""
    pointer = _ENTRY_POINTER.search(ptx)
    if not pointer or not re.search(rb"\.entry %s\b" % re.escape(pointer[1]), ptx):
        return CompileFailure(f"no kernel named {request.entry}: nvcc compiled no __global__ function of that name")
    symbol = pointer[1].decode()
    path.write_bytes(ptx.replace(pointer[0], b""))
    status, log = _run(work, "-cubin", "main.ptx", *flags, f"-Xptxas=--entry={symbol}")
    if status:
        return failure_from_log(log, request.entry)
    image = (work / "main.cubin").read_bytes()
    return unless_unlinked(Cubin(image, read_resources(image, symbol, log)))


def _write_sources(request: CompileRequest, folder: Path) -> Path:
    """Write the snapshot, and return the folder of main.cu. That lies so deep that no `..` leads out of `folder`."""
    headers = {name: text for name, text in request.sources.headers.items() if not name.startswith("/")}
    work = folder.resolve().joinpath(*["in"] * max((name.count("..") for name in headers), default=0))
    # Taking the entry's address instantiates a template, and puts the mangled name in the PTX.
    pointer = f'\n#line 1 "{ENTRY_FILE}"\nextern "C" {{ __device__ auto kc_entry = &{request.entry}; }}\n'
    name = os.fsencode(request.sources.name).replace(b"\\", b"\\\\").replace(b'"', b'\\"')
    for path, text in {**headers, "main.cu": b'#line 1 "%s"\n' % name + request.text + pointer.encode()}.items():
        (work / path).parent.mkdir(parents=True, exist_ok=True)
        (work / path).write_bytes(text)
    return work


def _torch_options(request: CompileRequest) -> list[str]:
    """Return the options that torch's headers need, if the source includes any."""
    if not any(map(_TORCH_INCLUDE.search, [request.sources.text, *request.sources.headers.values()])):
        return []
    standard = [] if any(re.match("--?std", flag) for flag in request.options) else ["-std=c++20"]
    return [*standard, "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]  # torch for the CPU lacks that file


@cache
def _library_folders() -> tuple[Path, ...]:
    """Return the folders of nvcc's own headers, then of the CUDA libraries', torch's and Python's."""
    settings = _ask(executable(), "--dryrun", "-E", "-x", "cu", os.devnull)
    lines = re.findall(r"^#\$ (?:SYSTEM_)?INCLUDES=(.*)", settings, re.MULTILINE)
    folders = [Path(name) for line in lines for name in re.findall(r'"(?:-I)?(/[^"]+)"', line)]
    folders += nvrtc.header_folders("cudart", "cccl", "cublas", "curand", "cusparse", "cusolver", "cufft")
    if (torch := util.find_spec("torch")) and torch.origin:
        include = Path(torch.origin).parent / "include"
        folders += [include, include / "torch/csrc/api/include", Path(sysconfig.get_path("include"))]
    return tuple(dict.fromkeys(folder.resolve() for folder in folders if folder.is_dir()))


def _link_libraries(work: Path) -> Iterator[str]:
    """Link each library's folder into `work`, and yield the options that name the links."""
    for index, folder in enumerate(_library_folders()):
        (work / f"library{index}").symlink_to(folder)
        # As system folders, these keep their order even where nvcc names the same ones itself.
        yield f"-isystem=library{index}"


def _opened_outside(work: Path, folder: Path) -> Iterator[Path]:
    """Yield the headers in the dependency file that are not the snapshot's."""
    for line in os.fsdecode((work / "main.d").read_bytes()).splitlines()[1:]:
        name = line.removesuffix("\\").strip().replace("\\ ", " ")
        if name and not (path := (work / name).resolve()).is_relative_to(folder.resolve()):
            yield path


def _without_folder(ptx: bytes, work: Path) -> bytes:
    """Return PTX without the path of the folder that it was compiled in, and without the hash of that path."""
    path = os.fsencode(work)
    if b".debug_info" in ptx:  # -G also writes both as lists of bytes, whose lengths must not change
        for text, blank in ({path: b"/" * len(path)} | dict.fromkeys(_PATH_HASH.findall(ptx), b"00000000")).items():
            as_numbers = rb"(?:,|\s+\.b8 )".join(b"%d" % byte for byte in text)
            ptx = re.sub(rb"(?<=[ ,])%s\b" % as_numbers, b",".join(b"%d" % byte for byte in blank), ptx)
    return _PATH_HASH.sub(b"00000000", ptx.replace(path + b"/./", b"/").replace(path + b"/", b"/"))


def _run(work: Path, *arguments: str) -> tuple[int, str]:
    """Run nvcc in a folder, and return its status and its log. If a signal ended it, that ends this process too."""
    environment = _environment() | {"TMPDIR": ".", "SOURCE_DATE_EPOCH": "0", "PWD": str(work)}
    done = subprocess.run([executable(), *arguments], cwd=work, env=environment, capture_output=True)
    log = (done.stdout + done.stderr).decode(errors="replace")
    if done.returncode < 0:
        os.kill(os.getpid(), -done.returncode)
    if done.returncode and (killed := _KILLED.search(log)):
        os.kill(os.getpid(), signal.SIGKILL if killed[2] else int(killed[1]))
    return done.returncode, re.sub(r"(?<![\w/])(?:\./(?=@/)|library\d+/)", "", log)


@cache
def _ask(program: Path, *arguments: str) -> str:
    """Return what a program prints when it is asked about itself."""
    try:
        done = subprocess.run([program, *arguments], env=_environment(), capture_output=True, stdin=subprocess.DEVNULL)
    except OSError as error:
        raise MachineError(f"{program} cannot be run: {error.strerror}") from None
    return os.fsdecode(done.stdout + done.stderr)


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _IGNORED_VARIABLES} | {"LC_ALL": "C"}
