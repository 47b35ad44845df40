"""This module reads peers' times from an earlier run, for peers that cannot be installed beside kernelctl."""

from pathlib import Path

from kernelctl.errors import InputError
from kernelctl.spec.document import DocValue, match
from kernelctl.spec.target import GpuModel
from kernelctl.spec.workload import Task

FORMAT = 1


class RecordedPeers:
    """This is a file of peers' times on one GPU model, as `bench --recorded` takes it."""

    def __init__(self, path: Path) -> None:
        document = DocValue.read(path)
        document.check_format(FORMAT)
        fields = document.fields(["format", "gpu", "rows"])
        self._path, self._gpu = path, fields["gpu"].text().lower()
        self._rows = []
        for row in fields["rows"].elements():
            parts = row.fields(["kernel", "problem", "us"])
            times = {name: item.number() for name, item in parts["us"].named().items()}
            if min(times.values(), default=1) <= 0:
                raise parts["us"].error("a time must be positive")
            self._rows.append((parts["kernel"].text(), parts["problem"].named(), times))

    def check_is_for(self, gpu: GpuModel) -> None:
        """Raise InputError unless the times were recorded on this GPU model."""
        if gpu.name != self._gpu:
            raise InputError(f"{self._path}: these times are from {self._gpu}, and this GPU is {gpu.name}")

    def times(self, task: Task) -> dict[str, float]:
        """Return each peer's microseconds for the task, from the first row whose values all match its problem."""
        for kernel, values, times in self._rows:
            same = (
                match(item.value, [task.problem.get(match(name, task.problem) or "")]) is not None
                for name, item in values.items()
            )
            if kernel == task.manifest.name and all(same):
                return times
        return {}
