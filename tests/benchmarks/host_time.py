"""Print the host microseconds per warm call of ops.gemm and torch.mm, over 64 sets of buffers. It needs a GPU.

The first line is for the default stream, and the second for another, where a call also asks for its green context.
"""

import json
import statistics
import time

import torch

from kernelctl import ops

SETS, ROUNDS = 64, 200


def main() -> None:
    def matrices(*shape: int) -> list[torch.Tensor]:
        return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(SETS)]

    a, b, d = matrices(16, 256), matrices(256, 256), matrices(16, 256)
    calls = {
        "ops.gemm": (ops.gemm, list(zip(a, b, d, strict=True))),
        "torch.mm": (torch.mm, list(zip(a, [each.t() for each in b], d, strict=True))),
    }
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, (function, sets) in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for x, w, out in sets:
                function(x, w, out=out)
            samples[name].append((time.perf_counter() - start) / SETS * 1e6)
    print(json.dumps({name: round(statistics.median(times), 2) for name, times in samples.items()}))


if __name__ == "__main__":
    main()
    with torch.cuda.stream(torch.cuda.Stream()):
        main()
