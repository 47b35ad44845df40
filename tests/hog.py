"""Keeps the GPU busy, from the line that it prints, for the seconds that are given or else for a minute."""

import sys
import time

from kernelctl.device import memory
from kernelctl.device.commands import enqueue
from kernelctl.device.streams import synchronize
from kernelctl.measure.worker.harness import Harness

BYTES = 1 << 28

harness = Harness()
sweep_buffer = memory.allocate(BYTES)
sweep = harness.command("sweep", sweep_buffer, BYTES // 16, sweep_buffer, threads=BYTES // 16)
print("busy", flush=True)
end = time.monotonic() + float(sys.argv[1] if sys.argv[1:] else 60)
while time.monotonic() < end:
    enqueue([sweep] * 100)
    synchronize(harness.stream)
