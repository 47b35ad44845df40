"""This module implements KERNELCTL_RECORD, which writes the problems that applications call as a weighted workload.

A call is counted in the file itself, under a lock, before it returns. Nothing is buffered and no file stays open, so
a fork or a kill at any moment neither loses a count nor repeats one.
"""

import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelctl.errors import InputError
from kernelctl.files import KERNELS, expand_home, locked_descriptor
from kernelctl.runtime.prepared_call import PreparedCall
from kernelctl.spec import yaml_text
from kernelctl.spec.document import match
from kernelctl.spec.manifest.reader import FILE_NAME, built_in_kernels
from kernelctl.spec.problem import Case
from kernelctl.spec.workload import FORMAT, MAX_PROBLEMS

TITLE = b"# Recorded by KERNELCTL_RECORD. Each weight is a number of calls."
HEADER = b"%s\nformat: %d\nproblems:\n" % (TITLE, FORMAT)
DIGITS = 12  # a count has this many columns, so that it can grow in place


class Recorder:
    """A `Recorder` counts the calls of one kernel. `kernel` is the name or the folder that `load` was given."""

    def __init__(self, file: str, kernel: str | Path) -> None:
        self._path = expand_home(file).absolute()
        folder = expand_home(kernel).resolve()
        folder = folder.parent if folder.name == FILE_NAME else folder
        is_users = (folder / FILE_NAME).is_file() and folder.parent != KERNELS
        self._kernel = str(folder) if is_users else match(folder.name, built_in_kernels()) or str(kernel)

    def counting(self, call: PreparedCall, case: Case, sms: int | None) -> PreparedCall:
        """Return the same call, but counted. `sms` is its cap on SMs, if that is below the GPU's own number."""
        row: dict[str, Any] = {"kernel": self._kernel, **case.problem}
        if case.manifest.specializes:
            row[next(iter(case.problem))] = case.manifest.specializes[1]  # the text, in place of its short name
        return _CountedCall(call, _CallCount(self._path, row | ({"sms": sms} if sms else {})))


class _CallCount:
    """A `_CallCount` is one row of the file, whose count is updated in place."""

    def __init__(self, path: Path, row: Mapping[str, Any]) -> None:
        self._path, text = path, yaml_text.line(row).encode()
        if match("weight", row):  # the key is one of the kernel's own
            self._before, self._after = b"- %s  # calls:" % text, b""
        else:
            self._before, self._after = b"- {weight:", b", " + text[1:]
        count = rb"( [ \d]{%d}\d)" % (DIGITS - 1)
        self._pattern = re.compile(re.escape(b"\n" + self._before) + count + re.escape(self._after))
        self._size = len(self._line(0))
        self._offset = 0  # where the row was last seen
        self._has_failed = False

    def add_one(self) -> None:
        """Count one call. If the file cannot be used, warn once and let the application go on."""
        if self._has_failed:
            return
        try:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                with locked_descriptor(descriptor, self._path):
                    self._count(descriptor)
            finally:
                os.close(descriptor)
        except (OSError, InputError) as error:
            self._has_failed = True
            reason = error.strerror if isinstance(error, OSError) else error
            warnings.warn(f"KERNELCTL_RECORD: not recording in {self._path}: {reason}", RuntimeWarning, stacklevel=1)

    def _line(self, count: int) -> bytes:
        return b"\n%s %*d%s" % (self._before, DIGITS, count, self._after)

    def _count(self, descriptor: int) -> None:
        found = self._pattern.match(os.pread(descriptor, self._size, self._offset))
        if not found:
            contents = os.pread(descriptor, min(os.fstat(descriptor).st_size, yaml_text.MAX_BYTES), 0)
            if not (found := self._pattern.search(contents)):
                self._append(descriptor, contents)
                return
            self._offset = found.start()
        _write(descriptor, self._line(int(found[1].split()[-1]) + 1), self._offset)

    def _append(self, descriptor: int, contents: bytes) -> None:
        if HEADER.startswith(contents):
            _write(descriptor, contents := HEADER, 0)
        if TITLE not in contents:
            raise InputError("it holds something other than a recording")
        if contents.count(b"\n-") >= MAX_PROBLEMS or len(contents) + self._size >= yaml_text.MAX_BYTES:
            raise InputError(f"a workload is limited to {MAX_PROBLEMS:,} problems and {yaml_text.MAX_BYTES >> 20} MiB")
        self._offset = len(contents.removesuffix(b"\n"))
        # The row is a comment until all of it is there, in case of a kill or a full disk.
        _write(descriptor, b"\n#" + self._line(1)[2:] + b"\n", self._offset)
        _write(descriptor, b"\n-", self._offset)


def _write(descriptor: int, data: bytes, offset: int) -> None:
    if os.pwrite(descriptor, data, offset) < len(data):
        raise InputError("there is no room for more")


class _CountedCall(PreparedCall):
    """A `_CountedCall` adds one to its row after each launch."""

    def __init__(self, call: PreparedCall, count: _CallCount) -> None:
        super().__init__(call.label, call.context, call.executable)
        self._count = count

    def launch(self, addresses: dict[str, int], scalars: dict[str, float], stream: int, workspace: Any) -> None:
        super().launch(addresses, scalars, stream, workspace)
        self._count.add_one()
